"""Preparing a recording for Whisper: its log-mel spectrogram, and where to end each window."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkit.core.audio import RATE

_PIECE_FRAMES = 12_000
_RANGE = 2.0  # Whisper keeps 80 dB under the peak, which is 2 after its scaling
_BLOCK = RATE // 10
_PAUSE, _LATE, _LEAD = 50, 100, 3  # in blocks
_QUIET = 0.05  # of the loudest block


def spectrogram(extractor: Any, samples: NDArray[np.float32], wanted: Callable[[], bool]) -> NDArray[np.float32]:
    """What `extractor` gives for the whole recording, which would take it gigabytes an hour. Short ones are padded."""
    if len(samples) <= extractor.n_samples:
        return np.asarray(extractor(np.array(samples), sampling_rate=RATE)["input_features"][0])
    hop, margin = extractor.hop_length, extractor.n_fft // extractor.hop_length
    features = np.zeros((extractor.feature_size, len(samples) // hop), np.float32)
    for first in range(0, features.shape[1], _PIECE_FRAMES):
        if not wanted():
            break
        before = min(first, margin)
        piece = np.array(samples[(first - before) * hop : (first + _PIECE_FRAMES + margin) * hop])
        frames = extractor(piece, sampling_rate=RATE, truncation=False, padding="longest")["input_features"][0]
        features[:, first : first + _PIECE_FRAMES] = frames[:, before : before + _PIECE_FRAMES]
    np.maximum(features, features.max() - _RANGE, out=features)
    return features


def until_late_pause(window: NDArray[np.float32]) -> NDArray[np.float32]:
    """A whole window, less the sound that follows a long pause near its end, which Whisper would drop or garble."""
    levels = window.reshape(-1, _BLOCK).std(axis=1)
    loud = np.flatnonzero(levels > _QUIET * levels.max())
    onsets = loud[(np.diff(loud, prepend=-1) > _PAUSE) & (loud >= len(levels) - _LATE)]
    return window[: (onsets[-1] - _LEAD) * _BLOCK] if len(onsets) else window
