"""A vision model."""

from __future__ import annotations

from typing import Any

from nbkit.backends.sources import Source
from nbkit.backends.vision import opening
from nbkit.backends.vision.options import InferOptions
from nbkit.backends.vision.runner import VisionRunner
from nbkit.core.config import ModelConfig, build
from nbkit.core.images import open_image
from nbkit.core.media import file_of
from nbkit.models.base import Model
from nbkit.models.signatures import takes_fields_of
from nbkit.results.vision import CVResults


class CVModel(Model[VisionRunner]):
    """A vision model, from `nbkit.load`. Any thread may call it."""

    def __init__(self, runner: VisionRunner, task: str, config: ModelConfig) -> None:
        super().__init__(runner)
        self.task = task
        """classify, detect, segment, ocr, embed-image or custom."""
        self._max_pixels = config.max_image_pixels

    @takes_fields_of(InferOptions)
    def infer(self, image: Any, **options: Any) -> CVResults:
        """What the model finds in one image, which is anything that `nbkit.open_image` takes.

        `top_k` keeps the surest results, and `threshold` those of at least that confidence.
        `segmentation` is "panoptic", "instance" or "semantic"; by default, the first of them that the model has.
        """
        runner, asked = self._open_runner(), build(InferOptions, None, options)
        asked.require_fit(self.task)
        upright = open_image(image, max_pixels=self._max_pixels)
        (found, rotation), profile = runner.infer(upright, asked)
        notes = () if found else (_nothing_found(asked.threshold_for(self.task)),)
        return CVResults(
            _found=tuple(found),
            task=self.task,
            image=upright,
            model=self.info,
            profile=profile,
            notes=notes,
            rotation=rotation,
            _source=file_of(image),
        )


def open_cv(task: str, source: Source, config: ModelConfig) -> CVModel:
    return CVModel(opening.open_transformers(task, source, config), task, config)


def open_sourceless_cv(task: str, given: Any, config: ModelConfig) -> CVModel:
    return CVModel((opening.open_ocr if task == "ocr" else opening.open_custom)(given, config), task, config)


def _nothing_found(threshold: float) -> str:
    return f"Nothing was found with a confidence of {threshold:g} or more." if threshold else "Nothing was found."
