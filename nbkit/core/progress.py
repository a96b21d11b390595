"""Slow work reports its progress here, to whichever display is listening."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeAlias

from nbkit.core import interrupts


@dataclass(frozen=True)
class Progress:
    label: str
    done: float | None = None
    total: float | None = None
    unit: Literal["bytes", "tokens", "percent"] = "percent"
    once: bool = False
    """Nothing more may be reported for a long time, so a display must not skip this."""


Listener: TypeAlias = Callable[[Progress], None]
_listener: ContextVar[Listener | None] = ContextVar("nbkit_progress", default=None)


def listener() -> Listener | None:
    return _listener.get()


def report(progress: Progress) -> None:
    interrupts.check()
    if listen := _listener.get():
        listen(progress)


@contextmanager
def listening(listen: Listener) -> Iterator[None]:
    previous = _listener.set(listen)
    try:
        yield
    finally:
        _listener.reset(previous)
