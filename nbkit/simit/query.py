"""The method, for one question: answer, imagine as many examples as the doubt calls for, and answer again."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from nbkit.core.errors import InputError
from nbkit.core.images import image_digest
from nbkit.core.tokens import StopReason
from nbkit.results.generation import Generation
from nbkit.simit import prompts
from nbkit.simit.asking import UnusableError
from nbkit.simit.attempt import Attempt, Studio
from nbkit.simit.result import Example, SIMITResult
from nbkit.simit.steps import Steps, before, together


class Query:
    def __init__(self, studio: Studio, empty: SIMITResult) -> None:
        self._studio, self._config, self._state = studio, studio.config, empty
        self._attempts: dict[tuple[int, int], Attempt] = {}
        self._started: float | None = None
        self._ended: float | None = None
        # With the pictures in it, one seed does not draw alike for all of them.
        self._key = "/".join([str(empty.seed), *map(image_digest, studio.images)])

    @property
    def done(self) -> bool:
        return self._state.stop_reason is not None

    def result(self) -> SIMITResult:
        """All that there is so far."""
        time_s = 0.0 if self._started is None else (self._ended or time.perf_counter()) - self._started
        candidates = tuple(self._attempts[place].example for place in sorted(self._attempts))
        return replace(self._state, candidates=candidates, cost=replace(self._studio.asker.cost, time_s=time_s))

    def run(self) -> Steps[None]:
        self._started = time.perf_counter()
        yield from self._studio.asker.answer(self._state.query, lambda first: self._note(first=first))
        self._note(budget=(budget := self._config.budget(self._state.p0)))
        if budget:
            limit = math.inf if self._config.time_limit_s is None else self._config.time_limit_s
            self._note(timed_out=not (yield from before(self._started + limit, self._imagine(budget))))
            self._drop_unfinished("The time limit was reached.")
        if self._config.use_examples:
            left_out = yield from self.answer_with(self.result().examples, lambda final: self._note(final=final))
            for example, reason in left_out:
                self._attempts[example.slot, example.attempt].note(status="dropped", reason=reason)
        self.end(StopReason.COMPLETED)

    def answer_with(
        self, examples: Sequence[Example], keep: Callable[[Generation], None]
    ) -> Steps[list[tuple[Example, str]]]:
        """While the prompt is refused, as one that is too long is, its last example goes. Returns those, with why."""
        left_out = []
        for count in range(len(examples), 0, -1):
            try:
                yield from self._studio.asker.answer(prompts.in_context(examples[:count], self._state.query), keep)
                break
            except InputError as error:
                left_out.append((examples[count - 1], f"The final prompt was refused with it. {error}"))
        return left_out

    def end(self, reason: StopReason) -> None:
        """The first call wins."""
        if not self.done:
            self._ended = time.perf_counter()
            self._drop_unfinished("Interrupted." if reason == StopReason.USER else "The model failed.")
            self._note(stop_reason=reason)

    def _imagine(self, budget: int) -> Steps[None]:
        first = self._state.first
        self._studio.lead = " " if first and first.answer.startswith(" ") else ""
        batch, opening = None, [self._attempt(slot, 0, budget) for slot in range(budget)]
        if self._config.synthesis == "batch":
            try:
                kinds = [self._kind(slot) for slot in range(budget)]
                batch = yield from self._studio.triplets(kinds, Random(self._key))
            except UnusableError as error:
                for attempt in opening:
                    attempt.note(status="dropped", reason=str(error))
        yield from together((self._fill(attempt, batch, budget) for attempt in opening), budget)

    def _fill(self, opening: Attempt, batch: list[Any] | None, budget: int) -> Steps[None]:
        """Try until this slot has an example, or no attempts left."""
        slot = opening.example.slot

        def attempt(number: int) -> Steps[bool]:
            if number:
                return (yield from self._attempt(slot, number, budget).run())
            share = None if batch is None else batch[slot : slot + 1]
            return opening.example.status == "working" and (yield from opening.run(share))

        yield from together(map(attempt, range(self._config.attempts)), 1 + self._config.speculative)
        self._drop_unfinished("Another attempt filled its slot first.", slot)

    def _attempt(self, slot: int, number: int, budget: int) -> Attempt:
        example = Example(slot=slot, attempt=number, reason="Inventing")
        kind, random = self._kind(number * budget + slot), Random(f"{self._key}/{slot}/{number}")
        self._attempts[slot, number] = Attempt(self._studio, example, kind, random)
        return self._attempts[slot, number]

    def _kind(self, turn: int) -> str | None:
        return prompts.KINDS[turn % len(prompts.KINDS)] if self._config.diversity else None

    def _drop_unfinished(self, reason: str, slot: int | None = None) -> None:
        for attempt in self._attempts.values():
            if attempt.example.status == "working" and slot in (None, attempt.example.slot):
                attempt.note(status="dropped", reason=reason)

    def _note(self, **changes: Any) -> None:
        self._state = replace(self._state, **changes)
