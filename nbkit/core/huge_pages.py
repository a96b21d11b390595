"""Asking Linux for huge pages for what a library allocates. Most systems give them only on request.

Decoding reads every weight once a token. On 4 kB pages, a good part of that time goes to translating addresses.
"""

from __future__ import annotations

import ctypes
import mmap
import re
from collections.abc import Iterator
from pathlib import Path

_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_LARGE = 32 << 20  # glibc maps an allocation of this size by itself
_ANONYMOUS = re.compile(rb"^(\w+)-(\w+) rw-p \w+ \S+ 0 *(?:\[anon:.*)?$", re.MULTILINE)
Span = tuple[int, int]


class NewMemory:
    """The large blocks that the process maps from now on. The advice changes no contents, whoever owns them."""

    def __init__(self) -> None:
        self._before = _mapped()

    def prefer_huge_pages(self) -> None:
        """It takes effect at once for pages that have not been touched yet."""
        for start, end in _without(_mapped(), self._before):
            if end - start >= _LARGE:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _ADVICE)


def _mapped() -> list[Span]:
    try:
        maps = Path("/proc/self/maps").read_bytes() if _ADVICE else b""
    except OSError:
        return []
    return [(int(start, 16), int(end, 16)) for start, end in _ANONYMOUS.findall(maps)]


def _without(spans: list[Span], older: list[Span]) -> Iterator[Span]:
    """Linux merges neighbouring mappings, so a new block may be part of a span."""
    for start, end in spans:
        for low, high in older:
            if low < end and start < high:
                yield start, max(start, low)
                start = min(high, end)
        yield start, end
