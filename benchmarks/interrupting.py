"""500 interrupts at seeded moments of `map`, in a real kernel: each should stop it within a second, and lose no row."""

from __future__ import annotations

import itertools
import os
import random
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from IPython import get_ipython

from benchmarks.harness import Row, notebook
from tests.support.interrupting import faults_in, requests_of
from tests.support.reference import SMOL

COUNT = 500
SCHEMA = {"type": "object", "properties": {"leap": {"type": "boolean"}}, "required": ["leap"]}
YEARS, TEMPLATE = pd.DataFrame({"year": range(1000, 6000)}), "The year {{year}}:"
_LATEST_S, _WIDEST_GAP_S = 1.5, 0.1


def measure(schema: bool, cell: bool, waits: list[float]) -> tuple[float, int, list[str]]:
    """Run in the kernel. The seconds from the first signal to the end of the call, the rows kept, and what is amiss."""
    shell, sent, ended = get_ipython(), [], []
    variables, llm = shell.user_ns, shell.user_ns["llm"]
    variables["out"] = llm.last_map = None

    def send() -> None:
        for wait_s in waits:
            time.sleep(wait_s)
            sent.append(time.perf_counter())
            os.kill(os.getpid(), signal.SIGINT)

    with tempfile.TemporaryDirectory() as folder, requests_of(llm) as jobs:
        path, sender = Path(folder, "rows.jsonl"), threading.Thread(target=send)
        limit = "--schema SCHEMA -n 12" if schema else "-n 2"
        try:
            try:
                sender.start()
                if cell:
                    shell.run_cell_magic(
                        "generate", f"llm --over YEARS --raw {limit} -o out --checkpoint {path}", TEMPLATE
                    )
                else:
                    options = {"schema": SCHEMA, "max_tokens": 12} if schema else {"max_tokens": 2}
                    llm.map(YEARS, TEMPLATE, raw=True, checkpoint=path, **options)
                raise RuntimeError("The interrupt was swallowed.")
            except KeyboardInterrupt:
                ended.append(time.perf_counter())
            time.sleep(_WIDEST_GAP_S * len(waits))
        except KeyboardInterrupt:  # the second came after the call
            ended.append(time.perf_counter())
        sender.join()
        if (answers := llm.last_map) is None or (cell and variables["out"] is not answers):
            return ended[0] - sent[0], 0, ["the frame is not this run's"]
        return ended[0] - sent[0], int((answers.stop_reason != "user").sum()), faults_in(answers, jobs, path)


def interrupts() -> Iterator[Row]:
    """Plain and under a schema, single and double, by `llm.map` and by a cell, in turn."""
    draw, kinds = random.Random(0), itertools.cycle(itertools.product([False, True], repeat=3))
    results: dict[tuple[bool, bool], list[tuple[float, int, list[str]]]] = {}
    with notebook(f"{SMOL} --backend llama_cpp") as kernel:
        kernel.check("from benchmarks.interrupting import SCHEMA, YEARS, measure")
        for schema, double, cell in itertools.islice(kinds, COUNT):
            waits = [draw.uniform(0.01, _LATEST_S), _WIDEST_GAP_S * draw.random() ** 3][: 1 + double]
            kernel.check(f"result = measure({schema}, {cell}, {waits})")
            results.setdefault((schema, double), []).append(kernel.value("result"))
    for (schema, double), each in results.items():
        times, kind = sorted(took for took, _, _ in each), ("single", "double")[double] + ", under a schema" * schema
        detail = f"median {times[len(times) // 2]:.2f} s"
        yield Row(f"Slowest stop of map in {len(each)} interrupts, {kind}, s", times[-1:], "<= 1", detail)
    runs = list(itertools.chain(*results.values()))
    amiss = [faults for _, _, faults in runs if faults]
    detail = amiss[0][0] if amiss else f"{sum(kept for _, kept, _ in runs):,} rows kept"
    yield Row(f"Interrupts of {len(runs)} that lost a row or left a request running", [len(amiss)], "<= 0", detail)
