"""The requests that one question makes of the model, and their cost."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import EngineError, InputError
from nbkit.decoding.jobs import GenerationJob, ScoringJob
from nbkit.media.parts import Opened
from nbkit.models.client import LLMClient
from nbkit.models.window import JobWindow
from nbkit.results.generation import Generation
from nbkit.simit.coroutines import Task
from nbkit.simit.result import Cost


class UnusableError(Exception):
    """What the model wrote cannot be used. It costs an attempt, and the message says why."""


class ModelCalls:
    """Each prompt is a list of strings and opened images.

    `options` are the caller's, and lie over `defaults` for the first and final answers. Imagining uses only `detail`.
    """

    def __init__(
        self, client: LLMClient, defaults: GenerationConfig, options: Mapping[str, Any], window: JobWindow
    ) -> None:
        self.cost = Cost()
        self._client, self._options, self._window = client, options, window
        self._answer_config = client.check_options(dict(options), defaults, preferred=True)

    def answer(self, parts: Sequence[Any], keep: Callable[[Generation], None]) -> Task[None]:
        """`keep` gets the answer, even one that is cut short."""
        job = self._client.submit(self._client.check_prompt(_prompt(parts)), self._answer_config)
        try:
            yield from self._wait_for(job)
        finally:
            if job.tokens or job.error is None:
                keep(job.result())

    def write(self, parts: Sequence[Any], **settings: Any) -> Task[str]:
        return (yield from self.reply(parts, **settings)).answer.strip()

    def reply(self, parts: Sequence[Any], **settings: Any) -> Task[Generation]:
        """A constraint in `settings` is left out where the backend has none, so the caller checks the text."""
        job, base = None, GenerationConfig(**{"top_logprobs": 0, **settings})
        try:
            config = self._client.check_options(self._only("detail"), base, preferred=True)
            job = self._client.submit(self._client.check_prompt(_prompt(parts)), config)
            yield from self._wait_for(job)
        except (InputError, EngineError) as error:
            broke_constraint = job and job.tokens and job.config.constraint
            if isinstance(error, EngineError) and not broke_constraint:
                raise
            raise UnusableError(str(error)) from None
        return job.result()

    def confidence(self, text: str, parts: Sequence[Any]) -> Task[float | None]:
        config = GenerationConfig(**self._only("detail", "system", "template_args"))
        try:
            job = self._client.start_scoring(text, _prompt(parts), config, False)
            yield from self._wait_for(job)
        except InputError as error:
            raise UnusableError(str(error)) from None
        return job.result().confidence

    def pause(self) -> Task[None]:
        """Let the display and the other requests move on, before something slow."""
        self._window.wake()
        yield

    def _only(self, *names: str) -> dict[str, Any]:
        return {name: self._options[name] for name in names if name in self._options}

    def _wait_for(self, job: GenerationJob | ScoringJob) -> Task[None]:
        try:
            self._window.add(job)
            yield  # even if it is done, so that a time limit is seen
            while not job.done:
                yield
        finally:
            job.cancel()
            self._add_cost(job)
        if job.error is not None:
            raise job.error

    def _add_cost(self, job: GenerationJob | ScoringJob) -> None:
        profile = job.result().profile
        ended_early = profile.prompt_tokens is None and not job.tokens  # before the backend could count the prompt
        self.cost = Cost(
            requests=self.cost.requests + 1,
            prompt_tokens=_sum(self.cost.prompt_tokens, 0 if ended_early else profile.prompt_tokens),
            generated_tokens=_sum(self.cost.generated_tokens, profile.generated_tokens),
        )


def _prompt(parts: Sequence[Any]) -> list[Any]:
    return [part if isinstance(part, str) else Opened(part) for part in parts]


def _sum(total: int | None, more: int | None) -> int | None:
    return None if total is None or more is None else total + more
