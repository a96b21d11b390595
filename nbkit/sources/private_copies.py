"""Private copies, for weights that an engine maps. Truncating a mapped file kills the process that maps it."""

from __future__ import annotations

import shutil
import socket
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from nbkit.core import machine
from nbkit.core.errors import cannot_store
from nbkit.core.files import cache_dir


@contextmanager
def private_copy(folder: Path, mapped: Collection[Path]) -> Iterator[Path]:
    """A folder like `folder`, in which the `mapped` files are copies and the rest are links.

    It is deleted when the block ends. What has been mapped by then stays, out of anyone's reach.
    """
    if not mapped or sys.platform == "win32":  # Windows lets nobody truncate a mapped file
        yield folder
        return
    with ExitStack() as stack:
        try:
            copy = stack.enter_context(process_folder())
            _fill(copy, folder, mapped)
        except OSError as error:
            size = machine.size_text(sum(path.stat().st_size for path in mapped))
            raise cannot_store(f"copy {size} of weights to {_home()}", error) from None
        yield copy


@contextmanager
def process_folder() -> Iterator[Path]:
    """A temporary folder in the cache. If this process is killed, the next one to make such a folder deletes it."""
    (home := _home()).mkdir(parents=True, exist_ok=True)
    _remove_abandoned(home)
    with tempfile.TemporaryDirectory(prefix=f"{psutil.Process().pid}-", dir=home) as folder:
        yield Path(folder).absolute()


def _home() -> Path:
    return cache_dir() / "loading" / socket.gethostname()  # machines may share a cache, but not their process ids


def _fill(copy: Path, folder: Path, mapped: Collection[Path]) -> None:
    for entry in folder.iterdir():
        target = copy / entry.name
        if entry in mapped:
            shutil.copyfile(entry, target)
        elif any(entry in path.parents for path in mapped):
            target.mkdir()
            _fill(target, entry, mapped)
        else:
            target.symlink_to(entry.absolute())


def _remove_abandoned(home: Path) -> None:
    """What a process left when it was killed during a load. Each folder's name begins with its maker's id."""
    for entry in home.iterdir():
        owner = entry.name.partition("-")[0]
        if owner.isdigit() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(entry, ignore_errors=True)
