"""Finding where a model's processor cuts a sound, by trying it. Few say so, and each in words of its own."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkit.core.audio import RATE
from nbkit.core.errors import InputError

_STEP = RATE // 10  # longer than the part of a frame that may be dropped at the end
Process = Callable[[NDArray[np.float32]], Mapping[str, Any]]


class Hearing:
    """`process` gives a model's inputs for some samples."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._longest_heard = RATE

    def require_whole(self, length: int) -> None:
        if length <= self._longest_heard:
            return
        if self._hears_end(length):
            self._longest_heard = length
            return
        lengths = range(RATE, length, _STEP)
        limit = lengths[bisect.bisect(lengths, False, lo=1, key=lambda each: not self._hears_end(each)) - 1]
        raise InputError(
            f"The audio lasts {length / RATE:.1f} s, and this model takes {limit / RATE:g} s. Send it in parts."
        )

    def _hears_end(self, length: int) -> bool:
        """Whether it matters that the end of a noise is played backwards, which leaves its loudness as it was."""
        noise = np.resize(np.random.default_rng(0).uniform(-0.5, 0.5, RATE).astype(np.float32), length)
        first, again = self._process(noise), self._process(noise)
        changed = self._process(np.concatenate([noise[:-_STEP], noise[: -_STEP - 1 : -1]]))
        return _distance(first, changed) > 3 * _distance(first, again) + 1e-4  # some processors add dither


def _distance(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    pairs = ((one[name], other[name]) for name in one if hasattr(one[name], "shape"))
    return max(float((a.float() - b.float()).abs().max()) for a, b in pairs)
