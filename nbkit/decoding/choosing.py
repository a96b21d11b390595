"""Answering with one of a list of choices: score each whole, with the end token, then pick among them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array, ArrayOps, NumpyOps
from nbkit.decoding.distribution import Measurement
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.jobs import GenerationJob
from nbkit.decoding.sampler import Sampler
from nbkit.decoding.sequences import Queue, TokenSequence
from nbkit.decoding.transcript import Step


class Choosing(TokenSequence):
    """The prompt is read once. After each choice, the sequence goes back to the prompt's end.

    A branch picks only among the choices that are `allowed`.
    """

    def __init__(
        self,
        job: GenerationJob,
        ids: list[int],
        choices: list[list[int]],
        ops: ArrayOps,
        vocabulary: Vocabulary,
        allowed: list[bool] | None = None,
    ) -> None:
        super().__init__(job, ids, len(ids) - 1)
        self._job, self._ops, self._vocabulary = job, ops, vocabulary
        self._prompt = ids
        self._choices = choices
        self._allowed = allowed or [True] * len(choices)
        job.paced = False
        self._steps: list[list[Step]] = []
        self._endings: list[list[Step]] = []

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        index, at = len(self._endings), position + 1 - len(self._prompt)
        if at == 0:
            self._steps = [[self._step(logits, choice[0])] for choice in self._choices]
        elif at < len(self._choices[index]):
            self._steps[index].append(self._step(logits, self._choices[index][at]))
            return
        else:
            self._endings.append([self._step(logits, end) for end in sorted(self._vocabulary.end_ids)])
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
            cut = at + 1 >= config.max_tokens and at + 1 < len(steps)
            job.add(replace(step, forced=len(rivals) == 1), StopReason.LENGTH if cut else None)
        if endings := self._endings[picked]:
            job.end_with(max(endings, key=lambda step: step.logprob or 0), StopReason.EOS)
        job.finish(StopReason.EOS)


def _logprobs(steps: list[Step]) -> list[float]:
    return [step.logprob or 0.0 for step in steps]
