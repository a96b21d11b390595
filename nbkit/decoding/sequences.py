"""One request as the scheduler sees it, and what it does with its logits: sample, score, or capture."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array, ArrayOps
from nbkit.decoding.captures import Capture, Chunk, Reduce
from nbkit.decoding.context import Context
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.drafting import Drafter
from nbkit.decoding.engine import Feed, Inspects, Vocabulary
from nbkit.decoding.jobs import GenerationJob, Job, ScoringJob
from nbkit.decoding.logprobs import Measurement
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
        self._thought, self.constrained = rules.thought, rules.constraint is not None
        self._forced = deque(forced)
        self.drafter = Drafter() if job.config.draft else None
        self._sampler = Sampler(job.config, model.ops, (int(token) for token in ids if token < model.vocabulary.size))
        for step, token in zip(kept, kept_ids, strict=True):
            self._sampler.pass_over()
            self._record(token)
            job.keep(step)

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        job, config, thought = self.job, self.job.config, self._thought
        constraint, banned = None if thought else self._rules.constraint, self._banned()
        given = self._forced.popleft() if self._forced else thought and thought.forced_token()
        bias = self._bias()
        sole = constraint.sole_token() if constraint and given is None and not config.accept else None
        if (known := sole if given is None else given) is None:
            choice, top = self._sampler.draw(logits, banned, bias)
        else:
            self._sampler.pass_over()
            choice, top = known, None
        masked = None if bias is None or sole is not None else self._sampler.masked(logits, banned, bias)
        measurement = Measurement(self._ops, logits, choice, config.top_logprobs, top, masked)
        at_limit, full = job.count + 1 >= config.max_tokens, len(self.ids) + 1 >= self._n_ctx
        watched = config.constraint or config.accept or self.drafter or thought
        if queue and given is None and not (at_limit or full or watched):
            queue(choice)
        step = measurement.step(self._vocabulary)
        if given is None and thought and (others := thought.instead_of(step.piece)):
            given, *rest = others
            self._forced.extend(rest)
            step = self._model.measure(logits, given, config.top_logprobs)
        token = step.id or 0
        if given is None and (token in banned or step.logprob == -math.inf):
            raise InputError(NO_TOKEN_LEFT)
        if sole is not None:
            step = replace(step, forced=True, constrained_logprob=0.0)
        elif given is not None or (constraint and step.constrained_logprob is not None and constraint.forces(token)):
            step = replace(step, forced=True)
        self._observe(logits, step, bias)
        self._record(token, given=given is not None)
        if token in (self._vocabulary.end_ids if thought else self._rules.end_ids):
            job.end_with(step, StopReason.EOS)
        elif config.stop and job.stops_at(step):
            job.end_with(step, StopReason.STOP_SEQUENCE)
        else:
            self.ids.append(token)
            last = StopReason.LENGTH if at_limit else StopReason.CONTEXT if full else None
            job.add(step, StopReason.EOS if last and constraint and constraint.finished() else last)

    def forced_ahead(self, most: int, *, guesses: bool) -> list[int]:
        job, constraint = self.job, self._rules.constraint
        if not constraint or self._thought or self._forced or job.ending:
            return []
        return constraint.ahead(min(most, job.config.max_tokens - job.count - 1), guesses=guesses)

    def _observe(self, logits: Array, step: Step, bias: Array | None) -> None:
        """A subclass's look at each row, before its token is added."""

    def _banned(self) -> Collection[int]:
        job = self.job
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
            name = self.job.config.constraint
            raise InputError(f"The {name} does not allow {text!r} there. Branch on something else.")


class NextLogitsSequence(GenerationSequence):
    """Stops before the first draw, and keeps the whole row: raw, and after penalties and masks."""

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        adjusted = self._sampler.adjusted(logits, self._banned(), self._bias())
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
