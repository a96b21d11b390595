"""Running an engine's converter in a child process. `sources/conversions.py` caches what it makes."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from nbkit.core.errors import LoadError, is_disk_full
from nbkit.core.files import cache_dir
from nbkit.core.progress import Progress, report
from nbkit.processes import child

_NO_ROOM_BYTES = 2**22
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written|iostream error")  # NumPy's words, and llama.cpp's


class ConverterError(LoadError):
    """The converter ran and failed, as it would again."""


def run_module(module: str, arguments: Sequence[str | Path], label: str) -> None:
    """Run a converter that is started as `python -m module`."""
    run(child.PROGRAMS, "run_module", [module, *arguments], label)


def run(script: Path, function: str, arguments: Sequence[object], label: str) -> None:
    """Call a script's function, and report the progress that it prints under `label`."""

    def on_line(line: str) -> None:
        if bar := re.match(r"(?:Writing|Saving .*): +(\d+)%", line):
            report(Progress(label, int(bar[1]), 100))
        elif tensor := re.match(r"\[ *(\d+)/ *(\d+)\]", line):
            report(Progress(label, int(tensor[1]), int(tensor[2])))

    report(Progress(label))
    try:
        child.run(script, function, *arguments, on_line=on_line, env={"ORT_DISABLE_TELEMETRY": "1"})
    except child.ChildError as error:
        raise_if_disk_full(error, label)
        lacks_module = "No module named" in error.cause()
        cure = "Install that package" if lacks_module else "Use the transformers backend, or a ready-made model"
        raise ConverterError(f"{label} failed ({error.cause()}). {cure}.") from None


def raise_if_disk_full(error: child.ChildError, label: str) -> None:
    """Some programs report only a short write, so the free space is checked too."""
    short = _SHORT_WRITE.search("\n".join(error.log))
    if short or is_disk_full(error.log) or shutil.disk_usage(cache_dir()).free < _NO_ROOM_BYTES:
        raise LoadError(f"{label} failed, as the disk is full. Free some space, or set NBKIT_CACHE_DIR.") from None
