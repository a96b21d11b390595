"""Running SIMIT on a list of prompts, with one model and one config."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbkit.core import checks, progress
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.progress import Progress
from nbkit.media.images import open_image
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.models.partial import keeping
from nbkit.models.window import JobWindow, job_window
from nbkit.simit.attempt import AttemptContext
from nbkit.simit.config import SIMITConfig
from nbkit.simit.coroutines import concurrently, run_to_end
from nbkit.simit.model_calls import ModelCalls
from nbkit.simit.query import Query
from nbkit.simit.registry import allowed_skills
from nbkit.simit.result import SIMITResult
from nbkit.simit.view import current_stage
from nbkit.views.live import passing_progress

CONCURRENCY = 8


class Pipeline:
    """Making one checks that its arguments go together. A prompt is a list of strings and opened images."""

    def __init__(self, vlm: LLM, config: SIMITConfig, image_generator: Callable[[str], Any] | None) -> None:
        if not isinstance(vlm, LLM) or vlm.capabilities.images is False:
            checks.refuse("vlm", "a model that takes images, from nbkit.load", vlm)
        if image_generator is not None and not callable(image_generator):
            checks.refuse("image_generator", "a function from a description to a picture", image_generator)
        if not isinstance(config, SIMITConfig):
            checks.refuse("config", "a SIMITConfig", config)
        if config.use_filter and not vlm.capabilities.score:
            raise InputError(
                f"The {vlm.info.backend} backend cannot score a text, which the difficulty filter needs. "
                "Set use_filter=False in the SIMITConfig, or use an in-process backend."
            )
        self.vlm, self.config, self.image_generator = vlm, config, image_generator
        self.skills = allowed_skills(config, natural=image_generator is not None)

    def prompt(self, image: Any, question: str) -> list[Any]:
        if not checks.text("The question", question).strip():
            raise InputError("The question is empty. Ask something about the picture.")
        return [open_image(image, max_pixels=client_of(self.vlm).max_pixels), question]

    def query(self, prompt: Sequence[Any], options: Mapping[str, Any], window: JobWindow) -> Query:
        if refused := options.keys() & {"raw", "images"}:
            raise InputError(f"SIMIT lays out its own prompts, so it takes no {min(refused)}. Leave it out.")
        options, config = dict(options), self.config
        seed = secrets.randbelow(2**31) if (given := options.pop("seed", None)) is None else given
        defaults = GenerationConfig(temperature=0, max_tokens=config.max_tokens, seed=seed)
        calls = ModelCalls(client_of(self.vlm), defaults, options, window)
        images = [part for part in prompt if not isinstance(part, str)]
        context = AttemptContext(calls, config, images, self.skills, self.image_generator)
        return Query(context, SIMITResult(model=self.vlm.info, config=config, seed=int(seed), query=tuple(prompt)))

    def run(
        self,
        prompts: Sequence[Sequence[Any]],
        options: Mapping[str, Any],
        store: Callable[[list[SIMITResult]], object],
        *,
        concurrency: int = CONCURRENCY,
        show: Callable[[SIMITResult], None] | None = None,
    ) -> list[SIMITResult]:
        """`store` gets the results however the run ends. `show` gets the first one so far, once a frame."""

        def report() -> None:
            if show:
                show(queries[0].result())
            elif len(queries) == 1:
                progress.report(Progress(current_stage(queries[0].result()), 0))
            else:
                progress.report(Progress("Answering", sum(query.done for query in queries), len(queries)))

        with job_window() as window:
            queries = [self.query(prompt, options, window) for prompt in prompts]
            with keeping(lambda reason: [query.end(reason) for query in queries], store) as kept, passing_progress():
                run_to_end(concurrently((query.run() for query in queries), concurrency), window, report)
        return list(kept.result)
