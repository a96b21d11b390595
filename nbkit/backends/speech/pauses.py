"""Where to end a window. Whisper drops or garbles a phrase that follows a long pause and runs past the window's end."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from nbkit.core.audio import RATE

_BLOCK = RATE // 10
_PAUSE, _LATE, _LEAD = 50, 100, 3  # in blocks
_QUIET = 0.05  # of the loudest block


def until_late_pause(window: NDArray[np.float32]) -> NDArray[np.float32]:
    """A whole window, less the sound that follows a long pause near its end."""
    levels = window.reshape(-1, _BLOCK).std(axis=1)
    loud = np.flatnonzero(levels > _QUIET * levels.max())
    onsets = loud[(np.diff(loud, prepend=-1) > _PAUSE) & (loud >= len(levels) - _LATE)]
    return window[: (onsets[-1] - _LEAD) * _BLOCK] if len(onsets) else window
