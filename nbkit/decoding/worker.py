"""The one thread that owns an engine from load to close."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from nbkit.core import interrupts
from nbkit.core.errors import EngineError, LoadError, NbkitError, detached
from nbkit.core.machine import dismiss_openmp_threads, release_memory
from nbkit.core.tokens import StopReason
from nbkit.decoding.engine import Engine
from nbkit.decoding.jobs import Job
from nbkit.decoding.loop import DecodeLoop
from nbkit.decoding.sequences import TokenSequence

POLL_S = 0.1
"""Callers wait in slices of this, because an endless wait cannot be interrupted on Windows."""


@interrupts.watched()
def wait_until(event: threading.Event) -> None:
    while not event.wait(POLL_S):
        interrupts.check()


class Worker:
    """Callers only queue work and wait, so an interrupt never lands inside native code."""

    def __init__(self, open_engine: Callable[[], Engine], *, reuse: bool = True, keeps: int = 1) -> None:
        self._make_loop = partial(DecodeLoop, reuse=reuse, keeps=keeps)
        self._loop: DecodeLoop | None = None
        self._inbox: queue.SimpleQueue[TokenSequence | None] = queue.SimpleQueue()
        self._jobs: set[Job] = set()
        self._lock = threading.RLock()
        self._closing = False
        self._opened = threading.Event()
        self._gone = threading.Event()
        self._open_engine = open_engine
        self._engine: Engine | None = None
        self._load_error: NbkitError | None = None
        self._thread = threading.Thread(target=self._run, name="nbkit-engine", daemon=True)
        self._thread.start()

    def engine(self) -> Engine:
        """Wait for the load. If the wait is interrupted, the engine is closed as soon as it has loaded."""
        try:
            wait_until(self._opened)
        except BaseException:
            self.close(wait=False)
            raise
        if self._engine is None:
            raise self._load_error or LoadError("The model was closed while it was loading.")
        return self._engine

    def submit(self, sequence: TokenSequence) -> None:
        if threading.current_thread() is self._thread:
            raise NbkitError("accept cannot run the model that is calling it. Use a second model for that.")
        dismiss_openmp_threads()
        with self._lock:
            if self._closing:
                raise NbkitError("This model has been closed. Load it again.")
            self._jobs.add(job := sequence.job)
            self._inbox.put(sequence)
        job.when_done(partial(self._jobs.discard, job))

    def cached_tokens(self) -> int:
        return loop.held() if (loop := self._loop) else 0

    def close(self, *, wait: bool = True) -> None:
        """Cancel every request and free the engine, once its current call has returned."""
        self._settle(StopReason.USER)
        self._inbox.put(None)
        if wait and threading.current_thread() is not self._thread:
            wait_until(self._gone)

    def _settle(self, reason: StopReason, error: NbkitError | None = None) -> None:
        with self._lock:
            self._closing = True
            jobs = self._jobs.copy()
        for job in jobs:
            job.finish(reason, error)

    def _run(self) -> None:
        try:
            self._engine = self._open_engine()
        except BaseException as error:
            cure = "Check that its files are complete, and that this engine supports the architecture."
            self._load_error = detached(error, LoadError, "The model did not load", cure)
        del self._open_engine  # it may hold a model that the caller passed in
        self._opened.set()
        try:
            if self._engine is not None:
                with np.errstate(all="ignore"):  # NaN logits get an error of their own
                    self._loop = self._make_loop(self._engine)
                    self._serve(self._loop)
        except BaseException as error:
            self._settle(StopReason.ERROR, detached(error, EngineError, "The engine stopped", "Load the model again."))
        finally:
            self._release()

    def _serve(self, loop: DecodeLoop) -> None:
        while True:
            while not (loop.busy and self._inbox.empty()):
                if self._inbox.empty():
                    dismiss_openmp_threads()
                if (sequence := self._inbox.get()) is None:
                    return
                loop.add(sequence)
                del sequence  # or its images would outlive it
            loop.step()

    def _release(self) -> None:
        try:
            if self._engine is not None:
                self._engine.close()
            self._engine = self._loop = None
            release_memory()
        finally:
            self._gone.set()
