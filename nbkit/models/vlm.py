"""A language model that takes images."""

from __future__ import annotations

from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError
from nbkit.engines.runner import Runner
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.models.occlusion import GRID, occlude
from nbkit.results.generation import Generation
from nbkit.results.occlusion import Occlusion
from nbkit.views.live import LiveOutput


class VLM(LLM):
    """An `LLM` whose prompts may hold images, from `nbkit.load(task="vlm")`.

    Pass images as `images=`, or between the texts of a prompt that is a list.

    Examples:
        >>> gen = vlm.generate("What animal is this?", images="cat.png", detail="low", temperature=0, max_tokens=8)
        >>> "cat" in gen.text.lower()
        True
    """

    def occlusion(self, gen: Generation, *, grid: int | tuple[int, int] = GRID, image: int = 0) -> Occlusion:
        """Map where in an image an answer came from: cover each cell of a grid, and score the same answer again.

        Each cell costs one encoding of the image. It needs an in-process engine. After an interrupt, the map so far
        stays on the page.

        Args:
            gen: An answer of this model's to a prompt with images.
            grid: The cells a side, or (rows, columns), up to 16.
            image: Which of `gen.images` to cover, from 0.

        Returns:
            The logprob that the answer loses, in nats: `drops` (rows, columns), `token_drops` (rows, columns, tokens).

        Examples:
            >>> gen = vlm.generate("What is this?", images="cat.png", detail="low", temperature=0, max_tokens=2)
            >>> vlm.occlusion(gen, grid=(1, 2)).token_drops.shape
            (1, 2, 2)
        """
        output = LiveOutput()
        try:
            return occlude(self._client, gen, grid, image, output)
        finally:
            output.finish(None)


def language_model(runner: Runner, task: str | None, config: ModelConfig) -> LLM:
    """An `LLM`, or a `VLM` if it takes images. Where only trying will tell, `task` decides."""
    sees = runner.capabilities.images
    model = VLM(runner) if sees or task == "vlm" else LLM(runner)
    client_of(model).max_pixels = config.max_image_pixels
    if task == "vlm" and sees is False:
        model.close()
        raise LoadError(
            f"{model.info.name} takes no images on {model.info.backend}. Leave out task, or choose another model or "
            "backend. A GGUF file needs its mmproj file, as projector."
        )
    return model
