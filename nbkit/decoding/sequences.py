"""What the loop does with the logits of one request: sample from them, or score known tokens."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array, ArrayOps
from nbkit.decoding.distribution import Measurement, logprob_among
from nbkit.decoding.drafting import Drafter
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.jobs import GenerationJob, Job, ScoringJob
from nbkit.decoding.media import tile_at
from nbkit.decoding.prompts import ScoringPlan
from nbkit.decoding.rules import Rules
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
        self.resumes = False
        """It carries on from whatever the engine holds, not only from whole prefill chunks."""
        self.wanted_rewind: int | None = None
        self.drafter: Drafter | None = None

    def go_back(self, keep: int, then: Sequence[int]) -> None:
        """Forget all but `keep` ids, and read these next, with logits after each."""
        self.ids[keep:] = then
        self.n_prefill, self.first_row, self.wanted_rewind = len(self.ids), keep, keep

    def chunk_end(self, start: int, chunk: int) -> int:
        """Where the prefill call that begins at `start` ends: after a tile, before the next, or after a chunk."""
        if tile := tile_at(self.ids, start):
            return start + tile.length
        end = min(self.n_prefill, start + chunk)
        return next((index for index in range(start, end) if tile_at(self.ids, index)), end)

    def start_over(self) -> None:
        """The engine has dropped this sequence. It will be read again, without the logits that it has had."""
        self.n_prefill, self.first_row = max(self.n_prefill, self.fed + 1), max(self.first_row, self.fed)
        self.fed, self.job.admitted = 0, False

    @abstractmethod
    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        """Use the logits that follow `ids[position]`. `queue` starts the engine on a token that is still unread."""


class Generating(TokenSequence):
    """For a branch, `kept` are tokens of the answer that stand already, and `forced` come next."""

    def __init__(
        self,
        job: GenerationJob,
        ids: Sequence[int],
        ops: ArrayOps,
        vocabulary: Vocabulary,
        n_ctx: int,
        rules: Rules,
        kept: Sequence[Step] = (),
        forced: Sequence[int] = (),
    ) -> None:
        kept_ids = [step.id or 0 for step in kept]
        super().__init__(job, [*ids, *kept_ids], len(ids) + len(kept) - 1)
        self._job = job
        self._ops = ops
        self._vocabulary = vocabulary
        self._n_ctx = n_ctx
        self._rules = rules
        self._thought = rules.thought
        self._forced = deque(forced)
        self.drafter = Drafter() if job.config.draft else None
        self._sampler = Sampler(job.config, ops, (int(token) for token in ids if token < vocabulary.size))
        for step, token in zip(kept, kept_ids, strict=True):
            self._sampler.pass_over()
            self._record(token)
            job.keep(step)

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        job, config, thought = self._job, self._job.config, self._thought
        constraint, banned = None if thought else self._rules.constraint, self._banned()
        given = self._forced.popleft() if self._forced else thought and thought.due()
        bias = self._bias() if given is None else None
        if given is None:
            choice, top = self._sampler.draw(logits, banned, bias)
            if thought and (others := thought.instead_of(self._vocabulary.piece(int(choice)))):
                self._forced.extend(others[1:])
                given = others[0]
        else:
            self._sampler.pass_over()
        if given is not None:
            choice, top = given, None
        measurement = Measurement(self._ops, logits, choice, config.top_logprobs, top)
        at_limit, full = job.count + 1 >= config.max_tokens, len(self.ids) + 1 >= self._n_ctx
        if queue and given is None and not (at_limit or full or config.constraint or config.accept or self.drafter):
            queue(choice)
        step = measurement.step(self._vocabulary)
        token = step.id or 0
        if given is None and (token in banned or step.logprob == -math.inf):
            raise InputError(NO_TOKEN_LEFT)
        if given is not None:
            step = replace(step, forced=True)
        elif constraint:
            among = logprob_among(self._ops, self._sampler.masked(logits, banned, bias), token)
            step = replace(step, forced=constraint.forces(token), constrained_logprob=among)
        self._record(token, given=given is not None)
        if token in (self._vocabulary.end_ids if thought else self._rules.end_ids):
            job.end_with(step, StopReason.EOS)
        elif config.stop and job.stops_at(step):
            job.end_with(step, StopReason.STOP_SEQUENCE)
        else:
            self.ids.append(token)
            last = StopReason.LENGTH if at_limit else StopReason.CONTEXT if full else None
            job.add(step, StopReason.EOS if last and constraint and constraint.finished() else last)

    def _banned(self) -> Collection[int]:
        job = self._job
        banned = self._rules.suppression.after(self.ids, job.count)
        if job.count >= job.config.min_tokens:
            return banned
        return banned.union(job.config.stop_ids, self._vocabulary.end_ids if self._thought else self._rules.end_ids)

    def _bias(self) -> Array | None:
        return None if self._thought or not self._rules.constraint else self._rules.constraint.bias()

    def _record(self, token: int, *, given: bool = True) -> None:
        self._sampler.record(token)
        if thought := self._thought:
            before_answer = thought.take(self._vocabulary.piece(token))
            self._thought = None if thought.over else thought
            if before_answer:
                return
        if self._rules.constraint and not self._rules.constraint.advance(token):
            if not given:
                raise InputError(NO_TOKEN_LEFT)
            text = self._vocabulary.piece(token).decode(errors="backslashreplace")
            name = self._job.config.constraint
            raise InputError(f"The {name} does not allow {text!r} there. Branch on something else.")


class Peeking(Generating):
    """Stops before the first draw, and keeps the whole row: raw, and after penalties and masks."""

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        adjusted = self._sampler.adjusted(logits, self._banned(), self._bias())
        self.job.rows += [self._ops.to_numpy(row) for row in (logits, adjusted)]
        self.job.finish(StopReason.COMPLETED)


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


class Reading(Scoring):
    """Scores a stretch of a text and keeps its whole rows. The last id is not fed, so the next stretch follows on."""

    def __init__(self, job: ScoringJob, plan: ScoringPlan, ops: ArrayOps, vocabulary: Vocabulary) -> None:
        super().__init__(job, plan, ops, vocabulary)
        self.n_prefill -= 1

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        self.job.rows.append(self._ops.to_numpy(logits))
        super().take(logits, position, queue)
        if position + 1 == self.n_prefill:
            self.job.finish(StopReason.COMPLETED)
