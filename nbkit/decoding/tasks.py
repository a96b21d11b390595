"""Work that needs no slot, and shares the model's thread with the requests."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator
from contextlib import suppress

from nbkit.core.tokens import StopReason
from nbkit.decoding.engine import Engine
from nbkit.decoding.failures import engine_failure
from nbkit.decoding.jobs import Job

Task = Generator[None, None, None]
"""Such as a sweep. It yields after each call of the engine."""


class Tasks:
    """Tasks take turns, and get half of the time while there are requests. One is closed when its job ends."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tasks: deque[tuple[Job, Task]] = deque()
        self._due = 0.0

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def add(self, job: Job, task: Task) -> None:
        self._tasks.append((job, task))

    def advance(self, *, busy: bool) -> None:
        """A task's call takes as long as many steps, so the requests then get as much time as it took."""
        started = time.perf_counter()
        job, task = self._tasks[0]
        if not job.done:
            if busy and started < self._due:
                return
            try:
                next(task)
            except StopIteration:
                job.finish(StopReason.COMPLETED)
            except Exception as error:
                job.finish(StopReason.ERROR, engine_failure(self._engine, error))
            self._due = 2 * time.perf_counter() - started
        self._tasks.rotate(-1)
        if job.done:
            _close(self._tasks.pop()[1])

    def close(self) -> None:
        for _, task in self._tasks:
            _close(task)


def _close(task: Task) -> None:
    with suppress(Exception):  # its job has ended, and the other jobs must not
        task.close()
