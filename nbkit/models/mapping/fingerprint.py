"""Identifying a model by its answers to fixed prompts, where it can change unseen: on a server, or in memory."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple, TypeAlias

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, NbkitError
from nbkit.models.client import LLMClient
from nbkit.models.stream import wait_for

# Open-ended prompts: the model is unsure of each token, so other weights give other logprobs.
_PROMPTS = ("Invent a name for a boat, and say why.", "Three unrelated words: river,")
_TOKENS = 12
_ROUNDING = 0.01  # nats
_NOISE_MARGIN = 3


class Answer(NamedTuple):
    """A greedy answer. Where there are logprobs, `steps` has each token's text, its logprob and the runner-up."""

    text: str
    steps: list[tuple[str, float, str]]


Fingerprint: TypeAlias = list[tuple[Answer, Answer]]
"""Each prompt is answered twice, which shows how far the model differs from itself."""


def take_fingerprint(client: LLMClient, *, raw: bool) -> Fingerprint:
    """An answer that fails counts with what it had, since a server or a hook may fail on just these prompts."""
    outages: list[NbkitError] = []
    pairs = [(_answer(client, prompt, raw, outages), _answer(client, prompt, raw, outages)) for prompt in _PROMPTS]
    if len(outages) == 2 * len(pairs):
        raise outages[0]
    return pairs


def fingerprint_from_json(data: Any) -> Fingerprint:
    def answer(text: Any, steps: Any) -> Answer:
        return Answer(str(text), [(str(token), float(logprob), str(other)) for token, logprob, other in steps])

    return [(answer(*first), answer(*second)) for first, second in data]


def agree(one: Fingerprint, other: Fingerprint) -> bool:
    return len(one) == len(other) and all(map(_within_noise, one, other))


def _answer(client: LLMClient, prompt: str, raw: bool, outages: list[NbkitError]) -> Answer:
    runner, job = client.runner(), None
    try:
        config = runner.settle(GenerationConfig(temperature=0, max_tokens=_TOKENS, raw=raw), ())
        wait_for(job := runner.start_generating(prompt, config))
    except NbkitError as error:
        refused = isinstance(error, InputError) or getattr(error, "status", None) in (400, 422)
        if not (refused or client.capabilities.logits or (job and job.tokens)):
            outages.append(error)
    if job is None:
        return Answer("", [])
    answer = job.result()
    steps = [
        (token.text, round(token.logprob, 4), token.top[1].text if token.top[1:] else "")
        for token in [*answer.tokens, *filter(None, [answer.end_token])]
        if token.logprob is not None and math.isfinite(token.logprob)
    ]
    return Answer(answer.text, steps)


def _within_noise(one: tuple[Answer, Answer], other: tuple[Answer, Answer]) -> bool:
    """Two models that never repeat their own answers cannot be told apart, so they agree."""
    noises = [noise for noise in (_distance(*one), _distance(*other)) if noise < math.inf]
    nearest = min(itertools.starmap(_distance, itertools.product(one, other)))
    return not noises or nearest <= max(_ROUNDING, _NOISE_MARGIN * max(noises))


def _distance(one: Answer, other: Answer) -> float:
    """The most that a logprob differs, up to where a near tie makes the two answers diverge."""
    if not (one.steps and other.steps):
        return 0 if one.text == other.text else math.inf
    widest = 0.0
    for (token, logprob, second), (theirs, their_logprob, their_second) in zip(one.steps, other.steps, strict=False):
        widest = max(widest, abs(logprob - their_logprob))
        if token != theirs:
            return widest if (token, second) == (their_second, theirs) else math.inf
    return widest if one.text == other.text else math.inf
