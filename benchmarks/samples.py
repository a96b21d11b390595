"""Several samples of one prompt, which is read once."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness import Row, notebook, ratio, timed
from tests.support.reference import SMOL

_SETUP = """
from itertools import count
log = "".join(f"On day {day} the wind was from the west, and {day % 7} ships passed.\\n" for day in range(100, 124))
numbers, options = count(100), dict(min_tokens=8, max_tokens=8)
def cold():
    "A prompt that begins differently from any before it."
    return dict(prompt=f"{log}Was it windy?", system=f"Log {next(numbers)}.")
llm.generate(**cold(), max_tokens=2), llm.sample("Hi", n=16, max_tokens=2)
"""


def samples() -> Iterator[Row]:
    for backend, engine in {"transformers": "transformers", "llama_cpp": "llama.cpp"}.items():
        with notebook(f"{SMOL} --backend {backend}") as kernel:
            kernel.check(_SETUP)
            singly = timed(kernel, "[llm.generate(**cold(), **options) for _ in range(16)]")
            together = timed(kernel, "drawn = llm.sample(**cold(), n=16, **options)")
            name = f"16 cold runs, against 16 samples of 8 tokens on a 500-token prompt, {engine}"
            row = ratio(name, ">= 5", singly, together, 3, "s", warm=True)
            read = kernel.value("drawn.profile.prompt_tokens - drawn.profile.cached_tokens")
            length = kernel.value("len(drawn[0].prompt_ids)")
            yield Row(name, row.values, row.target, f"{row.detail}; {read} tokens read for a prompt of {length}")
