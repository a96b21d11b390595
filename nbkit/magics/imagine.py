"""`%%generate --image X --imagine`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from nbkit.core.errors import InputError
from nbkit.magics.cell import Cell
from nbkit.media.images import open_image
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.simit import SIMIT, SIMITConfig
from nbkit.simit.method import answer_live
from nbkit.simit.view import ResultView

_USUAL = SIMITConfig(time_limit_s=120)  # on a CPU, spending every attempt could take many minutes


def imagine(cell: Cell) -> None:
    """Run SIMIT on a cell, and show the work.

    The result is left in `_simit` and in `-o`'s variable, and the answer that stands in `_gen`.
    """
    body, images = cell.prompt(), cell.images()
    if not images and isinstance(body, str):
        raise InputError("--imagine needs a picture to ask about. Add one with --image.")
    cell.take("imagine")
    cell.refuse_with("imagine", ("chat", "explore", "occlusion", "lens", "over", "raw", "format", "profile"))
    parts = [body] if isinstance(body, str) else body
    if not any(isinstance(part, str) and part.strip() for part in parts):
        raise InputError("--imagine needs a question. Write it under the first line.")
    vlm = cell.language_model(sees=True)
    cell.notebook.report_left_out(vlm, cell.notebook.defaults_for(cell.options), "--imagine does not use")
    prompt = [*(open_image(image, max_pixels=client_of(vlm).max_pixels) for image in images), *parts]
    simit = _simit(vlm, cell.take("imagine_with"), cell.variables)
    view = ResultView(cell.take("by", "probability"), cell.hints)
    try:
        answer_live(simit, prompt, cell.options, lambda result: cell.output.update(view.of(result)))
    finally:
        if simit.last and (result := simit.last[0]).first:
            cell.keep("_simit", result)
            cell.variables["_gen"] = result.generation
            cell.show(view.of(result))


def _simit(vlm: LLM, name: Any, variables: Mapping[str, Any]) -> SIMIT:
    if name is None:
        return SIMIT(vlm, _USUAL)
    given = variables.get(name, name) if isinstance(name, str) else name
    if isinstance(given, (str, os.PathLike)):
        given = SIMITConfig.load(given)
    if isinstance(given, SIMIT):
        return SIMIT(vlm, given.config, image_generator=given.image_generator)
    if not isinstance(given, SIMITConfig):
        raise InputError(
            f"That {type(given).__name__} is not a SIMITConfig or a SIMIT. "
            "Give --imagine-with one of those, or a saved config."
        )
    return SIMIT(vlm, given)
