"""Answering multiple-choice rows with the letter that the model finds likeliest. Nothing is generated."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from nbkit.core import interrupts
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.messages import checked_prompt
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import ScoringJob
from nbkit.decoding.worker import POLL_S
from nbkit.models.llm import LLM
from nbkit.models.mapping.answering import Record, Tasks
from nbkit.models.mapping.prompts import ImageFile
from nbkit.results.rows import Row
from nbkit.results.scores import Scores

_WINDOW = 8


class LetterScorer:
    """An executor for `Mapper`. Rows overlap, so that they share the prefill of their examples.

    Scoring the first letter usually gives the others among its alternatives, so a row takes one pass.
    """

    def __init__(self, llm: LLM, config: GenerationConfig, letters: Sequence[Sequence[str]]) -> None:
        self._llm, self._config, self._letters = llm, config, letters
        self._lead = " " if config.raw else ""
        self._jobs: set[ScoringJob] = set()
        self._waiting: deque[tuple[int, list[Any], ScoringJob]] = deque()

    @interrupts.held()
    def run(self, tasks: Tasks, record: Record, tick: Callable[[], None]) -> None:
        """At an interrupt or an error, the rows whose one pass is done are still recorded."""
        try:
            self._answer(tasks, record, tick)
        finally:
            for job in self._jobs:
                job.cancel()
            for position, _, job in self._waiting:
                letters = self._letters[position]
                known = self._known(letters, job.result()) if job.stop_reason is StopReason.COMPLETED else {}
                if all(self._lead + letter in known for letter in letters):
                    with suppress(NbkitError):
                        record(position, self._weighed(letters, known))

    @interrupts.watched()
    def _answer(self, tasks: Tasks, record: Record, tick: Callable[[], None]) -> None:
        waiting = self._waiting

        def settle(keep: int) -> None:
            while waiting and (len(waiting) > keep or waiting[0][2].done):
                position, prompt, job = waiting[0]
                try:
                    record(position, self._row(self._letters[position], prompt, job, tick))
                except NbkitError as error:
                    self._llm._open_runner()  # a closed model is not the row's fault
                    record(position, Row.failed(error))
                waiting.popleft()
            interrupts.check()

        for position, parts in tasks:
            try:
                prompt: Any = [p.opened(self._llm._max_pixels) if isinstance(p, ImageFile) else p for p in parts]
                first = self._letters[position][0]
                if self._config.think:  # once, for all the letters
                    checked = checked_prompt(prompt, None, self._llm._reader())
                    prompt = self._llm._with_thought(first, checked, self._config)
                waiting.append((position, prompt, self._start(prompt, first)))
            except NbkitError as error:
                self._llm._open_runner()
                record(position, Row.failed(error))
            settle(_WINDOW)
        settle(0)

    def _start(self, prompt: list[Any], letter: str) -> ScoringJob:
        self._jobs.add(job := self._llm._start_scoring(self._lead + letter, prompt, self._config, False))
        return job

    def _scores(self, job: ScoringJob, tick: Callable[[], None]) -> Scores:
        while not job.wait(POLL_S):
            tick()
        self._jobs.discard(job)
        if job.stop_reason is not StopReason.COMPLETED:
            raise job.error or InputError("The model was closed while it was scoring. Load it again.")
        return job.result()

    def _row(self, letters: Sequence[str], prompt: list[Any], job: ScoringJob, tick: Callable[[], None]) -> Row:
        known = self._known(letters, self._scores(job, tick))
        rest = {self._lead + each: self._start(prompt, each) for each in letters if self._lead + each not in known}
        known |= {text: self._scores(other, tick).logprob for text, other in rest.items()}
        return self._weighed(letters, known)

    def _known(self, letters: Sequence[str], first: Scores) -> dict[str, float | None]:
        """The logprobs that scoring the first letter gave."""
        others = first.tokens[0].top if len(first.tokens) == 1 and not first.tokens[0].straddles else []
        return {**{other.text: other.logprob for other in reversed(others)}, self._lead + letters[0]: first.logprob}

    def _weighed(self, letters: Sequence[str], known: dict[str, float | None]) -> Row:
        logprobs = np.array([known[self._lead + letter] for letter in letters], dtype=float)
        if not logprobs.max() > -math.inf:
            raise InputError("The model gave no usable probability for the letters. Try another backend or dtype.")
        probs = dict(zip(letters, np.exp(logprobs - np.logaddexp.reduce(logprobs)).tolist(), strict=True))
        best = max(probs, key=probs.__getitem__)
        done = StopReason.COMPLETED.value
        return Row(output=best, stop_reason=done, confidence=probs[best], generated_tokens=0, choice_probs=probs)
