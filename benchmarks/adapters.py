"""LoRA adapters: the memory that a second one takes, and decoding with one."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, cell_speed, exactly, notebook, ratio
from tests.support.adapters import save_adapter
from tests.support.reference import SMOL

_RESIDENT = """
from nbkit.core import machine

def resident(model):
    model.score("The capital of France is Paris.")
    machine.release_memory()
    return machine.resident_memory()
"""


def adapters() -> Iterator[Row]:
    """Each has rank 16 on every matrix of the blocks, which is 20 MB."""
    with tempfile.TemporaryDirectory() as scratch:
        first, second = (save_adapter(SMOL, Path(scratch, f"{seed}"), seed=seed, spread=0.002, r=16) for seed in (0, 1))
        size = (second / "adapter_model.safetensors").stat().st_size
        for label, flags, count in [
            ("transformers", "--dtype float32", 32),
            ("llama.cpp", "--backend llama_cpp --n-ctx 2048", 96),
            ("MLX", "--backend mlx --dtype float32", 12),
        ]:
            with notebook(f"{SMOL} {flags}") as kernel:
                kernel.check(f"{_RESIDENT}\ntuned = llm.with_adapter({str(first)!r})\nbefore = resident(tuned)")
                # Any variant that has run keeps a KV cache, so one that adds no weights is the control.
                kernel.check(f"half = llm.with_adapter({str(first)!r}, 0.5)\ncontrol = resident(half)")
                kernel.check(f"other = llm.with_adapter({str(second)!r})")
                grown, cache = kernel.value("(resident(other) - control, control - before)")
                grown -= cache
                detail = f"{grown / 1e6:.3g} against {size / 1e6:.3g} MB, besides {cache / 1e6:.3g} for any variant"
                yield Row(f"Memory for a second adapter, against its file, {label}", [grown / size], "<= 1.25", detail)
                sides = (cell_speed(kernel, f"{name} {exactly(count)}") for name in ("tuned", "llm"))
                yield ratio(f"Decoding with an adapter, against without, {label}", ">= 0.7", *sides, 3)
