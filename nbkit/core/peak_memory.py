"""The most memory in use while some work runs."""

from __future__ import annotations

import threading
from collections.abc import Callable

_SAMPLE_S = 0.02


class PeakMemory:
    """Samples `read` from a thread of its own, for as long as the `with` block lasts."""

    def __init__(self, read: Callable[[], int]) -> None:
        self._read = read
        self._ended = threading.Event()
        self.bytes = read()

    def __enter__(self) -> PeakMemory:
        threading.Thread(target=self._sample, name="nbkit-memory", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self.bytes = max(self.bytes, self._read())

    def _sample(self) -> None:
        while not self._ended.wait(_SAMPLE_S):
            self.bytes = max(self.bytes, self._read())
