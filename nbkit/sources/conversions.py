"""The cache of converted models. An entry appears whole or not at all."""

from __future__ import annotations

import hashlib
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nbkit.core import progress
from nbkit.core.errors import cannot_store
from nbkit.core.files import cache_dir
from nbkit.core.interrupts import POLL_S
from nbkit.sources import required_files
from nbkit.sources.source import Source

_LAYOUT = "v2"


def entry_name(source: Source, quant: str) -> str:
    """Names the model, and changes when its files do."""
    folder = source.folder
    if source.repo is not None:
        # A snapshot may have been converted before it had all of its files.
        names = required_files.model_files(source.repo.cached_files(), folder, with_code=False)[0]
        label, identity = source.repo.repo_id, repr((source.repo.repo_id, source.revision, names))
    else:
        files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        label, identity = folder.resolve().name, repr((str(folder.resolve()), stamps))
    short = re.sub(r"[^\w.-]", "_", label.rpartition("/")[2], flags=re.ASCII)[:80]
    name = f"{short}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}-{quant}"
    source.used.conversions[name] = quant
    return name


def entry_path(kind: str, name: str) -> Path:
    return cache_dir() / _LAYOUT / kind / name


def entries(name: str) -> list[Path]:
    """What is stored under an `entry_name`, of any kind and with any ending."""
    return sorted(path for ending in ("", ".*") for path in (cache_dir() / _LAYOUT).glob(f"*/{name}{ending}"))


def cached(kind: str, name: str, make: Callable[[Path], Path]) -> Path:
    """The entry `name`. If it is missing, `make` builds it in a scratch folder and returns where it is."""
    target = entry_path(kind, name)
    if target.exists():
        return target
    import filelock  # which is slow to import

    scratch = target.with_name(f".{name}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(target.with_name(f".{name}.lock"))
        while True:
            with suppress(filelock.Timeout):
                lock.acquire(timeout=POLL_S)
                break
            progress.report(progress.Progress(f"Waiting for another process to make {name}"))
        try:
            if not target.exists():
                shutil.rmtree(scratch, ignore_errors=True)  # left by a process that was killed
                scratch.mkdir()
                make(scratch).rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()
    except OSError as error:
        raise cannot_store(f"make {name} in {target.parent}", error) from None
    return target
