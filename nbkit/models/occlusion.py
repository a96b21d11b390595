"""Covering an image cell by cell, and scoring an answer about it again."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.models.client import LLMClient
from nbkit.models.rescoring import Rescorer, filled, filling
from nbkit.results.generation import Generation
from nbkit.results.occlusion import Occlusion, cell_box
from nbkit.views.live import LiveOutput
from nbkit.views.occlusion import occlusion_view

if TYPE_CHECKING:
    from PIL.Image import Image

GRID = 4
MAX_CELLS_A_SIDE = 16


def occlude(client: LLMClient, gen: Generation, grid: object, index: int, output: LiveOutput) -> Occlusion:
    """`output` shows the map as it fills in. It is finished only at an interrupt."""
    runner, rescorer = client.engine_runner(), Rescorer(client, gen)
    if not gen.images:
        raise InputError("That generation has no image. Ask about an image first.")
    picture = gen.images[checks.whole("image", index, 0, len(gen.images) - 1)]
    shape, cover = _shape(grid, picture), _median_colour(picture)

    def logprobs(image: Image) -> NDArray[np.float64]:
        return rescorer.after_ids(runner.prompt_of(gen, [*gen.images[:index], image, *gen.images[index + 1 :]]))

    drops = np.full((*shape, len(rescorer.tokens)), math.nan)
    result = Occlusion(image=picture, tokens=rescorer.tokens, token_drops=drops, model=runner.info)
    with filling(result, output, lambda _: None) as kept:
        uncovered = logprobs(picture)
        for cell in np.ndindex(shape):
            covered = picture.copy()
            covered.paste(cover, cell_box(picture.size, shape, *cell))
            drops[cell] = uncovered - logprobs(covered)
            output.update(occlusion_view(result), filled("Covering the image", drops))
    return kept.result


def _median_colour(picture: Image) -> tuple[int, ...]:
    """Any other colour would add an object to a plain picture, and the map would measure that object."""
    from PIL.ImageStat import Stat

    return tuple(Stat(picture).median)


def _shape(grid: object, picture: Image) -> tuple[int, int]:
    rows, columns = grid if isinstance(grid, (tuple, list)) and len(grid) == 2 else (grid, grid)
    rows = checks.whole("grid", rows, 1, min(MAX_CELLS_A_SIDE, picture.height))
    return rows, checks.whole("grid", columns, 1, min(MAX_CELLS_A_SIDE, picture.width))
