"""The one thread that owns a model, from load to close."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from nbkit.core import interrupts
from nbkit.core.errors import EngineError, LoadError, NbkitError, detached
from nbkit.core.interrupts import wait_until
from nbkit.core.machine import dismiss_openmp_threads, release_memory
from nbkit.core.tokens import StopReason

Owned = TypeVar("Owned")
Result = TypeVar("Result")
CLOSED = "This model has been closed. Load it again."
_LOAD_FAILED = "The model did not load", "Check that its files are complete, and that this engine supports the model."
_CALL_FAILED = "The model failed", "It is still loaded; check the input."
_STEP_FAILED = "The engine stopped", "Load the model again."


class Pending(Protocol):
    """Work that goes on after it was submitted, and that any thread can end."""

    def finish(self, reason: StopReason, error: BaseException | None = None) -> None: ...

    def when_done(self, callback: Callable[[], object]) -> None: ...


class _Call:
    """A function to run on the owner's thread, and its outcome."""

    def __init__(self, function: Callable[[Any], Any], job: Pending | None = None) -> None:
        self.function: Callable[[Any], Any] | None = function
        self.result: Any = None
        self.error: NbkitError | None = None
        self._job = job
        self._ended = threading.Event()

    def run(self, owned: object, kind: type[NbkitError], doing: str, cure: str) -> None:
        function, self.function = self.function, None
        try:
            self.result = function(owned) if function else None
        except BaseException as error:
            self.error = detached(error, kind, doing, cure)
            if self._job:
                self._job.finish(StopReason.ERROR, self.error)
        self._ended.set()

    def wait(self) -> Any:
        wait_until(self._ended)
        if self.error is not None:
            raise self.error
        return self.result


class Owner(Generic[Owned]):
    """Callers only queue work and wait, so an interrupt never lands inside native code, or inside an import."""

    def __init__(self, load: Callable[[], Owned], step: Callable[[Owned], bool] | None = None) -> None:
        """Wait for `load`. What it returns is closed at the end, if it has a `close`, even after an interrupted wait.

        Between calls, `step` is run again and again for as long as it returns that there is more to do.
        """
        self.owned: Owned | None = None
        """What was loaded, until it is closed. Other threads may only read plain values from it."""
        self._step = step
        self._inbox: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._jobs: set[Pending] = set()
        self._lock = threading.RLock()
        self._closing = False
        self._freed = threading.Event()
        loading = _Call(lambda _: setattr(self, "owned", load()))
        self._thread = threading.Thread(target=self._run, args=(loading,), name="nbkit-engine", daemon=True)
        try:
            self._thread.start()
            loading.wait()
        except BaseException:
            self.close(wait=False)
            raise

    @interrupts.watched()
    def call(self, function: Callable[[Owned], Result]) -> Result:
        """Run `function` on the model, on its thread. After an interrupt it is not started, or its result dropped."""
        if threading.current_thread() is self._thread:
            raise NbkitError("A model cannot be run from inside one of its own calls. Use a second model for that.")
        call = _Call(function)
        try:
            self._enqueue(call)
            result: Result = call.wait()
        finally:
            call.function = None
        return result

    def submit(self, job: Pending, start: Callable[[Owned], object]) -> None:
        """Like `call`, but return at once. An error in `start` ends the job, and `close` cancels it."""
        if threading.current_thread() is self._thread:
            raise NbkitError("accept cannot run the model that is calling it. Use a second model for that.")
        dismiss_openmp_threads()
        with self._lock:
            self._enqueue(_Call(start, job))
            self._jobs.add(job)
        job.when_done(partial(self._jobs.discard, job))

    def open_jobs(self) -> int:
        return len(self._jobs)

    def close(self, *, wait: bool = True) -> None:
        """Cancel every job, and free the model once its current call has returned."""
        self._stop(StopReason.USER)
        if wait and threading.current_thread() is not self._thread:
            wait_until(self._freed)
            self._thread.join()

    def _enqueue(self, call: _Call) -> None:
        with self._lock:
            if self._closing:
                raise NbkitError(CLOSED)
            self._inbox.put(call)

    def _stop(self, reason: StopReason, error: NbkitError | None = None) -> None:
        with self._lock:
            self._closing = True
            self._inbox.put(None)
            jobs = self._jobs.copy()
        for job in jobs:
            job.finish(reason, error)

    def _run(self, loading: _Call) -> None:
        loading.run(None, LoadError, *_LOAD_FAILED)
        try:
            self._serve()
            getattr(self.owned, "close", lambda: None)()
        finally:
            self.owned = None
            release_memory()
            self._freed.set()

    def _serve(self) -> None:
        while True:
            if self._inbox.empty():
                dismiss_openmp_threads()
            if (call := self._inbox.get()) is None:
                return
            if self._closing:
                call.function, call.error = None, NbkitError(CLOSED)
            call.run(self.owned, EngineError, *_CALL_FAILED)
            del call  # or its result, and a request's images, would live on while the thread is idle
            try:
                while self._step and self.owned and self._inbox.empty() and self._step(self.owned):
                    pass
            except BaseException as error:
                self._stop(StopReason.ERROR, detached(error, EngineError, *_STEP_FAILED))
