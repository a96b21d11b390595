"""`%%generate --over FRAME`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbkit.core import interrupts, placeholders
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.tokens import StopReason
from nbkit.magics.cells import filled, take_images
from nbkit.models.llm import LLM
from nbkit.models.mapping.answering import Settings
from nbkit.models.mapping.mapper import Mapper, unanswered_frame
from nbkit.models.mapping.prompts import as_frame, shows_pictures
from nbkit.models.mapping.view import MapView
from nbkit.results.views.live import LiveOutput

_NOT_WITH_OVER = ("chat", "explore", "occlusion", "profile", "format", "by")


def over(
    model_for: Callable[[bool], LLM],
    template: str,
    options: Mapping[str, Any],
    defaults: GenerationConfig,
    output: LiveOutput,
    hints: Sequence[str],
    variables: dict[str, Any],
) -> None:
    """Run a cell on every row of a frame, and show the work. A column hides a variable of the same name.

    `model_for` is told whether the rows have images. The frame of answers is left in `_gen` and in `-o`'s variable,
    even after an interrupt.
    """
    options = dict(options)
    for name in _NOT_WITH_OVER:
        if options.pop(name, None):
            raise InputError(f"--{name} and --over do not go together. Leave one of them out.")
    frame = as_frame(_frame_named(typed := options.pop("over"), variables))
    variable, checkpoint = options.pop("output", None), options.pop("checkpoint", None)
    if variable == typed:
        raise InputError(f"-o {variable} would replace the frame with its answers. Choose another name.")
    columns, literal = [str(column) for column in frame.columns], bool(options.get("literal"))
    images = [image for word in options.pop("images", ()) for image in _images(word, columns, variables)]
    if not literal:
        _refuse_columns_in_system(options.get("system", ""), columns)
    filled("", options, variables)
    settings = Settings(options, defaults, preferred=True)

    def keep(answers: object) -> None:
        variables.update(dict.fromkeys(filter(None, ("_gen", variable)), answers))

    try:
        mapper = Mapper(
            model_for(bool(images) or (not literal and shows_pictures(frame, template))),
            frame,
            template,
            settings,
            images=images,
            variables=variables,
            literal=literal,
            checkpoint=checkpoint and placeholders.fill(checkpoint, variables),
        )
    except KeyboardInterrupt:
        keep(unanswered_frame(frame, settings))
        raise
    view, kept = MapView(mapper, hints), False
    try:
        with interrupts.held():
            try:
                mapper.run(view.ticker(output))
            finally:
                # A mistake that no row got past leaves the earlier answers where they are.
                if kept := bool(mapper.done) or mapper.ending in (StopReason.COMPLETED, StopReason.USER):
                    keep(mapper.result)
    finally:
        if kept:
            output.finish(view.ended(variable or "_gen"))


def _frame_named(typed: str, variables: Mapping[str, Any]) -> Any:
    pieces = placeholders.split(typed if typed.startswith("{{") else f"{{{{{typed}}}}}")
    if len(pieces) != 1 or isinstance(pieces[0], str):
        raise InputError(f"--over takes a variable, and nothing is evaluated. Put {typed} in one first.")
    if (name := pieces[0].name) not in variables:
        raise InputError(f"--over {name} names no variable.{did_you_mean(name, variables) or ' Define it first.'}")
    return pieces[0].value(variables)


def _images(word: str, columns: Sequence[str], variables: Mapping[str, Any]) -> list[Any]:
    """A column's name, with or without braces; or else images for every row."""
    name = word.removeprefix("{{").removesuffix("}}").strip()
    return [name] if name in columns else take_images({"images": [word]}, variables)


def _refuse_columns_in_system(system: str, columns: Sequence[str]) -> None:
    for piece in placeholders.split(system, columns):
        if not isinstance(piece, str) and piece.name in columns:
            raise InputError(
                f"--system is the same for every row, so it cannot hold {piece.text}. Put that in the body."
            )
