"""The public face of the method."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbkit.core import checks, progress
from nbkit.core.config import GenerationConfig, build
from nbkit.core.errors import InputError
from nbkit.core.images import is_image, open_image
from nbkit.core.progress import Progress
from nbkit.core.tokens import StopReason
from nbkit.models.llm import LLM
from nbkit.results.views.live import passing_progress
from nbkit.simit import steps, tuning
from nbkit.simit.asking import Asker
from nbkit.simit.attempt import Studio
from nbkit.simit.config import SIMITConfig
from nbkit.simit.query import Query
from nbkit.simit.registry import offered
from nbkit.simit.result import SIMITResult
from nbkit.simit.tuned import Tuning
from nbkit.simit.view import doing

if TYPE_CHECKING:
    import pandas as pd

_AT_ONCE = 8


class SIMIT:
    """A VLM that imagines its own examples when it is unsure.

    `image_generator` paints natural pictures: it takes a description and returns a picture, as a diffusers pipeline
    does. `last` has the results of the latest call, one a question, even after an interrupt or an error.
    """

    def __init__(self, vlm: LLM, config: SIMITConfig, *, image_generator: Callable[[str], Any] | None = None) -> None:
        if not isinstance(vlm, LLM) or vlm.capabilities.images is False:
            checks.refuse("vlm", "a model that takes images, from nbkit.load", vlm)
        if image_generator is not None and not callable(image_generator):
            checks.refuse("image_generator", "a function from a description to a picture", image_generator)
        self.vlm, self.config, self.image_generator = vlm, config, image_generator
        self.last: list[SIMITResult] = []
        self._lookups: dict[object, tuning.Lookup] = {}
        self._check(config)

    def answer(self, image: Any, question: str, **options: Any) -> SIMITResult:
        """Answer a question about a picture. `options` are those of `generate`, for the first and final answers."""
        return self._run([self._parts(image, question)], self.config, options)[0]

    def answer_batch(
        self, images: Iterable[Any], questions: Iterable[str], *, concurrency: int = _AT_ONCE, **options: Any
    ) -> list[SIMITResult]:
        """Answer a question about each picture, in order. The requests of `concurrency` questions overlap."""
        for name, given in (("images", images), ("questions", questions)):
            if isinstance(given, (str, bytes)) or is_image(given) or not isinstance(given, Iterable):
                checks.refuse(name, "a list, with one for each answer", given)
        images, questions = list(images), list(questions)
        if len(images) != len(questions):
            raise InputError(f"images has {len(images)} and questions has {len(questions)}. Pass as many of each.")
        width = checks.whole("concurrency", concurrency, 1, 256)
        return self._run(list(map(self._parts, images, questions)), self.config, options, width=width)

    def tune(
        self,
        frame: pd.DataFrame,
        *,
        image: str = "image",
        question: str = "question",
        answers: str = "answer",
        answers_as: str | None = None,
        metric: str | Callable[[str, Any], float] = "exact_match",
        trials: int = 100,
        max_cost: float | None = None,
        holdout: float = 0.3,
        seed: int = 0,
        **options: Any,
    ) -> Tuning:
        """Search for the best budget and band, adopt them, and score them on a `holdout` share of the rows.

        `image`, `question` and `answers` name columns. `max_cost` caps the mean budget of a question.
        """
        search = tuning.Search(
            metric=metric, answers_as=answers_as, trials=trials, max_cost=max_cost, holdout=holdout, seed=seed
        )
        found = tuning.tune(self, frame, (image, question, answers), search, {**options, "seed": seed})
        self.config = found.config
        return found

    def __repr__(self) -> str:
        return f"<SIMIT on {self.vlm.info}>"

    def _check(self, config: SIMITConfig) -> None:
        if not isinstance(config, SIMITConfig):
            checks.refuse("config", "a SIMITConfig", config)
        if config.use_filter and not self.vlm.capabilities.score:
            raise InputError(
                f"The {self.vlm.info.backend} backend cannot score a text, which the difficulty filter needs. "
                "Set use_filter=False in the SIMITConfig, or use an in-process backend."
            )
        offered(config, natural=self.image_generator is not None)

    def _parts(self, image: Any, question: str) -> list[Any]:
        if not checks.text("The question", question).strip():
            raise InputError("The question is empty. Ask something about the picture.")
        return [open_image(image, max_pixels=self.vlm._max_pixels), question]

    def _query(
        self, parts: Sequence[Any], config: SIMITConfig, options: Mapping[str, Any], wake: threading.Event
    ) -> Query:
        if refused := options.keys() & {"raw", "images"}:
            raise InputError(f"SIMIT lays out its own prompts, so it takes no {min(refused)}. Leave it out.")
        options = dict(options)
        seed = secrets.randbelow(2**31) if (given := options.pop("seed", None)) is None else given
        usual = GenerationConfig(temperature=0, max_tokens=config.max_tokens, seed=seed)
        build(GenerationConfig, usual, options)
        studio = Studio(
            asker=Asker(self.vlm, usual, options, wake),
            config=config,
            images=[part for part in parts if not isinstance(part, str)],
            skills=offered(config, natural=self.image_generator is not None),
            image_generator=self.image_generator,
        )
        return Query(studio, SIMITResult(model=self.vlm.info, config=config, seed=int(seed), query=tuple(parts)))

    def _run(
        self,
        prompts: Sequence[Sequence[Any]],
        config: SIMITConfig,
        options: Mapping[str, Any],
        *,
        width: int = _AT_ONCE,
        show: Callable[[SIMITResult], None] | None = None,
    ) -> list[SIMITResult]:
        """Each prompt is a list of strings and opened images. `show` is given the first's progress."""
        self._check(config)
        wake, ending = threading.Event(), StopReason.ERROR
        queries = [self._query(parts, config, options, wake) for parts in prompts]

        def report() -> None:
            if show:
                show(queries[0].result())
            elif len(queries) == 1:
                progress.report(Progress(doing(queries[0].result()), 0))
            else:
                progress.report(Progress("Answering", sum(query.done for query in queries), len(queries)))

        try:
            with passing_progress():
                steps.run(steps.together((query.run() for query in queries), width), wake, report)
        except KeyboardInterrupt:
            ending = StopReason.USER
            raise
        finally:
            for query in queries:
                query.end(ending)
            self.last = [query.result() for query in queries]
        return list(self.last)
