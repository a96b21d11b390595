"""What the loop does with the logits of one request: sample from them, or score known tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array, ArrayOps
from nbkit.decoding.distribution import Distribution
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.jobs import GenerationJob, Job, ScoringJob
from nbkit.decoding.prompts import ScoringPlan
from nbkit.decoding.sampler import Sampler
from nbkit.decoding.transcript import Step


class TokenSequence(ABC):
    """`ids` are fed in order. The first `n_prefill` go in chunks, and logits matter from `first_row` on."""

    def __init__(self, job: Job, ids: Sequence[int], first_row: int) -> None:
        self.job = job
        self.ids = list(ids)
        self.n_prefill = len(ids)
        self.first_row = first_row
        self.fed = 0

    @abstractmethod
    def take(self, logits: Array, position: int) -> None:
        """Use the logits that follow `ids[position]`."""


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

    def take(self, logits: Array, position: int) -> None:
        job = self._job
        distribution = Distribution(self._ops, logits)
        token = self._sampler.pick(logits, self._endings if job.count < job.config.min_tokens else ())
        step = distribution.step(token, job.config.top_logprobs, self._vocabulary)
        if token in self._endings:
            job.end_with(step, self._endings[token])
        else:
            self.ids.append(token)
            job.add(step, context_full=len(self.ids) >= self._n_ctx)


class Scoring(TokenSequence):
    def __init__(self, job: ScoringJob, plan: ScoringPlan, ops: ArrayOps, vocabulary: Vocabulary) -> None:
        super().__init__(job, plan.ids, max(plan.first - 1, 0))
        self._job = job
        self._plan = plan
        self._ops = ops
        self._vocabulary = vocabulary
        if plan.first == 0:
            job.add(Step(id=plan.ids[0], piece=plan.pieces[0]))

    def take(self, logits: Array, position: int) -> None:
        scored = position + 1
        if scored == len(self.ids):
            self._job.finish(StopReason.COMPLETED)
            return
        step = Distribution(self._ops, logits).step(self.ids[scored], self._job.top_logprobs, self._vocabulary)
        self._job.add(replace(step, piece=self._plan.pieces[scored - self._plan.first]))
