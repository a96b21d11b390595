"""The one thread that owns a model which decodes no tokens, from load to close."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from nbkit.core import interrupts
from nbkit.core.errors import EngineError, LoadError, NbkitError, detached
from nbkit.core.machine import dismiss_openmp_threads, release_memory
from nbkit.decoding.worker import POLL_S, wait_until

Owned = TypeVar("Owned")
Result = TypeVar("Result")
_CLOSED = "This model has been closed. Load it again."


@dataclass
class _Call:
    function: Callable[[Any], Any] | None
    ended: threading.Event = field(default_factory=threading.Event)
    result: Any = None
    error: NbkitError | None = None


class Owner(Generic[Owned]):
    """Callers only queue work and wait, so an interrupt never lands inside native code, or inside an import."""

    def __init__(self, load: Callable[[], Owned]) -> None:
        """Waits for `load`. What it returns is closed at the end, if it has a `close`."""
        self._inbox: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._closing = False
        loading = _Call(lambda _: load())
        self._thread = threading.Thread(target=self._run, args=(loading,), name="nbkit-engine", daemon=True)
        self._thread.start()
        try:
            _wait(loading)
        except BaseException:
            self.close(wait=False)
            raise

    @interrupts.watched()
    def call(self, function: Callable[[Owned], Result]) -> Result:
        """Run `function` on the model, on its thread. After an interrupt it is not started, or its result dropped."""
        if threading.current_thread() is self._thread:
            raise NbkitError("A model cannot be run from inside one of its own calls. Use a second model for that.")
        call = _Call(function)
        with self._lock:
            if self._closing:
                raise NbkitError(_CLOSED)
            self._inbox.put(call)
        try:
            _wait(call)
        finally:
            call.function = None
        result: Result = call.result
        return result

    def close(self, *, wait: bool = True) -> None:
        with self._lock:
            self._closing = True
            self._inbox.put(None)
        while wait and threading.current_thread() is not self._thread and self._thread.is_alive():
            self._thread.join(POLL_S)

    def _next(self) -> _Call | None:
        dismiss_openmp_threads()
        return self._inbox.get()

    def _run(self, loading: _Call) -> None:
        _attempt(loading, None, LoadError, "The model did not load", "Check that its files are complete.")
        owned, loading.result = loading.result, None
        while (call := self._next()) is not None:
            if self._closing:
                call.function, call.error = None, NbkitError(_CLOSED)
            _attempt(call, owned, EngineError, "The model failed", "It is still loaded; check the input.")
        try:
            getattr(owned, "close", lambda: None)()
        finally:
            del owned
            release_memory()


def _attempt(call: _Call, owned: object, kind: type[NbkitError], doing: str, cure: str) -> None:
    function, call.function = call.function, None
    try:
        if function is not None:
            call.result = function(owned)
    except BaseException as error:
        call.error = detached(error, kind, doing, cure)
    call.ended.set()


def _wait(call: _Call) -> None:
    wait_until(call.ended)
    if call.error is not None:
        raise call.error
