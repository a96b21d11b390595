"""Keeping what a long analysis had done when it was cut short."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nbkit.core import interrupts, progress
from nbkit.core.tokens import StopReason
from nbkit.results.views.live import in_kernel


@contextmanager
def keeping_partial(kind: Any, result: Callable[[StopReason], object]) -> Iterator[None]:
    """On an interrupt or an error, put the result so far in `kind.last`, show it unless a magic will, and raise.

    A result of `None` means that the work had not begun.
    """
    with interrupts.watched():
        try:
            yield
            interrupts.check()
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            if (partial := result(StopReason.USER if interrupted else StopReason.ERROR)) is None:
                raise
            kind.last = partial
            if interrupted and in_kernel() and progress.listener() is None:
                from IPython.display import display

                display(kind.last)
            raise
