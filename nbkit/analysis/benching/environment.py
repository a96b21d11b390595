"""The hardware and versions that a benchmark's figures belong to."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import psutil

from nbkit.backends.registry import BuiltIn, backends
from nbkit.core import machine


def hardware() -> dict[str, Any]:
    gpus = _said("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    return {
        "cpu": _processor(),
        "cores": machine.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": gpus and ", ".join(gpus.splitlines()),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
    }


def versions(used: Iterable[str]) -> dict[str, str]:
    """Of Python, nbkit and the packages of these backends."""
    found = {"python": platform.python_version(), "nbkit": sys.modules["nbkit"].__version__}
    for entry in map(backends().get, dict.fromkeys(used)):
        for requirement in entry.packages.values() if isinstance(entry, BuiltIn) else ():
            package = requirement.partition("[")[0]
            with suppress(importlib.metadata.PackageNotFoundError):
                found[package] = importlib.metadata.version(package)
    return found


def _processor() -> str | None:
    with suppress(OSError):
        if named := re.search(r"^model name\s*: (?!unknown)(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return named[1]
    if sys.platform == "darwin":
        return _said("sysctl", "-n", "machdep.cpu.brand_string")
    return platform.processor() or None


def _said(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip() or None
    except (OSError, subprocess.SubprocessError):
        return None
