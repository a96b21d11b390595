"""The requests that one question makes of the model, and their cost."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import EngineError, InputError
from nbkit.decoding.jobs import GenerationJob, ScoringJob
from nbkit.models.llm import LLM
from nbkit.results.generation import Generation
from nbkit.simit.result import Cost
from nbkit.simit.steps import Steps


class UnusableError(Exception):
    """What the model wrote cannot be used. It costs an attempt, and the message says why."""


class Asker:
    """`options` are the caller's, for the two answers. Of them, only `detail` bears on the imagining."""

    def __init__(self, vlm: LLM, usual: GenerationConfig, options: Mapping[str, Any], wake: threading.Event) -> None:
        self.cost = Cost()
        self._vlm, self._usual, self._options, self._wake = vlm, usual, dict(options), wake

    def answer(self, parts: Sequence[Any], keep: Callable[[Generation], None]) -> Steps[None]:
        """`keep` gets the answer, even one that is cut short."""
        job = self._vlm._start_generating(list(parts), self._options, self._usual, preferred=True)
        try:
            yield from self._finish(job)
        finally:
            if job.tokens or job.error is None:
                keep(job.result())

    def write(self, parts: Sequence[Any], **settings: Any) -> Steps[str]:
        """A constraint in `settings` is left out where the backend has none, so the caller checks the text."""
        job, config = None, GenerationConfig(top_logprobs=0, **settings)
        try:
            job = self._vlm._start_generating(list(parts), self._only("detail"), config, preferred=True)
            yield from self._finish(job)
        except (InputError, EngineError) as error:
            broke_constraint = job and job.tokens and job.config.constraint
            if isinstance(error, EngineError) and not broke_constraint:
                raise
            raise UnusableError(str(error)) from None
        return job.result().answer.strip()

    def confidence(self, text: str, parts: Sequence[Any]) -> Steps[float | None]:
        config = GenerationConfig(**self._only("detail", "system", "template_args"))
        try:
            job = self._vlm._start_scoring(text, list(parts), config, False)
            yield from self._finish(job)
        except InputError as error:
            raise UnusableError(str(error)) from None
        return job.result().confidence

    def pause(self) -> Steps[None]:
        """Let the display and the other requests move on, before something slow."""
        self._wake.set()
        yield

    def _only(self, *names: str) -> dict[str, Any]:
        return {name: self._options[name] for name in names if name in self._options}

    def _finish(self, job: GenerationJob | ScoringJob) -> Steps[None]:
        try:
            job.when_done(self._wake.set)
            yield  # even if it is done, so that a time limit is seen
            while not job.done:
                yield
        finally:
            job.cancel()
            self._count(job)
        if job.error is not None:
            raise job.error

    def _count(self, job: GenerationJob | ScoringJob) -> None:
        profile, cost = job.result().profile, self.cost
        read = profile.prompt_tokens
        if read is None and not job.tokens:  # it ended before the backend could say
            read = 0
        self.cost = replace(
            cost,
            requests=cost.requests + 1,
            prompt_tokens=_sum(cost.prompt_tokens, read),
            generated_tokens=_sum(cost.generated_tokens, profile.generated_tokens),
        )


def _sum(total: int | None, more: int | None) -> int | None:
    return None if total is None or more is None else total + more
