"""Drawing from a thread, so that a display keeps up while the caller is inside one long call."""

from __future__ import annotations

import threading
from collections.abc import Callable

_FRAME_S = 0.2


class Ticker:
    """Calls `draw` once a frame, from `delay_s` on. Work that is stopped sooner draws nothing."""

    def __init__(
        self, draw: Callable[[], None], delay_s: float, thread: Callable[..., threading.Thread] = threading.Thread
    ) -> None:
        self._stopped = threading.Event()

        def run() -> None:
            wait_s = delay_s
            while not self._stopped.wait(wait_s):
                draw()
                wait_s = _FRAME_S

        self._thread = thread(target=run, name="nbkit-progress", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
