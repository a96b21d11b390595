"""Knowing a model by its answers to fixed prompts, where it can change without a trace: on a server, or in memory."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, NbkitError
from nbkit.models.stream import wait_for

if TYPE_CHECKING:
    from nbkit.models.llm import LLM

# Open prompts, whose tokens are unsure, so that other weights move their numbers.
_PROMPTS = ("Invent a name for a boat, and say why.", "Three unrelated words: river,")
_TOKENS = 12
_ROUNDING = 0.01  # nats
_NOISE_MARGIN = 3


class Trial(NamedTuple):
    """A greedy answer. Where there are logprobs, `steps` has each token's text, its logprob and the runner-up."""

    text: str
    steps: list[tuple[str, float, str]]


Sample: TypeAlias = list[tuple[Trial, Trial]]
"""Each prompt is answered twice, which shows how far the model differs from itself."""


def take_sample(llm: LLM, *, raw: bool) -> Sample:
    """An answer that fails counts with what it had, since a server or a hook may fail on just these prompts."""
    outages: list[NbkitError] = []
    sample = [(_trial(llm, prompt, raw, outages), _trial(llm, prompt, raw, outages)) for prompt in _PROMPTS]
    if len(outages) == 2 * len(sample):
        raise outages[0]
    return sample


def sample_from_json(data: Any) -> Sample:
    def trial(text: Any, steps: Any) -> Trial:
        return Trial(str(text), [(str(token), float(logprob), str(other)) for token, logprob, other in steps])

    return [(trial(*first), trial(*second)) for first, second in data]


def agree(one: Sample, other: Sample) -> bool:
    return len(one) == len(other) and all(map(_within_noise, one, other))


def _trial(llm: LLM, prompt: str, raw: bool, outages: list[NbkitError]) -> Trial:
    runner, job = llm._open_runner(), None
    try:
        config = runner.settle(GenerationConfig(temperature=0, max_tokens=_TOKENS, raw=raw), ())
        wait_for(job := runner.start_generating(prompt, config))
    except NbkitError as error:
        refused = isinstance(error, InputError) or getattr(error, "status", None) in (400, 422)
        if not (refused or llm.capabilities.logits or (job and job.tokens)):
            outages.append(error)
    if job is None:
        return Trial("", [])
    answer = job.result()
    steps = [
        (token.text, round(token.logprob, 4), token.top[1].text if token.top[1:] else "")
        for token in [*answer.tokens, *filter(None, [answer.end_token])]
        if token.logprob is not None and math.isfinite(token.logprob)
    ]
    return Trial(answer.text, steps)


def _within_noise(one: tuple[Trial, Trial], other: tuple[Trial, Trial]) -> bool:
    """A model that never repeats itself cannot be told from another such."""
    noises = [noise for noise in (_gap(*one), _gap(*other)) if noise < math.inf]
    nearest = min(itertools.starmap(_gap, itertools.product(one, other)))
    return not noises or nearest <= max(_ROUNDING, _NOISE_MARGIN * max(noises))


def _gap(one: Trial, other: Trial) -> float:
    """The most that a logprob differs, up to where a near tie parts the two answers."""
    if not (one.steps and other.steps):
        return 0 if one.text == other.text else math.inf
    widest = 0.0
    for (token, logprob, second), (theirs, their_logprob, their_second) in zip(one.steps, other.steps, strict=False):
        widest = max(widest, abs(logprob - their_logprob))
        if token != theirs:
            return widest if (token, second) == (their_second, theirs) else math.inf
    return widest if one.text == other.text else math.inf
