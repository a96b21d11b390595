"""The public `SIMIT` class."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.messages import is_image
from nbkit.core.options import build, options_of
from nbkit.models.llm import LLM
from nbkit.models.signatures import takes_fields_of
from nbkit.simit import tuning
from nbkit.simit.config import SIMITConfig
from nbkit.simit.pipeline import CONCURRENCY, Pipeline
from nbkit.simit.result import SIMITResult
from nbkit.simit.tuned import Tuning


class SIMIT:
    """A vision-language model that imagines solved examples when it is unsure, and answers again with them.

    Imagining takes many times as long as a plain answer. With `k_max=0`, as in these examples, nothing is imagined.

    Args:
        vlm: A model that takes images. The difficulty filter also needs it to score a text.
        config: The method's parameters.
        image_generator: Paints natural pictures: it takes a description and returns a picture, as a diffusers
            pipeline does.

    Attributes:
        last: The results of the latest call, one a question, even after an interrupt or an error.

    Examples:
        >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=4))
        >>> simit.answer("cat.png", "Which animal is this? One word.", detail="low")
        SIMITResult('Cat.', budget=0, examples=0)
    """

    def __init__(self, vlm: LLM, config: SIMITConfig, *, image_generator: Callable[[str], Any] | None = None) -> None:
        Pipeline(vlm, config, image_generator)
        self.vlm, self.config, self.image_generator = vlm, config, image_generator
        self.last: list[SIMITResult] = []
        self._tuning_cache: dict[object, tuning.RowAnswers] = {}

    def answer(self, image: Any, question: str, **options: Any) -> SIMITResult:
        """Answer a question about a picture.

        Args:
            image: Anything that `nbkit.open_image` takes.
            question: The question, as text.
            **options: Those of `LLM.generate` except `raw` and `images`, for the first and final answers.
                Here `temperature` is 0 by default, and `max_tokens` is the config's.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0))
            >>> simit.answer("cat.png", "Which animal is this? One word.", detail="low", max_tokens=4).answer
            'Cat.'
        """
        pipeline = Pipeline(self.vlm, self.config, self.image_generator)
        return pipeline.run([pipeline.prompt(image, question)], options, partial(setattr, self, "last"))[0]

    def answer_batch(
        self, images: Iterable[Any], questions: Iterable[str], *, concurrency: int = CONCURRENCY, **options: Any
    ) -> list[SIMITResult]:
        """Answer a question about each picture.

        Args:
            images: The pictures, each as `nbkit.open_image` takes it.
            questions: One for each picture.
            concurrency: How many questions are worked on at once, from 1 to 256.
            **options: As for `answer`.

        Returns:
            A result for each pair, in order.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> results = simit.answer_batch(["cat.png"] * 2, ["Is it a cat?", "Is it a car?"], detail="low")
            >>> [result.answer for result in results]
            ['Yes', 'No']
        """
        for name, given in (("images", images), ("questions", questions)):
            if isinstance(given, (str, bytes)) or is_image(given) or not isinstance(given, Iterable):
                checks.refuse(name, "a list, with one for each answer", given)
        images, questions = list(images), list(questions)
        if len(images) != len(questions):
            raise InputError(f"images has {len(images)} and questions has {len(questions)}. Pass as many of each.")
        concurrency = checks.whole("concurrency", concurrency, 1, 256)
        pipeline = Pipeline(self.vlm, self.config, self.image_generator)
        prompts = list(map(pipeline.prompt, images, questions))
        return pipeline.run(prompts, options, partial(setattr, self, "last"), concurrency=concurrency)

    @takes_fields_of(tuning.Search)
    def tune(self, frame: Any, **options: Any) -> Tuning:
        """Search for the best budget and band, adopt them as `config`, and score them on held-out rows.

        It needs Optuna. Any keyword that is not listed here is an option of `answer`.

        Args:
            frame: Two or more labelled questions, one a row, in any kind of table that `LLM.map` takes.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> frame = pd.DataFrame({"image": "cat.png", "question": ["Is it a cat?"] * 2, "answer": "yes"})
            >>> simit.tune(frame, trials=1, detail="low")
            Tuning(exact_match: 1.000 plain, 1.000 tuned, on held-out rows)
            >>> simit.config.enabled  # nothing beat the plain answer
            False
        """
        own = {name: options.pop(name) for name in options_of(tuning.Search) if name in options}
        search, pipeline = build(tuning.Search, None, own), Pipeline(self.vlm, self.config, self.image_generator)
        found = tuning.tune(pipeline, frame, search, options, self._tuning_cache, partial(setattr, self, "last"))
        self.config = found.config
        return found

    def __repr__(self) -> str:
        return f"<SIMIT on {self.vlm.info}>"


def answer_live(
    simit: SIMIT, prompt: Sequence[Any], options: Mapping[str, Any], show: Callable[[SIMITResult], None]
) -> SIMITResult:
    """Answer a prompt of strings and opened images, and call `show` with the result so far, once a frame."""
    pipeline = Pipeline(simit.vlm, simit.config, simit.image_generator)
    return pipeline.run([prompt], options, partial(setattr, simit, "last"), show=show)[0]
