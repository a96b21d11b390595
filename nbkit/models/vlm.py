"""A language model that takes images."""

from __future__ import annotations

from nbkit.backends.runner import Runner
from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError
from nbkit.models.llm import LLM
from nbkit.models.occluding import GRID, occlude
from nbkit.results.generation import Generation
from nbkit.results.occlusion import Occlusion
from nbkit.results.views.live import LiveOutput


class VLM(LLM):
    """An `LLM` whose prompts may hold images."""

    def occlusion(self, gen: Generation, *, grid: int | tuple[int, int] = GRID, image: int = 0) -> Occlusion:
        """Where in `gen.images[image]` the answer came from: cover each cell of a grid, and score the answer again.

        `grid` is the cells a side, or (rows, columns). After an interrupt, the map so far stays on the page.
        """
        output = LiveOutput()
        try:
            return occlude(self._engine_runner(), gen, grid, image, output)
        finally:
            output.finish(None)


def language_model(runner: Runner, task: str | None, config: ModelConfig) -> LLM:
    """An `LLM`, or a `VLM` if it takes images. Where only trying will tell, `task` decides."""
    sees = runner.capabilities.images
    model = VLM(runner) if sees or task == "vlm" else LLM(runner)
    model._max_pixels = config.max_image_pixels
    if task == "vlm" and sees is False:
        model.close()
        raise LoadError(
            f"{model.info.name} takes no images on {model.info.backend}. Leave out task, or choose another model or "
            "backend. A GGUF file needs its mmproj file, as projector."
        )
    return model
