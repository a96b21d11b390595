"""Attribution, against scoring each of its prompts with nothing cached."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness import Row, notebook, ratio, timed
from tests.support.reference import SMOL

_SET_UP = """
parts = [f"On day {day} the wind was from the west, and {day % 7} ships passed." for day in range(1, 20)]
parts.append("How many ships passed on day 12?")
gen = llm.generate(" ".join(parts), temperature=0, max_tokens=12)
subsets = [parts, [], *([part] for part in parts), *([each for each in parts if each != part] for part in parts)]
prompts = [" ".join(each if each in kept else "" for each in parts) for kept in subsets]

def cold():
    for prompt in prompts:
        llm.score("Another text.")
        took = llm.score(gen.text, prompt=prompt, top_logprobs=0).profile
        assert not took.cached_tokens
        yield took.total_time_s
"""


def attribution() -> Iterator[Row]:
    """The cold side counts only its scoring calls, not the short ones between them that empty the cache."""
    for backend, engine in {"transformers": "transformers", "llama_cpp": "llama.cpp"}.items():
        with notebook(f"{SMOL} --backend {backend}") as kernel:
            kernel.check(_SET_UP)

            def cold() -> float:
                return float(kernel.value("sum(cold())"))

            ours = timed(kernel, 'llm.score("Another text."); assert llm.attribute(gen).parts == parts')
            name = f"Scoring each prompt cold, against attribution over 20 sentences, {engine}"
            yield ratio(name, ">= 1.5", cold, ours, 3, "s", warm=True)
