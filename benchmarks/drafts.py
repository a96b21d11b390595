"""SmolLM2-1.7B with the 135M as its draft model, against the same model alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import nbkit
from benchmarks.harness import STORY, Row, row_of
from nbkit.decoding.guessing import DraftModel
from nbkit.models.base import client_of
from tests.support.reference import SMOL

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_TOKENS = 64
_CODE = [
    "Write a Python function that checks whether a number is prime.",
    "Write a binary search in Python.",
    "Write a JavaScript function that removes the duplicates from an array.",
]
_FACTS = ["Name the days of the week, and the origin of each name.", "Describe the water cycle.", "What is DNA?"]
_CASES = [
    ("greedy code", ">= 1.4", _CODE, 0),
    ("greedy facts", ">= 1.4", _FACTS, 0),
    ("sampled stories", ">= 0.95", [STORY, "Tell me a story about a fox."], 0.8),
]


def _speed(answer: nbkit.Generation) -> float:
    """Over the whole request, so that the draft's reading of the prompt counts."""
    return _TOKENS / (answer.profile.total_time_s or 0)


def _rows(engine: str, **options: Any) -> Iterator[Row]:
    """Each prompt is asked once, so the draft has never seen it. The side that goes first alternates."""
    with nbkit.load(LARGE, draft_model=SMOL, device="cpu", n_ctx=512, **options) as llm:
        runner = client_of(llm).engine_runner()
        sides = runner.draft, None  # one copy of the weights serves both

        def answer(draft: DraftModel | None, prompt: str, **asked: Any) -> nbkit.Generation:
            runner.draft = draft
            try:
                return llm.generate(prompt, **asked)
            finally:
                runner.draft = sides[0]

        llm.generate("Warm up.", min_tokens=6, max_tokens=6)
        for kind, target, prompts, temperature in _CASES:
            asked = {"temperature": temperature, "seed": 0, "min_tokens": _TOKENS, "max_tokens": _TOKENS}
            pairs = []
            for turn, prompt in enumerate(prompts):
                order = 1 if turn % 2 else -1
                pairs.append([answer(draft, prompt, **asked) for draft in sides[::order]][::order])
            speeds = [(_speed(ours), _speed(theirs)) for ours, theirs in pairs]
            row = row_of(f"1.7B on {engine} with the 135M as draft, against none: {kind}", target, speeds)
            guessed = sum(ours.profile.guessed_tokens or 0 for ours, _ in pairs) / (_TOKENS * len(pairs))
            same = sum(ours.text == theirs.text for ours, theirs in pairs)
            detail = f"least {min(row.values):.2f}; {guessed:.0%} guessed; the same text in {same} of {len(pairs)}"
            yield replace(row, detail=f"{row.detail}; {detail}")


def draft_model() -> Iterator[Row]:
    yield from _rows("transformers")


def draft_model_f16() -> Iterator[Row]:
    yield from _rows("llama.cpp F16", backend="llama_cpp", quant="f16")


def draft_model_q8() -> Iterator[Row]:
    yield from _rows("llama.cpp Q8_0", backend="llama_cpp", quant="q8_0")


MEASURES = [draft_model, draft_model_f16, draft_model_q8]
