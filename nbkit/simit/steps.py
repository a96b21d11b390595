"""Running many lines of work at once, on the caller's thread.

Each is a generator that yields while it waits for the model, so their requests overlap and are batched. Closing one
cancels its requests, which is all that a time limit, a won race or an interrupt needs.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice
from typing import TypeAlias, TypeVar

from nbkit.results.views.live import FRAME_S

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]


def run(task: Steps[object], wake: threading.Event, show: Callable[[], None]) -> None:
    """Advance `task` to its end: whenever `wake` is set, and once a frame."""
    with closing(task):
        for _ in task:
            show()
            wake.wait(FRAME_S)
            wake.clear()


def together(tasks: Iterable[Steps[bool | None]], width: int) -> Steps[None]:
    """Run the tasks in order, `width` at a time. The first to return True ends the others."""
    waiting = iter(tasks)
    running = list(islice(waiting, width))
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


def before(deadline: float, task: Steps[object]) -> Steps[bool]:
    """Run `task` until `time.perf_counter()` reaches `deadline`, and return whether it ended by itself."""
    with closing(task):
        while time.perf_counter() < deadline:
            try:
                next(task)
            except StopIteration:
                return True
            yield
    return False
