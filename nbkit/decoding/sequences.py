"""What the loop does with the logits of one request: sample from them, or score known tokens."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array, ArrayOps
from nbkit.decoding.distribution import Measurement
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.jobs import GenerationJob, Job, ScoringJob
from nbkit.decoding.prompts import ScoringPlan
from nbkit.decoding.sampler import NO_TOKEN_LEFT, Sampler
from nbkit.decoding.transcript import Step

Queue: TypeAlias = Callable[[Array], None]


class TokenSequence(ABC):
    """`ids` are fed in order. The first `n_prefill` go in chunks, and logits matter from `first_row` on."""

    def __init__(self, job: Job, ids: Sequence[int], first_row: int) -> None:
        self.job = job
        self.ids = list(ids)
        self.n_prefill = len(ids)
        self.first_row = first_row
        self.fed = 0

    @abstractmethod
    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        """Use the logits that follow `ids[position]`. `queue` starts the engine on a token that is still unread."""


class Generating(TokenSequence):
    def __init__(
        self, job: GenerationJob, ids: Sequence[int], ops: ArrayOps, vocabulary: Vocabulary, n_ctx: int
    ) -> None:
        super().__init__(job, ids, len(ids) - 1)
        self._job = job
        self._ops = ops
        self._vocabulary = vocabulary
        self._n_ctx = n_ctx
        self._sampler = Sampler(job.config, ops, ids)
        self._endings = {
            **dict.fromkeys(job.config.stop_ids, StopReason.STOP_SEQUENCE),
            **dict.fromkeys(vocabulary.end_ids, StopReason.EOS),
        }

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        job, config = self._job, self._job.config
        banned = self._endings if job.count < config.min_tokens else ()
        choice = self._sampler.pick(logits, banned)
        measurement = Measurement(self._ops, logits, choice, config.top_logprobs)
        if queue and config.accept is None and job.count + 1 < config.max_tokens and len(self.ids) + 1 < self._n_ctx:
            queue(choice)
        step = measurement.step(self._vocabulary)
        token = step.id
        if token is None or token in banned or step.logprob == -math.inf:
            raise InputError(NO_TOKEN_LEFT)
        self._sampler.record(token)
        if token in self._endings:
            job.end_with(step, self._endings[token])
        else:
            self.ids.append(token)
            full = StopReason.CONTEXT if len(self.ids) >= self._n_ctx else None
            job.add(step, StopReason.LENGTH if job.count + 1 >= config.max_tokens else full)


class Scoring(TokenSequence):
    def __init__(self, job: ScoringJob, plan: ScoringPlan, ops: ArrayOps, vocabulary: Vocabulary) -> None:
        super().__init__(job, plan.ids, max(plan.first - 1, 0))
        self._job = job
        self._plan = plan
        self._ops = ops
        self._vocabulary = vocabulary
        if plan.first == 0:
            job.add(plan.place(Step(piece=b""), 0))

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        scored = position + 1
        if scored == len(self.ids):
            self._job.finish(StopReason.COMPLETED)
            return
        measurement = Measurement(self._ops, logits, self.ids[scored], self._job.top_logprobs)
        self._job.add(self._plan.place(measurement.step(self._vocabulary), scored))
