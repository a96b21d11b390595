"""A vision model."""

from __future__ import annotations

from typing import Any

from nbkit.core.config import ModelConfig
from nbkit.core.options import build
from nbkit.media.images import open_image
from nbkit.media.reading import file_of
from nbkit.models.base import Client, Model
from nbkit.models.signatures import takes_fields_of
from nbkit.results.vision import CVResults
from nbkit.tasks.vision.options import InferOptions
from nbkit.tasks.vision.runner import VisionRunner


class CVModel(Model[Client[VisionRunner]]):
    """A vision model, from `nbkit.load`: it classifies, detects, segments, reads or embeds one image at a time.

    The task follows from the model's files, or from `task=`. A function of yours that takes a PIL image also loads as
    one. Any thread may call it.

    Attributes:
        task: `"classify"`, `"detect"`, `"segment"`, `"ocr"`, `"embed-image"` or `"custom"`.
        info: The model's source, backend, precision and device.

    Examples:
        >>> classifier.task
        'classify'
        >>> shape = nbkit.load(lambda image: "wide" if image.width > image.height else "tall")
        >>> shape.task, shape.infer("cat.png")[0].label
        ('custom', 'wide')
    """

    def __init__(self, runner: VisionRunner, task: str, config: ModelConfig) -> None:
        super().__init__(Client(runner))
        self.task = task
        self._client.max_pixels = config.max_image_pixels

    @takes_fields_of(InferOptions)
    def infer(self, image: Any, **options: Any) -> CVResults:
        """Run the model on one image.

        The image is first turned upright by its EXIF data. Boxes and masks are in the pixels of the upright image.

        Args:
            image: Anything that `nbkit.open_image` takes, such as a path, a URL, bytes, a PIL image or an array.

        Returns:
            A sequence of `CVResult`, which a notebook draws on the image.

        Examples:
            >>> results = classifier.infer("cat.png", top_k=2)
            >>> len(results), results[0].label
            (2, 'Egyptian cat')
        """
        runner, asked = self._client.runner(), build(InferOptions, None, options)
        asked.require_fit(self.task)
        request = asked.request(self.task, open_image(image, max_pixels=self._client.max_pixels))
        (results, rotation, notes), profile = runner.infer(request)
        return CVResults(
            _found=tuple(results),
            task=self.task,
            image=request.image,
            model=self.info,
            profile=profile,
            notes=notes if results else (_nothing_found(request.threshold),),
            rotation=rotation,
            _source=file_of(image),
        )


def _nothing_found(threshold: float) -> str:
    return f"Nothing was found with a confidence of {threshold:g} or more." if threshold else "Nothing was found."
