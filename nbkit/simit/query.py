"""SIMIT for one question: answer, imagine as many examples as the confidence calls for, and answer again."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.media.images import image_digest
from nbkit.results.generation import Generation
from nbkit.simit import prompts
from nbkit.simit.attempt import Attempt, AttemptContext
from nbkit.simit.coroutines import Task, concurrently, until_deadline
from nbkit.simit.model_calls import UnusableError
from nbkit.simit.result import Example, SIMITResult


class Query:
    def __init__(self, context: AttemptContext, empty: SIMITResult) -> None:
        self._context, self._config, self._state = context, context.config, empty
        self._attempts: dict[tuple[int, int], Attempt] = {}
        self._started: float | None = None
        self._ended: float | None = None
        # The pictures are mixed into the seed, so that the questions of a batch get different random numbers.
        self._seed = "/".join([str(empty.seed), *map(image_digest, context.images)])

    @property
    def done(self) -> bool:
        return self._state.stop_reason is not None

    def result(self) -> SIMITResult:
        """The result so far."""
        time_s = 0.0 if self._started is None else (self._ended or time.perf_counter()) - self._started
        candidates = tuple(self._attempts[place].example for place in sorted(self._attempts))
        return replace(self._state, candidates=candidates, cost=replace(self._context.calls.cost, time_s=time_s))

    def run(self) -> Task[None]:
        self._started = time.perf_counter()
        yield from self._context.calls.answer(self._state.query, lambda first: self._update(first=first))
        self._update(budget=(budget := self._config.budget(self._state.p0)))
        if budget:
            limit = math.inf if self._config.time_limit_s is None else self._config.time_limit_s
            self._update(timed_out=not (yield from until_deadline(self._started + limit, self._imagine(budget))))
            self._drop_unfinished("The time limit was reached.")
        if self._config.use_examples:
            left_out = yield from self.answer_with(self.result().examples, lambda final: self._update(final=final))
            for example, reason in left_out:
                self._attempts[example.slot, example.attempt].update(status="dropped", reason=reason)
        self.end(StopReason.COMPLETED)

    def answer_with(
        self, examples: Sequence[Example], keep: Callable[[Generation], None]
    ) -> Task[list[tuple[Example, str]]]:
        """Drop the last example for as long as the prompt is refused, say as too long. Returns those, with why."""
        left_out = []
        for count in range(len(examples), 0, -1):
            try:
                yield from self._context.calls.answer(prompts.in_context(examples[:count], self._state.query), keep)
                break
            except InputError as error:
                left_out.append((examples[count - 1], f"The final prompt was refused with it. {error}"))
        return left_out

    def end(self, reason: StopReason) -> SIMITResult:
        """Stop the clock and return the result. Only the first reason counts."""
        if not self.done:
            self._ended = time.perf_counter()
            self._drop_unfinished("Interrupted." if reason == StopReason.USER else "The model failed.")
            self._update(stop_reason=reason)
        return self.result()

    def _imagine(self, budget: int) -> Task[None]:
        self._context.answer_prefix = " " if self._state.first and self._state.first.answer.startswith(" ") else ""
        batch, attempts = None, [self._attempt(slot, 0, budget) for slot in range(budget)]
        if self._config.synthesis == "batch":
            try:
                kinds = [self._kind(slot) for slot in range(budget)]
                batch = yield from self._context.triplets(kinds, Random(self._seed))
            except UnusableError as error:
                for attempt in attempts:
                    attempt.update(status="dropped", reason=str(error))
        yield from concurrently((self._fill_slot(attempt, batch, budget) for attempt in attempts), budget)

    def _fill_slot(self, first_attempt: Attempt, batch: list[Any] | None, budget: int) -> Task[None]:
        """Try until this slot has an example, or no attempts left."""
        slot = first_attempt.example.slot

        def attempt(number: int) -> Task[bool]:
            if number:
                return (yield from self._attempt(slot, number, budget).run())
            share = None if batch is None else batch[slot : slot + 1]
            return first_attempt.example.status == "working" and (yield from first_attempt.run(share))

        yield from concurrently(map(attempt, range(self._config.attempts)), 1 + self._config.speculative)
        self._drop_unfinished("Another attempt filled its slot first.", slot)

    def _attempt(self, slot: int, number: int, budget: int) -> Attempt:
        example = Example(slot=slot, attempt=number, reason="Inventing")
        kind, random = self._kind(number * budget + slot), Random(f"{self._seed}/{slot}/{number}")
        self._attempts[slot, number] = Attempt(self._context, example, kind, random)
        return self._attempts[slot, number]

    def _kind(self, turn: int) -> str | None:
        return prompts.KINDS[turn % len(prompts.KINDS)] if self._config.diversity else None

    def _drop_unfinished(self, reason: str, slot: int | None = None) -> None:
        for attempt in self._attempts.values():
            if attempt.example.status == "working" and slot in (None, attempt.example.slot):
                attempt.update(status="dropped", reason=reason)

    def _update(self, **changes: Any) -> None:
        self._state = replace(self._state, **changes)
