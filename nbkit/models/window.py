"""Running many jobs, a bounded number at a time, from the caller's thread."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from nbkit.core import interrupts
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.interrupts import POLL_S
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import AnyJob, Job

SIZE = 128  # twice the largest batch that an engine runs

Item = TypeVar("Item")


class JobWindow:
    """The jobs in flight. Get one from `job_window`."""

    def __init__(self, size: float, tick: Callable[[], None]) -> None:
        self._size, self._tick = size, tick
        self._running: dict[Job, tuple[Callable[[Any], object], float]] = {}
        self._ended: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def paced(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items, taking each only when the window has room."""
        for item in items:
            yield item
            self.wait(0)
            while sum(weight for _, weight in self._running.values()) >= self._size:
                self.wait()

    def add(self, job: AnyJob, on_end: Callable[[AnyJob], object] = lambda _: None, weight: float = 1) -> None:
        """Track a started job, without blocking. `on_end` gets it exactly once, however it ends, and may add more."""
        self._running[job] = on_end, weight
        job.when_done(lambda: self._ended.put(job))

    def wait(self, timeout: float = POLL_S) -> None:
        """Wait up to `timeout` seconds for a job to end, hand back all that have, and tick."""
        with suppress(queue.Empty):
            while True:
                if job := self._ended.get(timeout=timeout):
                    self._hand_back(job)
                timeout = 0
        interrupts.check()
        self._tick()

    def wake(self) -> None:
        """Make the next `wait` return at once."""
        self._ended.put(None)

    def drain(self) -> None:
        """Wait for every job."""
        while self._running:
            self.wait()

    def cancel(self) -> None:
        """Cancel every job and hand it back. An error is already on its way, so those of `on_end` are dropped."""
        while jobs := list(self._running):
            for job in reversed(jobs):  # the queued ones first, so that none starts in a freed slot
                job.cancel()
            for job in jobs:
                with suppress(NbkitError):
                    self._hand_back(job)

    @interrupts.held()
    def _hand_back(self, job: Job) -> None:
        on_end, _ = self._running.pop(job)
        on_end(job)


@contextmanager
def job_window(size: float = SIZE, tick: Callable[[], None] = lambda: None) -> Iterator[JobWindow]:
    """A block that ends when all its jobs have. On an interrupt or an error, those still running are cancelled.

    Args:
        size: The total weight of jobs at which `paced` waits.
        tick: Called at least every `POLL_S` seconds of waiting, to show progress.
    """
    window = JobWindow(size, tick)
    with interrupts.held():
        try:
            with interrupts.watched():
                yield window
                window.drain()
        finally:
            window.cancel()


def require_completed(job: Job) -> None:
    """Raise the reason why a job that scores or looks inside ended early, if it did."""
    if job.stop_reason is not StopReason.COMPLETED:
        cure = "Make the variant again, from an open model" if job.model.changes else "Load it again"
        raise job.error or InputError(f"The model was closed while it was reading a text. {cure}.")
