"""Refusing audio that a model would silently truncate. Few declare their limit, so it is found by probing."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkit.core.audio import RATE
from nbkit.core.errors import InputError

_STEP = RATE // 10  # longer than the part of a frame that may be dropped at the end
_WINDOW = 30 * RATE
_FEWEST_TOKENS = 16  # with fewer, the server has counted only the audio's placeholder
Process = Callable[[NDArray[np.float32]], Mapping[str, Any]]


class AudioLimit:
    """`process` gives a model's inputs for some samples."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._longest_accepted = RATE

    def require_whole(self, length: int) -> None:
        if length <= self._longest_accepted:
            return
        if self._reads_end(length):
            self._longest_accepted = length
            return
        lengths = range(RATE, length, _STEP)
        limit = lengths[bisect.bisect(lengths, False, lo=1, key=lambda each: not self._reads_end(each)) - 1]
        raise _too_long(length, limit)

    def _reads_end(self, length: int) -> bool:
        """Whether the inputs change when the end of some noise is reversed, which leaves its loudness the same."""
        noise = np.resize(np.random.default_rng(0).uniform(-0.5, 0.5, RATE).astype(np.float32), length)
        first, again = self._process(noise), self._process(noise)
        changed = self._process(np.concatenate([noise[:-_STEP], noise[: -_STEP - 1 : -1]]))
        return _distance(first, changed) > 3 * _distance(first, again) + 1e-4  # some processors add dither


def require_counted(count: Callable[[int], int], length: int) -> None:
    """The same check for a server. `count(samples)` is its token count, which stops growing where it truncates.

    Some models pad all audio to one window, so a limit shorter than a window cannot be found.
    """
    if length <= _WINDOW or (most := count(length)) < _FEWEST_TOKENS or count(length + _WINDOW + RATE) != most:
        return
    lengths = range(_WINDOW, length, RATE)
    if (at := bisect.bisect_left(lengths, most, key=count)) < len(lengths):
        raise _too_long(length, lengths[at])


def _too_long(length: int, limit: int) -> InputError:
    return InputError(
        f"The audio lasts {length / RATE:.1f} s, and this model takes {limit / RATE:g} s. Send it in parts."
    )


def _distance(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    pairs = ((one[name], other[name]) for name in one if hasattr(one[name], "shape"))
    return max(float((a.float() - b.float()).abs().max()) for a, b in pairs)
