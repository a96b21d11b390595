"""The cache of converted models. An entry appears whole or not at all."""

from __future__ import annotations

import hashlib
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from nbkit.backends import children, needs
from nbkit.backends.sources import Source
from nbkit.core import progress
from nbkit.core.errors import LoadError, cannot_store, is_disk_full
from nbkit.core.files import cache_dir
from nbkit.decoding.worker import POLL_S

_LAYOUT = "v2"
_NO_ROOM_BYTES = 2**22
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written|iostream error")  # NumPy's words, and llama.cpp's


class ConverterError(LoadError):
    """The converter ran and failed, as it would again."""


def entry_name(source: Source, quant: str) -> str:
    """Names the model, and changes when its files do."""
    folder = source.folder
    if source.repo is not None:
        # A snapshot may have been converted before it had all of its files.
        names = needs.model_files(source.repo.cached_files(), folder, with_code=False)[0]
        label, identity = source.repo.repo_id, repr((source.repo.repo_id, source.revision, names))
    else:
        files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        label, identity = folder.resolve().name, repr((str(folder.resolve()), stamps))
    short = re.sub(r"[^\w.-]", "_", label.rpartition("/")[2], flags=re.ASCII)[:80]
    return f"{short}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}-{quant}"


def entry_path(kind: str, name: str) -> Path:
    return cache_dir() / _LAYOUT / kind / name


def cached(kind: str, name: str, make: Callable[[Path], Path]) -> Path:
    """The entry `name`. If it is missing, `make` builds it in a scratch folder and returns where it is."""
    target = entry_path(kind, name)
    if target.exists():
        return target
    scratch = target.with_name(f".{name}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(target.with_name(f".{name}.lock"))
        while not _acquired(lock):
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


def run(command: Sequence[str | Path], label: str) -> None:
    """Run a converter in a child process, and pass on the progress that it prints."""

    def on_line(line: str) -> None:
        if bar := re.match(r"(?:Writing|Saving .*): +(\d+)%", line):
            progress.report(progress.Progress(label, int(bar[1]), 100))
        elif tensor := re.match(r"\[ *(\d+)/ *(\d+)\]", line):
            progress.report(progress.Progress(label, int(tensor[1]), int(tensor[2])))

    progress.report(progress.Progress(label))
    outcome = children.run(command, on_line, {"ORT_DISABLE_TELEMETRY": "1"})
    if outcome.code != 0:
        blame_full_disk(outcome, label)
        lacks_module = "No module named" in outcome.complaint()
        cure = "Install that package" if lacks_module else "Use the transformers backend, or a ready-made model"
        raise ConverterError(f"{label} failed ({outcome.complaint()}). {cure}.")


def blame_full_disk(outcome: children.Outcome, label: str) -> None:
    """Some report only a short write, so the disk is looked at too."""
    short = _SHORT_WRITE.search("\n".join(outcome.lines))
    if short or is_disk_full(outcome.lines) or shutil.disk_usage(cache_dir()).free < _NO_ROOM_BYTES:
        raise LoadError(f"{label} failed, as the disk is full. Free some space, or set NBKIT_CACHE_DIR.")


def _acquired(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire(timeout=POLL_S)
    except filelock.Timeout:
        return False
    return True
