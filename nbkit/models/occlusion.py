"""Covering an image cell by cell, and scoring an answer about it again."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nbkit.core import checks, progress
from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.engines.engine_runner import EngineRunner
from nbkit.models.partial import keeping
from nbkit.models.stream import wait_for
from nbkit.models.window import require_completed
from nbkit.results.generation import Generation
from nbkit.results.occlusion import Occlusion, cell_box
from nbkit.results.profile import ProfilingData
from nbkit.views.live import LiveOutput
from nbkit.views.occlusion import occlusion_view

if TYPE_CHECKING:
    from PIL.Image import Image

GRID = 4
MAX_CELLS_A_SIDE = 16


def occlude(runner: EngineRunner, gen: Generation, grid: object, index: int, output: LiveOutput) -> Occlusion:
    """`output` shows the map as it fills in. It is finished only at an interrupt."""
    if not isinstance(gen, Generation):
        checks.refuse("gen", "a Generation", gen)
    if not gen.images or not gen.tokens:
        raise InputError(f"That generation has no {'answer' if gen.images else 'image'}. Ask about an image first.")
    picture = gen.images[checks.whole("image", index, 0, len(gen.images) - 1)]
    shape = _shape(grid, picture)
    cover, started = _median_colour(picture), time.perf_counter()

    def logprobs(image: Image) -> list[float]:
        job = runner.start_rescoring(gen, [*gen.images[:index], image, *gen.images[index + 1 :]])
        with progress.listening(lambda _: None):
            wait_for(job)
        require_completed(job)
        return [math.nan if token.logprob is None else token.logprob for token in job.tokens]

    drops = np.full((*shape, len(gen.tokens)), math.nan)
    result = Occlusion(image=picture, tokens=[token.text for token in gen.tokens], token_drops=drops, model=runner.info)

    def ended(reason: StopReason) -> Occlusion:
        profile = ProfilingData(total_time_s=time.perf_counter() - started, generated_tokens=0, stop_reason=reason)
        return replace(result, profile=profile)

    def show_if_interrupted(partial: Occlusion) -> None:
        if partial.profile and partial.profile.stop_reason is StopReason.USER:
            output.finish(occlusion_view(partial))

    with keeping(ended, show_if_interrupted) as kept:
        output.update(occlusion_view(result))
        uncovered = logprobs(picture)
        for cell in np.ndindex(shape):
            covered = picture.copy()
            covered.paste(cover, cell_box(picture.size, shape, *cell))
            drops[cell] = np.subtract(uncovered, logprobs(covered))
            output.update(occlusion_view(result))
    return kept.result


def _median_colour(picture: Image) -> tuple[int, ...]:
    """Any other colour would add an object to a plain picture, and the map would measure that object."""
    from PIL.ImageStat import Stat

    return tuple(Stat(picture).median)


def _shape(grid: object, picture: Image) -> tuple[int, int]:
    rows, columns = grid if isinstance(grid, (tuple, list)) and len(grid) == 2 else (grid, grid)
    rows = checks.whole("grid", rows, 1, min(MAX_CELLS_A_SIDE, picture.height))
    return rows, checks.whole("grid", columns, 1, min(MAX_CELLS_A_SIDE, picture.width))
