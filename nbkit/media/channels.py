"""Mixing channels into one, without letting those in opposite phase cancel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CLEAR_CORRELATION = 0.3
_FADE_S = 0.005


def mono(blocks: Iterable[Any], rate: int) -> Iterator[NDArray[np.float32]]:
    """The mean of (samples, channels) blocks. A channel is inverted for as long as it is in opposite phase."""
    signs = None
    for second in _chunks(blocks, rate):
        before, signs = signs, _signs(second, signs)
        mixed = second @ signs
        if before is not None and (before != signs).any():  # a sudden change would click
            start = second[: int(_FADE_S * rate)]
            mixed[: len(start)] += start @ (before - signs) * np.linspace(1, 0, len(start))
        yield mixed / np.float32(len(signs))


def _signs(second: Any, before: Any) -> Any:
    signs = np.ones(second.shape[1], np.float32) if before is None else before.copy()
    channels = np.ascontiguousarray(second.T)
    channels = channels - channels.mean(axis=1, keepdims=True)
    total = channels[0]
    for index, channel in enumerate(channels[1:], 1):
        if abs(shared := total @ channel) > _CLEAR_CORRELATION * np.linalg.norm(total) * np.linalg.norm(channel):
            signs[index] = np.sign(shared)
        total = total + signs[index] * channel
    return signs


def _chunks(blocks: Iterable[Any], size: int) -> Iterator[Any]:
    """Regroup the decoder's blocks into chunks of `size` samples. The last one also takes the remainder."""
    pending, count = [], 0
    for block in blocks:
        pending.append(block.astype(np.float32, copy=False))
        if (count := count + len(block)) >= 2 * size:
            rest = np.concatenate(pending)
            while len(rest) >= 2 * size:
                yield rest[:size]
                rest = rest[size:]
            pending, count = [rest], len(rest)
    if count:
        yield np.concatenate(pending)
