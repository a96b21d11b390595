"""The hardware and versions that a benchmark's figures belong to."""

from __future__ import annotations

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

from nbkit.core import machine
from nbkit.engines import registry


def hardware() -> dict[str, Any]:
    gpus = _output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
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
    for spec in filter(None, map(registry.find, dict.fromkeys(used))):
        found |= spec.versions()
    return found


def _processor() -> str | None:
    with suppress(OSError):
        if named := re.search(r"^model name\s*: (?!unknown)(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return named[1]
    if sys.platform == "darwin":
        return _output_of("sysctl", "-n", "machdep.cpu.brand_string")
    return platform.processor() or None


def _output_of(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip() or None
    except (OSError, subprocess.SubprocessError):
        return None
