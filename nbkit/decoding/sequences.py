"""One request as the scheduler sees it, and what it does with its logits: sample, score, or capture."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array, ArrayOps, Top
from nbkit.decoding.captures import Capture, Chunk, Reduce
from nbkit.decoding.context import Context
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.drafting import Drafter
from nbkit.decoding.engine import Feed, Inspects, Vocabulary
from nbkit.decoding.jobs import GenerationJob, Job, ScoringJob
from nbkit.decoding.logprobs import Measurement
from nbkit.decoding.reply import ReplyState
from nbkit.decoding.rules import Rules
from nbkit.decoding.sampler import NO_TOKEN_LEFT, Sampler
from nbkit.decoding.scoring import ScoringPlan
from nbkit.decoding.shared_prompt import SharedPrompt

Queue: TypeAlias = Callable[[Array], None]


class ModelFacts(NamedTuple):
    """What a sequence needs of its engine. It never holds the engine itself, which would keep the weights alive."""

    ops: ArrayOps
    vocabulary: Vocabulary
    n_ctx: int

    def measure(self, logits: Array, token: int, top_logprobs: int) -> Step:
        return Measurement(self.ops, logits, token, top_logprobs).step(self.vocabulary)

    def likeliest(self, logits: Array, top_logprobs: int) -> Step:
        top = self.ops.top(logits, min(max(top_logprobs, 1), len(logits)))
        return Measurement(self.ops, logits, self.ops.at(top[1], 0), top_logprobs, top).step(self.vocabulary)

    def measure_beside(self, logits: Array, likeliest: Step, tokens: list[int]) -> list[Step]:
        """More tokens of the same row. The softmax and the alternatives are not computed again."""
        own = logits[self.ops.array([likeliest.id or 0, *tokens], integer=True)]
        (peak, *values), *likelier = self.ops.read([own, *((logits > value).sum() for value in own[1:])])
        piece, best = self.vocabulary.piece, likeliest.logprob or 0.0
        return [
            replace(likeliest, id=token, piece=piece(token), logprob=value - peak + best, rank=1 + count)
            for token, value, count in zip(tokens, values, likelier, strict=True)
        ]

    def reply_state(self, config: GenerationConfig, prompt: list[int], rules: Rules, forced: list[int]) -> ReplyState:
        sampler = Sampler(config, self.ops, (int(token) for token in prompt if token < self.vocabulary.size))
        return ReplyState(config, self.vocabulary, sampler, rules, forced)


class TokenSequence:
    """`ids` are fed in order. The first `n_prefill` go in chunks, and logits are wanted from `first_row` on."""

    context: Context = ()
    capture: Capture | None = None
    drafter: Drafter | None = None
    constrained = False
    """A grammar may force some of its tokens."""
    guessing = False
    """It is a draft model's round of guesses for another model."""
    resumes = False
    """It carries on from whatever the KV cache holds, not only from whole prefill chunks."""
    overlaps = False
    """It came while other requests were running or waiting."""
    shared_prompt: SharedPrompt | None = None
    """For one of several samples."""
    leader: TokenSequence | None = None
    """The sample that reads the prompt for it, until it is first admitted."""
    given: object = None
    """The prompt as it was given, which may be a `TreePrompt`, until it is first admitted."""
    width = 1
    """The slots that its request would run in. A beam search takes the others once it has read its prompt."""
    waits = False
    """It is one of a beam search's, and has no token to feed."""

    def __init__(self, job: Job, ids: Sequence[int], first_row: int) -> None:
        self.job = job
        self.ids = list(ids)
        self.n_prefill = len(ids)
        self.first_row = first_row
        self.fed = 0
        self.rewind_to: int | None = None
        self._prefill_s = 0.0

    def replace_from(self, keep: int, then: Sequence[int]) -> None:
        """Forget all but `keep` ids, and prefill these next, with logits after each."""
        self.ids[keep:] = then
        self.n_prefill, self.first_row, self.rewind_to = len(self.ids), keep, keep

    def note_prefill(self, seconds: float) -> None:
        """A chunk has been fed. Only the first prefill counts as the prompt's."""
        if self.job.prompt_time_s is None:
            self._prefill_s, self.job.prefilled = self._prefill_s + seconds, self.fed
            if self.fed == self.n_prefill:
                self.job.prompt_time_s = self._prefill_s

    def preempt(self) -> None:
        """Its KV cache has been dropped. It will be prefilled again, without the logits that it has had."""
        self.n_prefill, self.first_row = max(self.n_prefill, self.fed + 1), max(self.first_row, self.fed)
        self.fed, self.job.admitted = 0, False

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        """Use the logits that follow `ids[position]`. `queue` starts the engine on a token that is still unread."""

    def forced_ahead(self, most: int, *, guesses: bool) -> list[int]:
        """Up to `most` tokens that must follow `ids`, and with `guesses` also those that very likely do."""
        return []

    def answer_from(self, leader: TokenSequence) -> None:
        """End without the engine, if another sample of the same request has computed all that it needs."""


class GenerationSequence(TokenSequence):
    """Samples an answer. For a branch, `kept` are tokens of the answer that stand already, and `forced` come next."""

    job: GenerationJob

    def __init__(
        self, job: GenerationJob, ids: list[int], model: ModelFacts, rules: Rules, kept: list[Step], forced: list[int]
    ) -> None:
        kept_ids = [step.id or 0 for step in kept]
        super().__init__(job, [*ids, *kept_ids], len(ids) + len(kept) - 1)
        self._model = model
        self._ops, self._vocabulary, self._n_ctx = model
        self._rules = rules
        self.constrained = rules.constraint is not None
        self.drafter = Drafter() if job.config.draft else None
        self._reply = model.reply_state(job.config, ids, rules, forced)
        for step, token in zip(kept, kept_ids, strict=True):
            self._reply.sampler.pass_over()
            self._reply.record(token, given=True)
            job.keep(step)

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        job, config, reply = self.job, self.job.config, self._reply
        full = len(self.ids) + 1 >= self._n_ctx
        constraint, end_ids, bias = reply.constraint, reply.end_ids, reply.bias()
        if (given := reply.next_given()) is not None:
            step = self._given_step(logits, given, bias)
        else:
            watched = config.constraint or config.accept or self.drafter
            ends = full or job.counted + 1 >= config.max_tokens
            step = self._picked_step(logits, bias, None if ends or watched else queue)
        last = StopReason.LENGTH if job.is_last(step) else StopReason.CONTEXT if full else None
        token = step.id or 0
        self._observe(logits, step, bias)
        reply.record(token, given=given is not None)
        if token in end_ids:
            job.end_with(step, StopReason.EOS)
        elif config.stop and job.stops_at(step):
            job.end_with(step, StopReason.STOP_SEQUENCE)
        else:
            self.ids.append(token)
            job.add(step, StopReason.EOS if last and constraint and constraint.finished() else last)

    def forced_ahead(self, most: int, *, guesses: bool) -> list[int]:
        job, constraint = self.job, self._reply.constraint
        if not constraint or self._reply.forced or job.ending:
            return []
        return constraint.ahead(min(most, job.config.max_tokens - job.counted - 1), guesses=guesses)

    def _observe(self, logits: Array, step: Step, bias: Array | None) -> None:
        """A subclass's look at each row, before its token is added."""

    def _banned(self) -> Collection[int]:
        return self._reply.banned(self.ids, self.job.counted)

    def _given_step(self, logits: Array, token: int, bias: Array | None) -> Step:
        self._reply.sampler.pass_over()
        return replace(self._measurement(logits, token, bias).step(self._vocabulary), forced=True)

    def _picked_step(self, logits: Array, bias: Array | None, queue: Queue | None) -> Step:
        """The only token that the constraint allows, or else the sampler's."""
        reply, config, banned = self._reply, self.job.config, self._banned()
        if reply.constraint and not config.accept and (sole := reply.constraint.sole_token()) is not None:
            step = replace(self._given_step(logits, sole, None), constrained_logprob=0.0)
        else:
            choice, top = reply.sampler.draw(logits, banned, bias)
            measurement = self._measurement(logits, choice, bias, top)
            if queue:
                queue(choice)
            step = reply.marked(measurement.step(self._vocabulary))
        if reply.thought and (others := reply.thought.instead_of(step.piece)):
            reply.forced.extend(others[1:])
            return replace(self._model.measure(logits, others[0], config.top_logprobs), forced=True)
        if step.id in banned or step.logprob == -math.inf:
            raise InputError(NO_TOKEN_LEFT)
        return step

    def _measurement(
        self, logits: Array, token: Array | int, bias: Array | None, top: Top | None = None
    ) -> Measurement:
        masked = None if bias is None else self._reply.sampler.masked(logits, self._banned(), bias)
        return Measurement(self._ops, logits, token, self.job.config.top_logprobs, top, masked)


class NextLogitsSequence(GenerationSequence):
    """Stops before the first draw, and keeps the whole row: raw, and after penalties and masks."""

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        adjusted = self._reply.sampler.adjusted(logits, self._banned(), self._reply.bias())
        self.job.rows += [self._ops.to_numpy(row) for row in (logits, adjusted)]
        self.job.finish(StopReason.COMPLETED)


class ScoringSequence(TokenSequence):
    """Scores known tokens. With `keep_logits` it keeps their whole rows too, and does not feed the last id."""

    job: ScoringJob

    def __init__(
        self, job: ScoringJob, plan: ScoringPlan, model: ModelFacts, *, keep_logits: bool = False, resumes: bool = False
    ) -> None:
        super().__init__(job, plan.ids, max(plan.first - 1, 0))
        self._plan, self._model, self._keep_logits, self.resumes = plan, model, keep_logits, resumes
        self.n_prefill -= keep_logits  # so that the next stretch of the text can resume from this one's cache
        if plan.first == 0:
            job.add(plan.place(Step(piece=b""), 0))

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        if self._keep_logits:
            self.job.rows.append(self._model.ops.to_numpy(logits))
        if (scored := position + 1) < len(self.ids):
            self.job.add(self._plan.place(self._model.measure(logits, self.ids[scored], self.job.top_logprobs), scored))
        if scored == self.n_prefill:
            self.job.finish(StopReason.COMPLETED)


class CaptureSequence(TokenSequence):
    """Reads activations from position `first` on, but for those of images and sounds."""

    def __init__(self, job: Job, ids: Sequence[int], first: int, capture: Capture, reduce: Reduce) -> None:
        super().__init__(job, ids, first)
        self.capture, self._reduce = capture, reduce

    def take_chunk(self, feed: Feed, logits: Array, engine: Inspects) -> None:
        until_cancelled = takewhile(lambda _: not self.job.done, engine.captured(feed))
        self._reduce(Chunk(self.fed - feed.rows, self.fed, until_cancelled, logits, engine.unembed))
        if self.fed == self.n_prefill:
            self.job.finish(StopReason.COMPLETED)
