"""The wait from a new kernel's first cell to its first token, with the model already downloaded and converted."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import nbkit
from benchmarks.harness import STORY, Row, copies, kernel_on, ratio, smol
from nbkit.sources.hub import HubRepo

_MODEL = smol("360M")


def _seconds(copy: Path, model: str, forget: list[Path]) -> float:
    """The files to `forget` are dropped from the page cache first, as after a restart of the machine."""
    for path in forget:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with kernel_on(copy) as kernel:
        began = time.perf_counter()
        kernel.check("%load_ext nbkit")
        kernel.check(f"%model {model} --device cpu")
        kernel.check(f"%%generate -n 1\n{STORY}")
        return time.perf_counter() - began


def _rows(label: str, model: str, weights: list[Path], rounds: int) -> Iterator[Row]:
    with copies() as both:
        for state, forget in {"": [], ", weights not in memory": weights}.items():
            sides = (partial(_seconds, copy, model, forget) for copy in both)
            name = f"First cell to first token, {label}{state}, against 0.1.0"
            yield ratio(name, "<= 0.9", *sides, rounds, "s", warm=bool(forget))


def first_token() -> Iterator[Row]:
    weights = HubRepo(_MODEL, None).fetch(["model.safetensors"]) / "model.safetensors"
    return _rows("transformers", f"{_MODEL} --backend transformers", [weights], 3)


def first_token_llama_cpp() -> Iterator[Row]:
    path = nbkit.convert(_MODEL, "llama_cpp")
    return _rows("a GGUF file", f'"{path}"', [path], 5)
