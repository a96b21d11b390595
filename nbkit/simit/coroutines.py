"""Generators as coroutines, so that many requests overlap while all the work stays on the caller's thread.

Each yields while it waits for the model. Closing one cancels its requests, which is all that a time limit, a won race
or an interrupt needs.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice
from typing import TypeAlias, TypeVar

from nbkit.models.window import JobWindow
from nbkit.views.live import FRAME_S

T = TypeVar("T")
Task: TypeAlias = Generator[None, None, T]


def run_to_end(task: Task[object], window: JobWindow, show: Callable[[], None]) -> None:
    """Resume `task` whenever a job of `window` ends, and at least once a frame."""
    with closing(task):
        for _ in task:
            show()
            window.wait(FRAME_S)


def concurrently(tasks: Iterable[Task[bool | None]], limit: int) -> Task[None]:
    """Run the tasks in order, `limit` at a time. The first to return True cancels the others."""
    waiting = iter(tasks)
    running = list(islice(waiting, limit))
    try:
        while running:
            index = 0
            while index < len(running):
                try:
                    next(running[index])
                    index += 1
                except StopIteration as end:
                    if end.value:
                        return
                    del running[index]
                    running += islice(waiting, 1)
            if running:
                yield
    finally:
        for task in running:
            task.close()


def until_deadline(deadline: float, task: Task[object]) -> Task[bool]:
    """Run `task` until `time.perf_counter()` reaches `deadline`, and return whether it ended by itself."""
    with closing(task):
        while time.perf_counter() < deadline:
            try:
                next(task)
            except StopIteration:
                return True
            yield
    return False
