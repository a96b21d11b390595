"""How much memory a file may unpack to, since it may be anybody's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_FLOOR = 400_000_000  # a picture of 100 million pixels
_TIMES_ITS_SIZE = 100
_left: ContextVar[float] = ContextVar("bytes left", default=float("inf"))


class TooLargeError(Exception):
    """A file unpacks to more than it is allowed."""


def usual_allowance(file_bytes: int) -> int:
    return _FLOOR + _TIMES_ITS_SIZE * file_bytes


@contextmanager
def allowing(size: int) -> Iterator[None]:
    token = _left.set(size)
    try:
        yield
    finally:
        _left.reset(token)


def spend(size: int) -> None:
    """Call it before the memory is taken."""
    if size > _left.get():
        raise TooLargeError
    _left.set(_left.get() - size)
