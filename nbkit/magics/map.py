"""`%%generate --over FRAME`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nbkit.core import interrupts, placeholders
from nbkit.core.errors import InputError
from nbkit.core.tables.kinds import table_of
from nbkit.core.tokens import StopReason
from nbkit.magics.cell import Cell
from nbkit.magics.samples import sampling_config
from nbkit.magics.settings import CONFIGURABLE
from nbkit.magics.variables import images_named, value_named
from nbkit.models.base import client_of
from nbkit.models.mapping.prompts import shows_pictures
from nbkit.models.mapping.run import MapRun, unanswered_frame
from nbkit.models.mapping.voting import Voting


def over(cell: Cell) -> None:
    """Run a cell on every row of a frame, and show the work. A column hides a variable of the same name.

    The frame of answers is left in `_gen` and in `-o`'s variable, even after an interrupt.
    """
    variables = cell.variables
    cell.refuse_with("over", ("chat", "explore", "occlusion", "lens", "profile", "format", "by"))
    frame, checkpoint = table_of(value_named("--over", typed := cell.take("over"), variables)), cell.take("checkpoint")
    if cell.variable == typed:
        raise InputError(f"-o {typed} would replace the frame with its answers. Choose another name.")
    columns = frame.names
    images = [image for word in cell.take("images", ()) for image in images_meant(word, columns, variables)]
    if not cell.literal:
        refuse_columns_in_system(cell.options.get("system", ""), columns)
    cell.fill_options()
    if samples := cell.take("samples"):
        config = sampling_config(cell)
    else:  # a temperature that was set for prose would fill a schema's fields at random
        config = cell.config(CONFIGURABLE.keys() - {"temperature"} if "schema" in cell.options else CONFIGURABLE)
    voting = Voting.of(samples, None, config)
    try:
        model = cell.language_model(sees=bool(images) or (not cell.literal and shows_pictures(frame, cell.body)))
        run = MapRun(
            client_of(model),
            frame,
            cell.body,
            cell.fitted(config, model),
            cell.options,
            images=images,
            variables=variables,
            literal=cell.literal,
            checkpoint=checkpoint and placeholders.fill(checkpoint, variables),
            voting=voting,
        )
    except KeyboardInterrupt:
        cell.keep("_gen", unanswered_frame(frame, config, voting))
        raise
    view, kept = run.view(cell.hints), False
    try:
        with interrupts.held():
            try:
                run.run(view.ticker(cell.output))
            finally:
                # A mistake that no row got past leaves the earlier answers where they are.
                if kept := bool(run.progress.done) or run.progress.ending in (StopReason.COMPLETED, StopReason.USER):
                    cell.keep("_gen", run.answers)
    finally:
        if kept:
            cell.show(view.ended(cell.variable or "_gen"))


def images_meant(word: str, columns: Sequence[str], variables: Mapping[str, Any]) -> list[Any]:
    """A column's name, with or without braces; or else images for every row."""
    name = word.removeprefix("{{").removesuffix("}}").strip()
    return [name] if name in columns else images_named(word, variables)


def refuse_columns_in_system(system: str, columns: Sequence[str]) -> None:
    for piece in placeholders.split(system, columns):
        if not isinstance(piece, str) and piece.name in columns:
            raise InputError(
                f"--system is the same for every row, so it cannot hold {piece.text}. Put that in the body."
            )
