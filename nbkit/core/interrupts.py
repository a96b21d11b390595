"""Interrupts that always stop a call, at a point where it can keep its work.

Python raises `KeyboardInterrupt` wherever the main thread happens to be. In a finalizer or a native library's callback
it is swallowed, and between two steps of bookkeeping, or in a clean-up, it loses work. So within these blocks the
signal is only noted, and `check` raises it. Code that reaches no `check` in time, such as a download, is interrupted
where it is.
"""

from __future__ import annotations

import _thread  # noqa: PLC2701, RUF100
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ContextDecorator, suppress
from types import FrameType

_RESEND_S = 0.3  # longer than any one wait between two checks
_CLEAN_UP_S = 3.0  # after this, one more interrupt also stops the clean-up
_FINALIZER_S = 0.02


class _Handler:
    """The signal's handler, from the start of the outermost block to its end."""

    def __init__(self, previous: Callable[[int, FrameType | None], object]) -> None:
        self.previous = previous
        self.holding: list[bool] = []
        """For each open block, whether it defers an interrupt."""
        self.interrupt: BaseException | None = None
        self._since = 0.0
        self._resent = False
        self._lock = threading.Lock()
        self._open = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        resent, self._resent = self._resent, False
        if resent:
            if not _in_enter_or_exit(frame):
                check()
            return
        try:
            self.previous(number, frame)  # a program's own handler decides what the signal means
        except BaseException as raised:
            first = self.interrupt is None
            if first or time.monotonic() - self._since > _CLEAN_UP_S:
                self.interrupt, self._since = raised.with_traceback(None), time.monotonic()
            if first:
                _start(self._resend)

    def raise_if_due(self) -> None:
        """Raise the pending interrupt, in case it was swallowed, unless its own clean-up is running."""
        if self.interrupt is not None:
            handled = sys.exc_info()[1]
            while handled is not None and handled is not self.interrupt:
                handled = handled.__context__
            if handled is None:
                raise self.interrupt

    def close(self) -> None:
        with self._lock:
            self._open = False
        previous = self.previous
        if signal.getsignal(signal.SIGINT) is self:  # a debugger may have put its own there
            signal.signal(signal.SIGINT, previous)

    def _resend(self) -> None:
        """Repeat the signal until the blocks end, for code that reaches no `check`."""
        while self._open:
            time.sleep(_RESEND_S)
            with self._lock:
                if self._open:
                    self._resent = True
                    _send()


_handler: _Handler | None = None


class _Block(ContextDecorator):
    """It does nothing off the main thread, or where the signal is ignored."""

    def __init__(self, *, holds: bool) -> None:
        self._holds = holds

    def __enter__(self) -> None:
        global _handler
        if not _on_main_thread():
            return
        if _handler is None and callable(previous := signal.getsignal(signal.SIGINT)):
            signal.signal(signal.SIGINT, handler := _Handler(previous))
            _handler = handler
        if _handler:
            _handler.holding.append(self._holds)

    def __exit__(self, *_: object) -> None:
        global _handler
        if (handler := _handler) is None or not _on_main_thread():
            return
        handler.holding.pop()
        if not handler.holding:
            _handler = None
            handler.close()
        if not (self._holds and handler.holding):
            handler.raise_if_due()


def watched() -> _Block:
    """A block, or a decorator, for a long call. An interrupt ends it, and a second one does not break its clean-up."""
    return _Block(holds=False)


def held() -> _Block:
    """A block that defers an interrupt to its end, except inside a nested `watched` block. It must not hang."""
    return _Block(holds=True)


def check() -> None:
    """Raise a pending interrupt."""
    if (handler := _handler) and handler.interrupt and _on_main_thread() and handler.holding[-1:] == [False]:
        handler.raise_if_due()


def finalize(action: Callable[[], None]) -> None:
    """Run a finalizer's work. Python would swallow an interrupt there, so it is sent again, to land after it."""

    def send_again() -> None:
        time.sleep(_FINALIZER_S)
        _send()

    try:
        action()
    except KeyboardInterrupt:
        if _handler is None:
            _start(send_again)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _in_enter_or_exit(frame: FrameType | None) -> bool:
    """An exception there would leave a block open."""
    if frame and frame.f_globals.get("__name__") == "contextlib":
        return True
    while frame and frame.f_code not in (_Block.__enter__.__code__, _Block.__exit__.__code__):
        frame = frame.f_back
    return frame is not None


def _start(function: Callable[[], None]) -> None:
    """Start a thread without `threading`, whose locks the interrupted code may hold."""
    with suppress(RuntimeError):  # Python is shutting down
        _thread.start_new_thread(function, ())


def _send() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:  # a real signal also ends a system call that is waiting
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


POLL_S = 0.1
"""Callers wait in slices of this, because an endless wait cannot be interrupted on Windows."""


@watched()
def wait_until(event: threading.Event) -> None:
    while not event.wait(POLL_S):
        check()
