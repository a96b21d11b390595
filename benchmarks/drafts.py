"""SmolLM2-1.7B with the 135M as its draft model, against the same model alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import nbkit
from benchmarks.harness import STORY, Row, ratio
from tests.support.reference import SMOL

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_TOKENS = 96
_CASES = [
    ("code", ">= 1.4", "Write a Python function that merges two sorted lists into one sorted list.", 0),
    ("facts", ">= 1.4", "List the planets of the solar system in order, with one fact about each.", 0),
    ("a sampled story", ">= 0.95", STORY, 0.8),
]


def _speed(llm: nbkit.LLM, prompt: str, temperature: float) -> float:
    """Over the whole request, so that the draft's reading of the prompt counts."""
    answer = llm.generate(prompt, temperature=temperature, seed=0, min_tokens=_TOKENS, max_tokens=_TOKENS)
    return _TOKENS / (answer.profile.total_time_s or 0)


def _rows(engine: str, rounds: int = 3, **options: Any) -> Iterator[Row]:
    options |= {"device": "cpu", "n_ctx": 1024}
    with nbkit.load(LARGE, **options) as plain, nbkit.load(LARGE, draft_model=SMOL, **options) as drafted:
        for llm in (plain, drafted):
            llm.generate("Warm up.", max_tokens=2)
        for kind, target, *asked in _CASES:
            sides = (partial(_speed, llm, *asked) for llm in (drafted, plain))
            row = ratio(
                f"1.7B on {engine} with the 135M as draft, against none: {kind}", target, *sides, rounds, warm=True
            )
            same = "the same tokens" if drafted.last.text == plain.last.text else "other tokens"
            yield replace(row, detail=f"{row.detail}; {drafted.last.profile.guessed_tokens} guessed; {same}")


def draft_model() -> Iterator[Row]:
    yield from _rows("transformers")


def draft_model_f16() -> Iterator[Row]:
    yield from _rows("llama.cpp F16", backend="llama_cpp", quant="f16")


def draft_model_q8() -> Iterator[Row]:
    yield from _rows("llama.cpp Q8_0", backend="llama_cpp", quant="q8_0")


MEASURES = [draft_model, draft_model_f16, draft_model_q8]
