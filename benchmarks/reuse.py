"""What is spared by not doing the same work twice: a prefix, an image, or a pass over the weights."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Row, notebook, ratio
from tests.support.kernel import Kernel
from tests.support.reference import SMOL
from tests.support.seeing import SMOLVLM

_ENGINES = {"transformers": "transformers", "llama_cpp": "llama.cpp"}
_THINGS = "bread rain glass bees tides salt maps clocks wool sleep moss ink frost kites rust echoes".split()  # noqa: SIM905


def _first_token(kernel: Kernel, cell: str) -> float:
    kernel.check(cell)
    return float(kernel.value("_gen.profile.ttft_s"))


def edited_prompt() -> Iterator[Row]:
    """A cold run begins differently from any before it, and each edit follows one."""
    log = "".join(f"On day {day} the wind was from the west, and {day % 7} ships passed.\n" for day in range(100, 175))
    for backend, engine in _ENGINES.items():
        with notebook(f"{SMOL} --backend {backend}") as kernel:
            _first_token(kernel, "%%generate -n 1\nHi")
            shares: dict[str, list[float]] = {"--seed 1": [], "": []}
            for turn in range(3):
                cell = f"%%generate -n 1 --system {turn} {{}}\n{log}{{}}"
                cold = _first_token(kernel, cell.format("", "Was it windy?"))
                for flag, values in shares.items():
                    values.append(_first_token(kernel, cell.format(flag, f"{len(flag)} ships: on what day?")) / cold)
            detail = f"cold {cold:.3g} s for {kernel.value('_gen.profile.prompt_tokens')} tokens"
        for flag, values in shares.items():
            name = f"First token after editing the last line, against cold, {engine}, {'' if flag else 'un'}seeded"
            yield Row(name, values, "<= 0.12", detail)


def second_question() -> Iterator[Row]:
    for backend, engine in _ENGINES.items():
        with notebook(f"{SMOLVLM} --backend {backend}") as kernel:
            pairs = []
            for colour in ("grey", "red", "green", "blue"):
                kernel.check(f"from tests.support.seeing import circle\nimage = circle({colour!r})")
                asked = ("What colour is the circle?", "How many shapes are there?")
                pairs.append([_first_token(kernel, f"%%generate -n 1 --image image\n{each}") for each in asked])
        name = f"First token of a second question about an image, against the first, {engine}"
        detail = f"{pairs[-1][1]:.3g} against {pairs[-1][0]:.3g} s"
        yield Row(name, [second / first for first, second in pairs[1:]], "<= 0.15", detail)


def batch() -> Iterator[Row]:
    prompts = [f"Tell me about {thing}{', and how it comes to be' * (n % 3)}." for n, thing in enumerate(_THINGS)]
    for (backend, engine), target, count, rounds in zip(
        _ENGINES.items(), (">= 4", ">= 1.7"), (32, 48), (3, 5), strict=True
    ):
        with notebook(f"{SMOL} --backend {backend}") as kernel:
            kernel.check(
                f"import time\nprompts, options = {prompts}, dict(seed=0, min_tokens={count}, max_tokens={count})"
            )

            def speed(code: str, count: int = count) -> float:
                kernel.check(f"began = time.perf_counter()\n{code}\ntook = time.perf_counter() - began")
                return len(prompts) * count / float(kernel.value("took"))

            together = partial(speed, "llm.generate_batch(prompts, **options)")
            singly = partial(speed, "[llm.generate(prompt, **options) for prompt in prompts]")
            kernel.check("llm.generate_batch(prompts, max_tokens=2)")
            yield ratio(
                f"16 prompts as a batch, against one at a time, {engine}", target, together, singly, rounds, warm=True
            )
