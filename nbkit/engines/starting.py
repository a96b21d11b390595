"""Shortening the wait for an engine's library, which is most of a first load."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nbkit.core import machine

_BLOCK = 16 << 20
_MANY_OBJECTS = 100_000


@contextmanager
def importing(weights: Sequence[Path]) -> Iterator[None]:
    """While the block imports a library, the disk reads these files into the page cache, and the collector rests.

    torch and transformers make hundreds of thousands of objects that all stay, and each collection walks them.
    """
    done = threading.Event()
    reader = threading.Thread(target=_read, args=(weights, done), name="nbkit-read-ahead", daemon=True)
    reader.start()
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            _skip_young_collections()
            gc.enable()
        done.set()
        reader.join()


def _skip_young_collections() -> None:
    """Move a large import's objects straight to the oldest generation, unless that would undo the user's `freeze`."""
    if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()


def _read(paths: Sequence[Path], done: threading.Event) -> None:
    """At most half of the free memory, so that it does not push out what it has read."""
    room, block = machine.available_memory() // 2, bytearray(_BLOCK)
    for path in paths:
        with suppress(OSError), path.open("rb", buffering=0) as file:  # the loader will report a bad file
            while room > 0 and not done.is_set() and (count := file.readinto(block)):
                room -= count
