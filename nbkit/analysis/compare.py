"""Forcing the same tokens through several models."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbkit.backends.local import EngineRunner
from nbkit.core import checks, progress
from nbkit.core.config import TEMPLATE_OPTIONS, GenerationConfig, build
from nbkit.core.errors import InputError
from nbkit.core.messages import PromptLike, checked_prompt
from nbkit.core.tokens import Token
from nbkit.decoding.prompts import ScoringPlan
from nbkit.decoding.transcript import Step, Transcript
from nbkit.models.llm import LLM
from nbkit.models.stream import wait_for
from nbkit.results.comparison import Comparison, ModelReading
from nbkit.results.generation import Generation
from nbkit.results.views.live import passing_progress

_WINDOW = 64  # rows held at a time, for each of two models
_TIMED_TOKENS = 16


@dataclass(frozen=True)
class _Forced:
    """`ids[first:]` are the text's; `tokens` gives their texts. Models that tokenize alike share a `signature`."""

    ids: list[int]
    first: int
    tokens: list[Token]
    signature: object


def compare(
    models: Mapping[str, LLM], *, prompt: PromptLike | None = None, text: str | None = None, **options: Any
) -> Comparison:
    """Compare each model with the first, token by token.

    The tokens are those of `text`; or, without it, of the first model's answer to `prompt`. `options` are those of
    `generate`, but greedy and with 128 tokens by default.
    """
    if not isinstance(models, Mapping) or len(models) < 2 or not all(isinstance(m, LLM) for m in models.values()):
        checks.refuse("models", "a dict from names to two or more loaded models", models)
    if prompt is None and not text:
        raise InputError("There is nothing to compare on. Pass a prompt, a text, or both.")
    models = {str(name): llm for name, llm in models.items()}
    if prompt is not None:
        for llm in models.values():
            prompt = checked_prompt(prompt, None, llm._reader())
    options = {"temperature": 0, "max_tokens": 128, **options}
    config = build(GenerationConfig, None, options)
    with passing_progress():
        answers: dict[str, Generation] = {}
        for name, llm in models.items():
            progress.report(progress.Progress(f"Running {name}"))
            answers[name] = _timed(llm) if text else llm.generate(prompt or "", **options)
        lead = None if text else next(iter(answers.values()))
        if not (text := checks.text("text", text) if lead is None else lead.text):
            raise InputError("The first model's answer is empty, so there is nothing to compare. Change the prompt.")
        readings = _read(models, text, prompt, config, answers if lead else {})
    return Comparison(
        text=text,
        readings=[
            replace(readings[name], decoding_speed=answer.profile.decoding_speed, answer=lead and answer)
            for name, answer in answers.items()
        ],
    )


def _timed(llm: LLM) -> Generation:
    wanted: dict[str, Any] = {"min_tokens": _TIMED_TOKENS, "temperature": 0}
    known = {name: value for name, value in wanted.items() if name in llm.capabilities.options}
    return llm.generate("Tell me a story.", max_tokens=_TIMED_TOKENS, **known)


def _read(
    models: Mapping[str, LLM],
    text: str,
    prompt: PromptLike | None,
    config: GenerationConfig,
    answers: dict[str, Generation],
) -> dict[str, ModelReading]:
    """Models with logits that make the same ids as the first go in step with it; the rest score the text alone."""
    local = {name: llm._engine_runner() for name, llm in models.items() if llm.capabilities.logits}
    if answers:
        forced = {name: _answer_as_forced(answers[name], text, runner) for name, runner in local.items()}
    else:
        checked = None if prompt is None else checked_prompt(prompt)
        if checked is not None:  # the same thought for all, so that the text alone is compared
            prompt = checked = next(iter(models.values()))._with_thought(text, checked, config)
        forced = {name: _text_as_forced(runner.plan_scoring(text, checked, config)) for name, runner in local.items()}
    lead = forced.get(next(iter(models)))
    readings: dict[str, ModelReading] = {}
    if lead:
        alike = {name: own for name, own in forced.items() if own.signature == lead.signature}
        # Each model reads its own prompt, since the tokens of an image belong to the model that made them.
        ids = {name: [*own.ids[: lead.first], *lead.ids[lead.first :]] for name, own in alike.items()}
        readings = _in_step({name: models[name] for name in alike}, ids, lead)
    for name, llm in models.items():
        if name not in readings:
            differs = name in local and lead is not None
            tokens, limit = None, "cannot score a text"
            if llm.capabilities.score:
                tokens = _scored(llm, text, prompt, config, answers.get(name))
                limit = (
                    "has another tokenizer or chat template"
                    if differs
                    else "or the reference gives only its top tokens"
                )
            readings[name] = ModelReading(
                name=name, model=llm.info, tokens=tokens, limit=limit, same_context=not differs
            )
        readings[name] = replace(readings[name], memory_bytes=local[name].weight_bytes if name in local else None)
    return readings


def _scored(
    llm: LLM, text: str, prompt: PromptLike | None, config: GenerationConfig, own: Generation | None
) -> list[Token]:
    """A reply may begin in a thought, so it follows the very prompt that the model's `own` reply did."""
    if own and own.thinking is not None and own.prompt_ids and not (own.images or own.audio):
        return llm.score(text, prompt=own.prompt_ids).tokens
    framing = {option: getattr(config, option) for option in (*TEMPLATE_OPTIONS, "raw", "detail")}
    return llm.score(text, prompt=prompt, **framing).tokens


def _answer_as_forced(answer: Generation, text: str, runner: EngineRunner) -> _Forced:
    prompt_ids = answer.prompt_ids or []
    ids = [*runner.prompt_of(answer), *(token.id or 0 for token in answer.tokens)]
    return _Forced(ids, len(prompt_ids), answer.tokens, (prompt_ids, runner.tokenize(text)))


def _text_as_forced(plan: ScoringPlan) -> _Forced:
    transcript = Transcript()
    for position in range(plan.first, len(plan.ids)):
        transcript.add(plan.place(Step(piece=b""), position))
    transcript.close()
    return _Forced(plan.ids, plan.first, transcript.tokens, (list(map(int, plan.ids)), plan.first))


def _in_step(models: Mapping[str, LLM], ids: Mapping[str, list[int]], forced: _Forced) -> dict[str, ModelReading]:
    start = max(forced.first, 1)
    numbers: dict[str, list[Token]] = {name: [Token(None, "", 0)] * (start - forced.first) for name in models}
    kls: dict[str, list[float | None]] = {name: [None] * (start - forced.first) for name in models}
    for first in range(start, len(forced.ids), _WINDOW):
        progress.report(progress.Progress("Comparing", first - start, len(forced.ids) - start, "tokens"))
        reference: list[Any] = []
        for name, llm in models.items():
            job = llm._engine_runner().start_reading(ids[name][: first + _WINDOW], first, resumes=first > start)
            wait_for(job)
            rows, job.rows = job.rows, []
            reference = reference or rows
            numbers[name] += job.tokens
            kls[name] += [0.0 if rows is reference else kl(*pair) for pair in zip(reference, rows, strict=True)]
    return {
        name: ModelReading(
            name=name,
            model=llm.info,
            tokens=[
                replace(own, id=token.id, text=token.text, offset=token.offset)
                for token, own in zip(forced.tokens, numbers[name], strict=True)
            ],
            kl=kls[name],
        )
        for name, llm in models.items()
    }


def kl(reference: Any, other: Any) -> float:
    """KL(reference ‖ other) in nats, from two rows of logits. Rows that only pad a vocabulary are left out."""
    size = min(len(reference), len(other))
    p, q = (row[:size].astype(np.float64) - row[:size].max() for row in (reference, other))
    weights = np.exp(p)
    possible = weights > 0
    gap = (weights[possible] * (p[possible] - q[possible])).sum() / weights.sum()
    return max(0.0, float(gap + np.log(np.exp(q).sum() / weights.sum())))
