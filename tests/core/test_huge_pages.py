"""The advice is read back from the kernel's own account of each mapping."""

import ctypes
import mmap
import re
from pathlib import Path

from nbkit.core.huge_pages import NewMemory


def block(megabytes):
    return mmap.mmap(-1, megabytes << 20, flags=mmap.MAP_PRIVATE)


def advised(memory):
    middle = ctypes.addressof(ctypes.c_char.from_buffer(memory, len(memory) // 2))
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return next("hg" in flags.split() for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16))


def test_only_large_new_blocks_are_advised():
    older = block(200)
    new = NewMemory()
    large = block(200)  # Linux puts it beside the older one, and lists the two as one mapping
    new.prefer_huge_pages()
    new = NewMemory()
    small = block(8)
    new.prefer_huge_pages()
    has_them = Path("/sys/kernel/mm/transparent_hugepage").exists()
    assert [advised(each) for each in (older, large, small)] == [False, has_them, False]
