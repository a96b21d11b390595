"""Shortening the wait for an engine's library, which is most of a first load."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 100_000


@contextmanager
def importing() -> Iterator[None]:
    """While the block imports a library, the garbage collector rests.

    torch and transformers make hundreds of thousands of objects that all stay, and each collection walks them.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            _skip_young_collections()
            gc.enable()


def _skip_young_collections() -> None:
    """Move a large import's objects straight to the oldest generation, unless that would undo the user's `freeze`."""
    if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
