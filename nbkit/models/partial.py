"""Keeping the result of long work, whether it finishes or is cut short."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from nbkit.core import interrupts, progress
from nbkit.core.tokens import StopReason
from nbkit.views.live import in_kernel

Result = TypeVar("Result")


class Kept(Generic[Result]):
    """Has the result once the `keeping` block has ended."""

    result: Result


@contextmanager
def keeping(
    build: Callable[[StopReason], Result | None], store: Callable[[Result], object], *, show: bool = False
) -> Iterator[Kept[Result]]:
    """However the block ends, build its result and store it. No interrupt can come between the two.

    Args:
        build: Makes the result so far, given COMPLETED, USER (an interrupt) or ERROR. `None` keeps nothing.
        store: Puts the result where the user finds it, such as in a `last` attribute.
        show: After an interrupt, also display the result in a notebook, unless a magic is in charge of the output.
    """
    kept: Kept[Result] = Kept()
    reason = StopReason.ERROR
    with interrupts.held():
        try:
            with interrupts.watched():
                yield kept
            reason = StopReason.COMPLETED
        except KeyboardInterrupt:
            reason = StopReason.USER
            raise
        finally:
            if (result := build(reason)) is not None:
                kept.result = result
                store(result)
                if show and reason is StopReason.USER and in_kernel() and progress.listener() is None:
                    from IPython.display import display

                    display(result)
