"""Forcing the same tokens through several models."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbkit.analysis.bench.measuring import timing_options
from nbkit.analysis.layer_errors import HELD_BYTES, layer_errors, matching_inspectors, require_same_tokens
from nbkit.core import checks, progress
from nbkit.core.config import PROMPT_OPTIONS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.messages import Prompt, PromptLike, media_in
from nbkit.core.options import build, derive
from nbkit.core.tokens import Token
from nbkit.decoding.detokenizer import Detokenizer, Step
from nbkit.decoding.scoring import ScoringPlan
from nbkit.engines.engine_runner import EngineRunner
from nbkit.media.images import check_size, pixel_limit
from nbkit.models.base import client_of
from nbkit.models.client import LLMClient
from nbkit.models.inside.inspector import Inspector
from nbkit.models.llm import LLM
from nbkit.models.stream import wait_for
from nbkit.results.comparison import Comparison, ModelReading
from nbkit.results.generation import Generation
from nbkit.views.live import passing_progress

_CHUNK = 64  # rows of logits held at a time, for each of two models
_TIMED_TOKENS = 16
_DEFAULTS = {"temperature": 0, "max_tokens": 128}
_SAMPLE = "The river runs past 12 old mills."
_OTHER_TOKENS = "has another tokenizer or chat template"
_TOP_TOKENS_ONLY = "or the reference gives only its top tokens"


@dataclass(frozen=True)
class _ForcedTokens:
    """`ids[first:]` are the text's; `tokens` gives their texts. Models that tokenize alike share a `signature`."""

    ids: list[int]
    first: int
    tokens: list[Token]
    signature: object


def compare(
    models: Mapping[str, LLM],
    *,
    prompt: PromptLike | None = None,
    text: str | None = None,
    layers: bool = False,
    **options: Any,
) -> Comparison:
    """Compare models with the first of them, token by token, on the same tokens.

    In-process models that share a tokenizer get the KL divergence of their whole distributions at each token. Any
    other model that can score a text gets its logprobs only.

    Args:
        models: Two or more loaded models, by name. The first is the reference.
        prompt: A prompt. Without `text`, every model answers it, and the first one's answer is the text.
        text: The text to force through every model: alone, or as the answer to `prompt`.
        layers: Also compare the residual stream after each block, for the result's `layers`. The models must have the
            same depth, width and tokens, and run on transformers, llama.cpp or MLX.
        **options: Any option of `LLM.generate`. By default the answers are greedy, with at most 128 tokens.

    Returns:
        Each model's agreement with the reference, its speed and its memory.

    Examples:
        >>> same = nbkit.compare({"one": llm, "again": llm}, prompt="Count to three.", max_tokens=4)
        >>> round(max(same.readings[1].kl), 3)
        0.0
    """
    if not isinstance(models, Mapping) or len(models) < 2 or not all(isinstance(m, LLM) for m in models.values()):
        checks.refuse("models", "a dict from names to two or more loaded models", models)
    config = build(GenerationConfig, None, {**_DEFAULTS, **options})
    named = {str(name): llm for name, llm in models.items()}
    return compare_checked(named, config, options, prompt=prompt, text=text, layers=checks.flag("layers", layers))


def compare_checked(
    models: Mapping[str, LLM],
    config: GenerationConfig,
    asked: Collection[str],
    *,
    prompt: Any = None,
    text: Any = None,
    layers: bool = False,
    begin: Callable[[], None] = lambda: None,
) -> Comparison:
    """`compare`, for a config that is checked already. Every model must honour the options that were `asked` for.

    `begin` is called once the models are known to fit together, before the first of them answers.
    """
    if prompt is None and not text:
        raise InputError("There is nothing to compare on. Pass a prompt, a text, or both.")
    config = build(GenerationConfig, config, {name: value for name, value in _DEFAULTS.items() if name not in asked})
    if prompt is not None:
        prompt = _checked_for_all(prompt, [client_of(llm) for llm in models.values()])
    with passing_progress():
        inspectors = _inspectors(models, text, prompt, config) if layers else {}
        begin()
        answers: dict[str, Generation] = {}
        for name, llm in models.items():
            progress.report(progress.Progress(f"Running {name}"))
            if text:  # only for its speed
                answers[name] = llm.generate("Tell me a story.", **timing_options(llm, _TIMED_TOKENS))
            else:
                wait_for(job := client_of(llm).submit(prompt, client_of(llm).settle(config, {*asked, *_DEFAULTS})))
                answers[name] = job.result()
        reference = None if text else next(iter(answers.values()))
        if not (text := checks.text("text", text) if reference is None else reference.text):
            raise InputError("The first model's answer is empty, so there is nothing to compare. Change the prompt.")
        readings = _readings(models, text, prompt, config, answers if reference else {}, inspectors)
    for name, answer in answers.items():
        speed = answer.profile.decoding_speed
        readings[name] = replace(readings[name], decoding_speed=speed, answer=reference and answer)
    return Comparison(text=text, readings=[readings[name] for name in models])


def _checked_for_all(given: object, clients: list[LLMClient]) -> Prompt:
    """The prompt's media are opened once, but each model has its own limits."""
    prompt = clients[0].check_prompt(given)
    for client in clients:
        for kind in ("image", "audio"):
            if media_in(prompt, kind):
                client.reader().require(kind)
        for image in media_in(prompt, "image"):
            check_size(image.size, pixel_limit(client.max_pixels), "the image")
    return prompt


def _inspectors(
    models: Mapping[str, LLM], text: object, prompt: Prompt | None, config: GenerationConfig
) -> dict[str, Inspector]:
    """Models whose layers cannot be compared are refused now, not after they have all answered."""
    inspectors, sample = matching_inspectors(models), checks.text("text", text or _SAMPLE)
    require_same_tokens({name: each.runner.tokenize(sample) for name, each in inspectors.items()}, "tokenizer")
    if prompt is not None and not any(media_in(prompt, kind) for kind in ("image", "audio")):
        require_same_tokens({name: each.runner.encoder.encode(prompt, config).ids for name, each in inspectors.items()})
    return inspectors


def _readings(
    models: Mapping[str, LLM],
    text: str,
    prompt: Prompt | None,
    config: GenerationConfig,
    answers: dict[str, Generation],
    inspectors: Mapping[str, Inspector],
) -> dict[str, ModelReading]:
    """Models with logits that make the same ids as the first run in lockstep with it; the rest score the text alone."""
    local = {name: client_of(llm).engine_runner() for name, llm in models.items() if llm.capabilities.logits}
    if answers:
        forced = {name: _answer_as_forced(answers[name], text, runner) for name, runner in local.items()}
    else:
        if prompt is not None:  # the same thought for all, so that the text alone is compared
            prompt = client_of(next(iter(models.values()))).with_thought(text, prompt, config)
        forced = {name: _text_as_forced(runner.plan_scoring(text, prompt, config)) for name, runner in local.items()}
    if inspectors:
        require_same_tokens({name: own.signature for name, own in forced.items()})
    reference = forced.get(next(iter(models)))
    readings: dict[str, ModelReading] = {}
    if reference:
        alike = {name: own for name, own in forced.items() if own.signature == reference.signature}
        # Each model reads its own prompt, since the tokens of an image belong to the model that made them.
        ids = {name: [*own.ids[: reference.first], *reference.ids[reference.first :]] for name, own in alike.items()}
        readings = _in_lockstep({name: models[name] for name in alike}, ids, reference)
        for name, (errors, cosines) in (layer_errors(inspectors, ids) if inspectors else {}).items():
            readings[name] = replace(readings[name], relative_error=errors.tolist(), cosine=cosines.tolist())
    for name, llm in models.items():
        if (reading := readings.get(name)) is None:
            differs = name in local and reference is not None
            tokens, limit = None, "cannot score a text"
            if llm.capabilities.score:
                tokens = _scored(llm, text, prompt, config, answers.get(name))
                limit = _OTHER_TOKENS if differs else _TOP_TOKENS_ONLY
            reading = ModelReading(name=name, model=llm.info, tokens=tokens, limit=limit, same_context=not differs)
        readings[name] = replace(reading, memory_bytes=local[name].weight_bytes if name in local else None)
    return readings


def _scored(llm: LLM, text: str, prompt: Any, config: GenerationConfig, own: Generation | None) -> list[Token]:
    """A reply may begin in a thought, so it follows the very prompt that the model's `own` reply did."""
    if own and own.thinking is not None and own.prompt_ids and not (own.images or own.audio):
        return llm.score(text, prompt=own.prompt_ids).tokens
    framing = derive(GenerationConfig(), **{option: getattr(config, option) for option in PROMPT_OPTIONS})
    wait_for(job := client_of(llm).submit_scoring(text, prompt, framing, echo=False))
    return job.result().tokens


def _answer_as_forced(answer: Generation, text: str, runner: EngineRunner) -> _ForcedTokens:
    prompt_ids = answer.prompt_ids or []
    ids = [*runner.prompt_of(answer), *(token.id or 0 for token in answer.tokens)]
    return _ForcedTokens(ids, len(prompt_ids), answer.tokens, (prompt_ids, runner.tokenize(text)))


def _text_as_forced(plan: ScoringPlan) -> _ForcedTokens:
    detokenizer = Detokenizer()
    for position in range(plan.first, len(plan.ids)):
        detokenizer.add(plan.place(Step(piece=b""), position))
    detokenizer.close()
    return _ForcedTokens(plan.ids, plan.first, detokenizer.tokens, (list(map(int, plan.ids)), plan.first))


def _in_lockstep(
    models: Mapping[str, LLM], ids: Mapping[str, list[int]], forced: _ForcedTokens
) -> dict[str, ModelReading]:
    start, stretch = max(forced.first, 1), _stretch([client_of(llm) for llm in models.values()], len(forced.ids))
    tokens: dict[str, list[Token]] = {name: [Token(None, "", 0)] * (start - forced.first) for name in models}
    kls: dict[str, list[float | None]] = {name: [None] * (start - forced.first) for name in models}
    for first in range(start, len(forced.ids), stretch):
        progress.report(progress.Progress("Comparing", first - start, len(forced.ids) - start, "tokens"))
        expected: list[Any] = []
        for name, llm in models.items():
            runner = client_of(llm).engine_runner()
            job = runner.start_scoring_with_logits(ids[name][: first + stretch], first, resumes=first > start)
            wait_for(job)
            rows, job.rows = job.rows, []
            expected = expected or rows
            tokens[name] += job.tokens
            kls[name] += [0.0 if rows is expected else kl(*pair) for pair in zip(expected, rows, strict=True)]
    readings = {}
    for name, llm in models.items():
        pairs = zip(forced.tokens, tokens[name], strict=True)
        placed = [replace(own, id=token.id, text=token.text, offset=token.offset) for token, own in pairs]
        readings[name] = ModelReading(name=name, model=llm.info, tokens=placed, kl=kls[name])
    return readings


def _stretch(clients: list[LLMClient], length: int) -> int:
    """Long, if variants' KV caches do not fit side by side, since each stretch then reads all before it again."""
    sharing = Counter(client.root for client in clients)
    if all(length * sharing[each.root] <= each.engine_runner().cache_use()[1] for each in clients):
        return _CHUNK
    return max(_CHUNK, HELD_BYTES // (4 * clients[0].engine_runner().model.vocabulary.size))


def kl(reference: Any, other: Any) -> float:
    """KL(reference ‖ other) in nats, from two rows of logits. Rows that only pad a vocabulary are left out."""
    size = min(len(reference), len(other))
    p, q = (row[:size].astype(np.float64) - row[:size].max() for row in (reference, other))
    weights = np.exp(p)
    possible = weights > 0
    gap = (weights[possible] * (p[possible] - q[possible])).sum() / weights.sum()
    return max(0.0, float(gap + np.log(np.exp(q).sum() / weights.sum())))
