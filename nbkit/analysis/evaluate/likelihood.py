"""Answering multiple-choice rows with the letter that the model finds likeliest. Nothing is generated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.messages import Prompt
from nbkit.core.options import derive
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import ScoringJob
from nbkit.models.client import LLMClient
from nbkit.models.mapping.answering import Record, Tasks, Tick, failed_row, require_uncancelled, row_prompt
from nbkit.models.window import job_window
from nbkit.results.rows import Row

_WINDOW = 8


def score_rows(
    client: LLMClient,
    config: GenerationConfig,
    letters: Sequence[Sequence[str]],
    tasks: Tasks,
    record: Record,
    tick: Tick,
) -> None:
    """An executor for `MapRun`, given each row's letters. Rows overlap, and so share the prefill of their examples."""

    space = _space_before_letter(client, config)

    def text(letter: str) -> str:
        return space + letter

    def start(position: int, prompt: Prompt, logprobs: dict[str, float | None], letter: str) -> None:
        try:
            job = client.submit_scoring(text(letter), prompt, config, False)
        except NbkitError as error:
            record(position, failed_row(client, error))
        else:
            window.add(job, partial(ended, position, prompt, logprobs, letter))

    def ended(position: int, prompt: Prompt, logprobs: dict[str, float | None], letter: str, job: ScoringJob) -> None:
        require_uncancelled(job)
        if job.error:
            record(position, failed_row(client, job.error))
            return
        own, logprobs[letter] = letters[position], job.result().logprob
        if letter == own[0]:  # its top tokens usually have the other letters. Any that are missing get a job each
            top = job.tokens[0].top if len(job.tokens) == 1 and not job.tokens[0].straddles else []
            found = {each.text: each.logprob for each in reversed(top)}
            for other in own[1:]:
                if text(other) in found:
                    logprobs[other] = found[text(other)]
                else:
                    start(position, prompt, logprobs, other)
        if len(logprobs) == len(own):
            record(position, _row(own, np.array([logprobs[each] for each in own], dtype=float)))

    with job_window(_WINDOW, tick) as window:
        for position, parts in window.paced(tasks):
            try:
                prompt = row_prompt(client, parts)
                if config.think:  # once, for all the letters
                    prompt = client.with_thought(letters[position][0], prompt, config)
            except NbkitError as error:
                record(position, failed_row(client, error))
            else:
                start(position, prompt, {}, letters[position][0])


def _space_before_letter(client: LLMClient, config: GenerationConfig) -> str:
    if config.raw:
        return " "
    with suppress(InputError):  # each row then fails with it
        if (encoder := client.runner().encoder) and encoder.has_template:
            client.prepare_template("Hello", derive(config, think=False))  # finds out whether a thought comes first
            return encoder.space_before_answer("Hello", config)
    return ""


def _row(letters: Sequence[str], logprobs: NDArray[np.float64]) -> Row:
    if not logprobs.max() > -math.inf:
        return Row.failed("The model gave no usable probability for the letters. Try another backend or dtype.")
    probs = dict(zip(letters, np.exp(logprobs - np.logaddexp.reduce(logprobs)).tolist(), strict=True))
    best = max(probs, key=probs.__getitem__)
    done = StopReason.COMPLETED.value
    return Row(output=best, stop_reason=done, confidence=probs[best], generated_tokens=0, choice_probs=probs)
