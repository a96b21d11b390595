"""Answering with one of a list of choices: score each whole, with the end token, then pick among them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array, NumpyOps
from nbkit.decoding.distribution import Measurement
from nbkit.decoding.sampler import Sampler
from nbkit.decoding.sequences import Generating, Queue
from nbkit.decoding.transcript import Step


class Choosing(Generating):
    """The prompt, and any thought, are read once. After each choice, the sequence goes back to their end.

    A branch picks only among the choices that are `allowed`.
    """

    def __init__(self, *generating: Any, choices: list[list[int]], allowed: list[bool]) -> None:
        super().__init__(*generating)
        self._prompt: list[int] = []
        self._choices = choices
        self._allowed = allowed
        self._job.paced, self.drafter = self._thought is not None, None
        self._steps: list[list[Step]] = []
        self._endings: list[list[Step]] = []

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        if self._thought:
            super().take(logits, position, queue)
            return
        self._prompt = self._prompt or list(self.ids)
        if len(self._prompt) + max(map(len, self._choices)) > self._n_ctx:
            self._job.finish(StopReason.CONTEXT)
            return
        index, at = len(self._endings), position + 1 - len(self._prompt)
        if at == 0:
            self._steps = [[self._step(logits, choice[0])] for choice in self._choices]
        elif at < len(self._choices[index]):
            self._steps[index].append(self._step(logits, self._choices[index][at]))
            return
        else:
            self._endings.append([self._step(logits, end) for end in sorted(self._rules.end_ids)])
        if len(self._endings) < len(self._choices):
            self.go_back(len(self._prompt), self._choices[len(self._endings)])
        else:
            self._answer()

    def _step(self, logits: Array, token: int) -> Step:
        return Measurement(self._ops, logits, token, self._job.config.top_logprobs).step(self._vocabulary)

    def _answer(self) -> None:
        job, config = self._job, self._job.config
        totals = np.array(
            [
                sum(_logprobs(steps)) + (np.logaddexp.reduce(_logprobs(endings)) if endings else 0)
                for steps, endings in zip(self._steps, self._endings, strict=True)
            ]
        )
        if totals.max() == -math.inf:
            raise InputError("The model finds every one of the choices impossible. Offer others.")
        job.choice_probs = dict(
            zip(config.choices or (), np.exp(totals - np.logaddexp.reduce(totals)).tolist(), strict=True)
        )
        settings = {name: getattr(config, name) for name in ("temperature", "top_k", "top_p", "min_p", "seed")}
        picked = int(
            Sampler(GenerationConfig(**settings), NumpyOps(), ()).pick(np.where(self._allowed, totals, -math.inf))
        )
        choice, steps = self._choices[picked], self._steps[picked]
        for at, step in enumerate(steps):
            rivals = {tuple(other[at : at + 1]) for other in self._choices if other[:at] == choice[:at]}
            cut = job.count + 1 >= config.max_tokens and at + 1 < len(steps)
            job.add(replace(step, forced=len(rivals) == 1), StopReason.LENGTH if cut else None)
        if endings := self._endings[picked]:
            job.end_with(max(endings, key=lambda step: step.logprob or 0), StopReason.EOS)
        job.finish(StopReason.EOS)


def _logprobs(steps: list[Step]) -> list[float]:
    return [step.logprob or 0.0 for step in steps]
