"""From 200 rows to 2,000, `map` should take ten times as long, and no more memory than its results do."""

from __future__ import annotations

import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import nbkit
from benchmarks.harness import Row, notebook
from nbkit.core.machine import release_memory, resident_memory
from tests.support.reference import SMOL

FEW, MANY = 200, 2000


def measure(llm: nbkit.LLM, rows: int) -> tuple[float, int]:
    """The seconds and the peak resident bytes of one run, with a new checkpoint and the live view."""
    frame, samples, ended = pd.DataFrame({"year": range(1000, 1000 + rows)}), [], threading.Event()

    def sample() -> None:
        while not ended.wait(0.05):
            samples.append(resident_memory())

    release_memory()
    with tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=sample, daemon=True).start()
        began = time.perf_counter()
        result = llm.map(
            frame, "In {{year}} the", raw=True, min_tokens=2, max_tokens=2, checkpoint=Path(folder, "rows")
        )
        took = time.perf_counter() - began
        ended.set()
    if result.error.notna().any():
        raise RuntimeError(result.error.dropna().iloc[0])
    return took, max(*samples, resident_memory())


def many_rows() -> Iterator[Row]:
    """After a warm-up, the long run lies between two short ones."""
    with notebook(f"{SMOL} --backend llama_cpp") as kernel:
        kernel.check("from benchmarks.mapping import measure")
        _, before, long, after = (kernel.value(f"measure(llm, {rows})") for rows in (FEW, FEW, MANY, FEW))
    short_s = statistics.mean([before[0], after[0]])
    yield Row(
        f"Time a row of map, at {MANY:,} rows against {FEW}",
        [(long[0] / MANY) / (short_s / FEW)],
        "<= 1.15",
        f"{long[0]:.3g} against {short_s:.3g} s",
    )
    yield Row(
        f"Peak memory of map for each row from {FEW} to {MANY:,}, results included, kB",
        [(long[1] - before[1]) / (MANY - FEW) / 1e3],
        "<= 2",
        f"{long[1] / 1e6:.1f} against {before[1] / 1e6:.1f} MB",
    )
