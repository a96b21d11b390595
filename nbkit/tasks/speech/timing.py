"""Fitting a phrase's times to its sound."""

from __future__ import annotations

import numpy as np

from nbkit.core.audio import RATE, Audio

_BLOCK = RATE // 10
_SILENCE, _MARGIN = 10, 2  # in blocks
_QUIET = 0.02  # of the loudest block


def fitted(audio: Audio, start_s: float, end_s: float) -> tuple[float, float]:
    """The times, less a silence of over a second at either end. Whisper counts such a pause as part of a phrase."""
    samples = audio.samples[round(start_s * RATE) : round(end_s * RATE)]
    levels = samples[: len(samples) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).std(axis=1)
    if len(loud := np.flatnonzero(levels > _QUIET * levels.max(initial=0))):
        if len(levels) - 1 - loud[-1] > _SILENCE:
            end_s = start_s + int(loud[-1] + 1 + _MARGIN) * _BLOCK / RATE
        if loud[0] > _SILENCE:
            start_s += int(loud[0] - _MARGIN) * _BLOCK / RATE
    return min(round(start_s, 3), audio.duration_s), min(round(end_s, 3), audio.duration_s)
