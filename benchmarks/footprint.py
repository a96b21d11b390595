"""What nbkit itself costs, in memory, start-up time, time a token, and bytes in a notebook."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from itertools import pairwise

import nbformat
from nbformat.v4 import new_code_cell, new_notebook, new_output

from benchmarks.harness import STORY, Row, exactly, notebook, ratio, row_of, timed
from tests.support.kernel import Kernel
from tests.support.reference import SMOL

# Linux's own high-water mark, which misses no peak. Writing 5 resets it.
RESET_PEAK = """
import re
def status(name): return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
"""
_SCORING = """
llm.score("Page in the weights.")
text = llm.detokenize(llm.tokenize("".join(f"On day {day} the wind was from the west. " for day in range(500)))[:4000])
"""
_VALUES_A_TOKEN = 30 * 2 * 3 * 64  # SmolLM2-135M: layers, keys and values, heads, width


def scoring_memory() -> Iterator[Row]:
    """llama.cpp has its cache in memory before the run, and transformers' grows during it."""
    for backend, cache in {"transformers": 4000 * _VALUES_A_TOKEN * 4, "llama_cpp": 0}.items():
        with notebook(f"{SMOL} --backend {backend} --n-ctx 4096") as kernel:
            kernel.check(_SCORING + RESET_PEAK)
            kernel.check("%%score\n{{text}}")
            grown, count = kernel.value("(status('VmHWM') - before, len(_scores.tokens))")
        name = f"MB to score {count:,} tokens, beyond weights and cache, {backend}"
        yield Row(name, [(grown - cache) / 1e6], "<= 200")


def loading() -> Iterator[Row]:
    def seconds(line: str) -> float:
        with Kernel() as kernel:
            return timed(kernel, line)()

    ours, theirs = (lambda: seconds("%load_ext nbkit")), (lambda: seconds("import pandas"))
    yield ratio("`%load_ext nbkit`, against `import pandas`", "<= 1", ours, theirs, 7, "s")


def long_answer() -> Iterator[Row]:
    """The engine does nothing, so all the time is nbkit's. Each figure is the median of 100 tokens."""
    with Kernel() as kernel:
        kernel.check("%load_ext nbkit\nfrom tests.support.scripted import with_logits")
        kernel.check(
            "import numpy\nllm = with_logits(3 * numpy.random.default_rng(0).normal(size=49_152), 49_152).llm()"
        )
        pairs = []
        for _ in range(5):
            kernel.check(f"%%generate llm {exactly(8100)}\n{STORY}")
            gaps = [after - before for before, after in pairwise(kernel.value("_gen.profile.token_times_s"))]
            late, early = (1000 * statistics.median(gaps[at - 50 : at + 50]) for at in (8000, 100))
            pairs.append((late, early))
    yield row_of("Own time a token at 8,000, against at 100", "<= 1.2", pairs, "ms")


def saved_output() -> Iterator[Row]:
    with notebook(f"{SMOL} --backend llama_cpp") as kernel:
        outputs = kernel.check(f"%%generate --profile {exactly(1000)}\n{STORY}").outputs
    saved = nbformat.v4.writes(
        new_notebook(cells=[new_code_cell(outputs=[new_output("display_data", each) for each in outputs])])
    )
    yield Row("kB saved for 1,000 tokens, with heatmap and profile", [len(saved.encode()) / 1000], "<= 250")
