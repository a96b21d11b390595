"""`%%generate --image X --imagine`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from nbkit.core.errors import InputError
from nbkit.core.images import open_image
from nbkit.models.llm import LLM
from nbkit.results.views.live import LiveOutput
from nbkit.simit import SIMIT, SIMITConfig
from nbkit.simit.view import ResultView

_NOT_WITH_IMAGINE = {
    "chat": "--chat",
    "explore": "--explore",
    "occlusion": "--occlusion",
    "over": "--over",
    "raw": "--raw",
    "format": "--format",
    "profile": "--profile",
}
_USUAL = SIMITConfig(time_limit_s=120)  # on a CPU, spending every attempt could take many minutes


def imagine(
    vlm: LLM,
    parts: str | Sequence[Any],
    options: Mapping[str, Any],
    output: LiveOutput,
    hints: Sequence[str],
    variables: dict[str, Any],
) -> None:
    """Run SIMIT on a cell, and show the work. `options` are as parsed, and any `images` go before the `parts`.

    The result is left in `_simit` and in `-o`'s variable, and the answer that stands in `_gen`.
    """
    options = {name: value for name, value in options.items() if name != "imagine"}
    for name, flag in _NOT_WITH_IMAGINE.items():
        if options.pop(name, None):
            raise InputError(f"{flag} and --imagine do not go together. Leave one of them out.")
    images = [open_image(image, max_pixels=vlm._max_pixels) for image in options.pop("images", ())]
    prompt = [*images, *([parts] if isinstance(parts, str) else parts)]
    if not any(isinstance(part, str) and part.strip() for part in prompt):
        raise InputError("--imagine needs a question. Write it under the first line.")
    simit = _simit(vlm, options.pop("imagine_with", None), variables)
    view, variable = ResultView(options.pop("by", "probability"), hints), options.pop("output", None)
    try:
        simit._run([prompt], simit.config, options, show=lambda result: output.update(view.of(result)))
    finally:
        if simit.last and (result := simit.last[0]).first:
            variables.update(dict.fromkeys(filter(None, ("_simit", variable)), result), _gen=result.generation)
            output.finish(view.of(result))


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
