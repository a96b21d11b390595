"""What this process may really use: a container's quota counts, not the host's size."""

from __future__ import annotations

import ctypes
import gc
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from nbkit.core.errors import LoadError

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_OMP_PAUSE_SOFT = 1
_for_drafts: list[int] = []


def cpu_count() -> int:
    """Physical cores, capped by CPU affinity and by cgroup quotas."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or [*_words(group / "cpu.cfs_quota_us"), *_words(group / "cpu.cfs_period_us")]
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(math.floor(int(quota[0]) / int(quota[1])))
    return max(1, min(limits))


def available_memory() -> int:
    """Bytes that can still be allocated. A cgroup's file cache counts as free, since it is reclaimed."""
    free = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            free.append(int(limit[0]) - int(stat.get("anon") or stat.get("total_rss") or 0))
    return max(0, min(free))


@contextmanager
def beside_draft(size: int) -> Iterator[None]:
    """While a model loads, keep free the `size` bytes that its draft model has yet to allocate."""
    _for_drafts.append(size)
    try:
        yield
    finally:
        _for_drafts.remove(size)


def left_by_drafts(available: int) -> int:
    return max(0, available - sum(_for_drafts))


def require_memory(weights: int, cache: int, available: int, smaller: str) -> None:
    available = left_by_drafts(available)
    beside, cure = (" beside its draft model", " leave out draft_model,") if _for_drafts else ("", "")
    if weights + cache > available:
        raise LoadError(
            f"This model needs about {size_text(weights + cache)} ({size_text(weights)} of weights and "
            f"{size_text(cache)} for a full context), and {size_text(available)} is free{beside}. "
            f"Unload another model,{cure} lower n_ctx or {smaller}. "
            "To try anyway, pass check_memory=False (--no-check-memory)."
        )


def resident_memory() -> int:
    return _process(os.getpid()).memory_info().rss


@cache
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def release_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Hand freed pages back to the system, which glibc does not do by itself."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def dismiss_openmp_threads() -> None:
    """End the calling thread's OpenMP team, which comes back when it is next needed.

    With more team threads than cores, even idle ones, libgomp sleeps at every barrier, and decoding slows down.
    """
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def size_text(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, in both cgroup versions."""
    for line in _words(OWN_CGROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            own = Path(path.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
