"""Drafting with a second, smaller model. It runs on its own thread, where each round of guesses is a short request."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from nbkit.core.errors import NbkitError
from nbkit.core.identity import ModelInfo
from nbkit.core.options import derive
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array
from nbkit.decoding.detokenizer import Detokenizer
from nbkit.decoding.drafting import Drafter
from nbkit.decoding.jobs import GenerationJob, Job
from nbkit.decoding.logprobs import NotFiniteError
from nbkit.decoding.pacing import LONGEST_GUESS, Outlook, Pacer
from nbkit.decoding.rules import Rules
from nbkit.decoding.sampler import Sampler
from nbkit.decoding.scoring import shared_length
from nbkit.decoding.sequences import ModelFacts, Queue, TokenSequence

if TYPE_CHECKING:
    from nbkit.decoding.grammars import Constraint

_POLL_S = 0.05
_FEW_UNREAD = 16
_READ_AFTER_PAUSE = 24
_FIRST_READ = 128
# The draft reads a prompt once that costs no more than these shares of the prefill, and of the answer so far.
_OF_PREFILL, _OF_ANSWER = 0.03, 0.15


class Guesser(Protocol):
    """The runner of a draft model."""

    info: ModelInfo
    model: ModelFacts

    def max_scored_tokens(self) -> int: ...

    def start_guessing(self, sequence: TokenSequence) -> None: ...

    def open_jobs(self) -> int: ...


class Plan(NamedTuple):
    """How the draft picks its tokens: as the large model would, with the same random numbers."""

    sampler: Sampler
    constraint: Constraint | None
    banned: Collection[int]
    end_ids: Collection[int]
    most: int
    outlook: Outlook


class GuessSequence(TokenSequence):
    """One round on the draft model. With no `plan`, it only reads the text."""

    resumes = guessing = True

    def __init__(self, draft: Guesser, ids: list[int], plan: Plan | None) -> None:
        super().__init__(Job(draft.info, Detokenizer()), ids, len(ids) - 1)
        self.job.peak_memory_bytes = 0  # so that it is not sampled for every round
        self._ops, self._plan = draft.model.ops, plan
        self.guesses: list[int] = []
        self.confidences: list[float] = []

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        if not (self._plan and self._guess(logits, self._plan)):
            self.job.finish(StopReason.COMPLETED)

    def _guess(self, logits: Array, plan: Plan) -> bool:
        """Whether to go on."""
        if not math.isfinite(logits.max().item()):
            raise NotFiniteError.under(())
        bias = None
        if plan.constraint:  # made for the large model, whose vocabulary may be padded to another size
            own = plan.constraint.bias()[: len(logits)]
            bias = np.pad(own, (0, len(logits) - len(own)), constant_values=-math.inf)
        token = int(plan.sampler.draw(logits, plan.banned, bias)[0])
        allowed = plan.sampler.masked(logits, plan.banned, bias)
        weights = self._ops.exp(allowed - allowed.max())
        confidence = (weights[token] / weights.sum()).item()
        if token in plan.end_ids or not confidence > 0 or (plan.constraint and not plan.constraint.advance(token)):
            return False
        plan.sampler.record(token)
        self.ids.append(token)
        self.guesses.append(token)
        self.confidences.append(confidence)
        return len(self.guesses) < plan.most and plan.outlook.goes_on(self.confidences)


class DraftModel:
    """A large model's draft, and what its requests have learnt of it. Only the large model's thread guesses with it."""

    def __init__(self, runner: Callable[[], Guesser], release: Callable[[], object]) -> None:
        """`runner` raises an `NbkitError` once the draft is closed."""
        self._held: tuple[Callable[[], Guesser], Callable[[], object]] | None = runner, release
        self.name = runner().info.label
        self.pacer = Pacer()
        self._read: list[int] = []
        self._read_tokens = self._read_s = 0.0

    def runner(self) -> Guesser | None:
        """`None` once it is closed."""
        try:
            return held[0]() if (held := self._held) else None
        except NbkitError:
            return None

    def warm_up(self) -> None:
        """A model's first call is slow, and should not count as the cost of a guess."""
        if (draft := self.runner()) and not draft.open_jobs():
            self.ran(draft, GuessSequence(draft, [0], None), Job(draft.info, Detokenizer()))

    def close(self) -> None:
        held, self._held = self._held, None
        if held:
            held[1]()

    def reading_s(self, count: int) -> float:
        """How long it takes to read this many tokens. Until that has been timed, it is infinite."""
        return count * self._read_s / self._read_tokens if self._read_tokens else math.inf

    def has_read(self, draft: Guesser, ids: list[int], allowed_s: float, asking: Job) -> bool:
        """Whether it is all but up to date with `ids`, after reading them if that should take at most `allowed_s`."""
        while (unread := len(ids) - (known := shared_length(self._read, ids))) > _FEW_UNREAD:
            if self._read_tokens and self.reading_s(unread) > allowed_s:
                return False
            end = len(ids) - 1 if self._read_tokens else min(len(ids) - 1, known + _FIRST_READ)
            started = perf_counter()
            if not self.ran(draft, sequence := GuessSequence(draft, ids[:end], None), asking):
                return False
            self._read_tokens = self._read_tokens / 2 + end - (sequence.job.cached_tokens or 0)
            self._read_s = self._read_s / 2 + perf_counter() - started
        return True

    def ran(self, draft: Guesser, sequence: GuessSequence, asking: Job) -> bool:
        """Run it to its end. It gives way to the draft's other requests, which might be waiting for `asking`."""
        ids, job = list(sequence.ids), sequence.job
        draft.start_guessing(sequence)
        while not job.wait(_POLL_S):
            if asking.done or draft.open_jobs() > 1:
                job.finish(StopReason.LENGTH)  # not cancelled, which would drop its cache
        if job.error:
            raise job.error
        if completed := job.stop_reason == StopReason.COMPLETED:
            self._read = ids
        return completed


@dataclass
class _Step:
    """A step that the large model is taking, from `length` tokens, with the first `checked` of these guesses."""

    length: int
    guesses: Sequence[int] = ()
    confidences: Sequence[float] | None = None
    checked: int = 0
    started: float = 0.0


class ModelDrafter(Drafter):
    """One request's guesses. Under `draft=True`, earlier text is looked up first, since that costs nothing."""

    needs_rewind = True

    def __init__(self, draft: DraftModel, job: GenerationJob, rules: Rules, size: int) -> None:
        """`size` is that of the large model's vocabulary."""
        super().__init__()
        self._draft, self._job, self._rules, self._size = draft, job, rules, size
        self._text: list[int] = []  # as much of the sequence as the draft can read
        self._followed = self._seen = 0
        self._sampler: Sampler | None = None
        self._step: _Step | None = None
        self._looked_up = self._off = False

    def guess(self, ids: Sequence[int], most: int) -> list[int]:
        self._settle(ids)
        job = self._job
        most = min(most, job.config.max_tokens - job.counted - 1)
        found = super().guess(ids, most) if job.config.draft else []
        self._looked_up = bool(found)
        if found or most < 1 or self._off:
            return found
        step = _Step(len(ids))
        try:
            if draft := self._draft.runner():
                step = self._round(draft, ids, min(most, LONGEST_GUESS)) or step
        except Exception as error:
            if self._draft.runner():
                self._switch_off(f"failed, so the rest was not guessed. {error}")
        if not self._draft.runner():
            self._switch_off("has been closed, so it no longer guesses. Load both models again.")
        self._step, step.started = step, perf_counter()
        return list(step.guesses[: step.checked])

    def learn(self, right: int) -> None:
        if self._looked_up:
            super().learn(right)

    def _switch_off(self, why: str) -> None:
        self._off = True
        self._job.notes.append(f"The draft model {self._draft.name} {why}")

    def _settle(self, ids: Sequence[int]) -> None:
        """Learn from the last step. Its time means nothing if other steps have followed it, as in a batch."""
        step, self._step, pacer = self._step, None, self._draft.pacer
        if step is None:
            return
        seconds, right = perf_counter() - step.started, shared_length(step.guesses, ids[step.length :])
        alone = len(ids) == step.length + min(right, step.checked) + 1
        if step.confidences is not None:
            pacer.note_round(step.confidences, step.checked, right, seconds if alone else None)
        if alone and not step.checked:
            pacer.note_step(seconds)

    def _round(self, draft: Guesser, ids: Sequence[int], most: int) -> _Step | None:
        job, pacer, rules = self._job, self._draft.pacer, self._rules
        sampler = self._follow(draft, ids)
        if (outlook := pacer.outlook()) is None or draft.open_jobs():
            return None
        if not self._has_read(draft, outlook):
            return None
        started, size = perf_counter(), draft.model.vocabulary.size
        constraint = rules.constraint if not rules.thought or rules.thought.over else None
        banned = {
            *rules.suppression.after(ids, job.count),
            *(rules.end_ids if job.counted < job.config.min_tokens else ()),
        }
        known = [token for token in banned if token < size]
        plan = Plan(sampler.fork(), constraint and constraint.fork(), known, rules.end_ids, most, outlook)
        if not self._draft.ran(draft, sequence := GuessSequence(draft, self._window(draft), plan), job):
            return None
        pacer.note_guesses(len(sequence.guesses), perf_counter() - started)
        usable = next((at for at, token in enumerate(sequence.guesses) if token >= self._size), len(sequence.guesses))
        checked = min(usable, outlook.to_check(sequence.confidences))
        return _Step(len(ids), sequence.guesses, sequence.confidences, checked)

    def _has_read(self, draft: Guesser, outlook: Outlook) -> bool:
        """Have the draft read what it has not seen, if that is likely to be repaid."""
        job, pacer, started = self._job, self._draft.pacer, perf_counter()
        likely_to_come = min(job.count, job.config.max_tokens - job.count)
        allowed_s = _OF_PREFILL * (job.prompt_time_s or 0) + _OF_ANSWER * likely_to_come * pacer.step_s
        unread = len(self._text) - self._seen
        after_pause = self._seen and unread > _FEW_UNREAD
        if after_pause and self._draft.reading_s(unread) > outlook.spare * pacer.step_s:
            # Reading a token can cost more credit than a plain step earns, so it would never catch up.
            del self._text[self._seen : -_READ_AFTER_PAUSE]
        if not (self._text and self._draft.has_read(draft, self._window(draft), allowed_s, job)):
            return False
        if after_pause:
            pacer.note_catching_up(perf_counter() - started)
        self._seen = len(self._text)
        return True

    def _window(self, draft: Guesser) -> list[int]:
        """The end of the text, if the draft's context is shorter. Its start moves half a context at a time."""
        half = max((draft.max_scored_tokens() - LONGEST_GUESS - 1) // 2, 1)
        return self._text[max(len(self._text) // half - 1, 0) * half :]

    def _follow(self, draft: Guesser, ids: Sequence[int]) -> Sampler:
        """Bring the draft's text and its sampler up to `ids`. It sees no images, and never asks `accept`."""
        size = draft.model.vocabulary.size
        if self._sampler is None:
            self._draft.pacer.begin()
            self._followed = len(ids) - self._job.count
            self._text = [token for token in ids[: self._followed] if type(token) is int and token < size]
            self._sampler = Sampler(derive(self._job.config, accept=None), draft.model.ops, self._text)
        for token in ids[self._followed :]:
            self._sampler.pass_over()
            if token < size:
                self._sampler.record(token)
                self._text.append(token)
        self._followed = len(ids)
        return self._sampler
