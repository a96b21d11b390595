"""`%%inspect`, and the lens under `%%generate`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from IPython.display import display

from nbkit.core import checks, placeholders, progress
from nbkit.core.errors import InputError
from nbkit.magics.arguments import Bare, Command, Flag
from nbkit.magics.cell import Cell
from nbkit.magics.flags import LENS_FLAGS, LITERAL, STEER_FLAGS, variable_name
from nbkit.models.base import client_of
from nbkit.models.client import LLMClient
from nbkit.models.inside.inspector import Inspector
from nbkit.models.inside.lens import read_lens
from nbkit.models.inside.steering import checked_heads
from nbkit.results.generation import Generation
from nbkit.views import markup
from nbkit.views.attention import attention_view
from nbkit.views.head import head_view
from nbkit.views.lens import lens_view
from nbkit.views.live import LiveOutput
from nbkit.views.markup import View, quoted, visible


def _head(text: str) -> tuple[int, int]:
    if not (parts := re.fullmatch(r"(\d{1,9})\.(\d{1,9})", text)):
        checks.refuse("--head", "a layer and a head with a dot between them, such as 5.1", text)
    return int(parts[1]), int(parts[2])


INSPECT = Command(
    "%%inspect",
    "[MODEL] [options]",
    [
        Flag("-o --output NAME", "Store the `Lens` in this variable, or with no lens the `Attention`.", variable_name),
        Flag("--lens", "Show what the model would say after each layer. It is the default."),
        Flag("--attention", "Show where every head looks."),
        Flag("--head LAYER.HEAD", "Show one head over the text, as in `5.1`. Repeatable.", _head, repeats=True),
        *LENS_FLAGS,
        *STEER_FLAGS,
        LITERAL,
    ],
)


def inspect(cell: Cell) -> None:
    """Look inside a model as it reads the cell's text: the logit lens, attention, or both.

    MODEL is a variable or a source; without it the current model is used, or else the default one.
    The body is literal text with no chat template, in which only {{name}}, {{name.attr}} and {{name["key"]}} are filled
    in. Alone in the body, a variable may hold a Generation, chat messages or token ids.
    The results are also in _lens and _attention. Layers and heads count from 0.
    """
    text, track, overview, heads = _text(cell), cell.take("track"), cell.take("attention"), cell.take("head", [])
    attending = overview or heads
    lensing = cell.take("lens") or track is not None or not attending
    if (ranges := cell.take("layers")) and not (lensing or overview):
        raise InputError("--head names its own layer. Leave out --layers, or add --lens or --attention.")
    with cell.replacing("_lens" if lensing else None, "_attention" if attending else None) as begin:
        model = cell.language_model(sees=isinstance(text, Generation) and bool(text.images))
        inspector = Inspector(client_of(model))
        read, layers = inspector.read(text), _layers(inspector, ranges)
        tracked = _tracked(inspector, track, cell.hints)
        views: list[View] = []
        with cell.output.showing_progress(cell.hints):
            progress.report(progress.Progress(f"Looking inside {model.info.label}"))
            if attending:  # first, since it is the likelier to be refused for its size
                checked_heads(inspector, heads)
                needed = dict.fromkeys([*(layers if overview else ()), *(layer for layer, _ in heads)])
                attention = model.attention(text, needed)
                begin()
                cell.variables["_attention"] = attention
                views += [attention_view(attention, layers=layers)] if overview else []
                views += [head_view(attention, layer=layer, head=head) for layer, head in dict.fromkeys(heads)]
            if lensing:
                cell.keep("_lens", lens := read_lens(inspector, read, layers, tracked))
                views.insert(0, lens_view(lens))
            else:
                cell.keep("_attention", attention)
    cell.show(_under(cell.hints, views[0]))
    display(*views[1:])


def answer_lens(
    cell: Cell, client: LLMClient, track: object, ranges: list[range] | None
) -> Callable[[Generation], None]:
    """Refuse now what cannot be done, and return what shows the lens once there is an answer."""
    inspector, hints = Inspector(client), list[str]()
    layers, tracked = _layers(inspector, ranges), _tracked(inspector, track, hints)

    def show(answer: Generation) -> None:
        read, output = inspector.read(answer, "The answer with its prompt"), LiveOutput()
        first = len(read.ids) - len(answer.tokens) - 1  # where the answer's first token was chosen
        try:
            with output.showing_progress():
                progress.report(progress.Progress("Reading the answer through the lens"))
                cell.variables["_lens"] = lens = read_lens(inspector, read, layers, tracked, first)
            output.finish(_under(hints, lens_view(lens)))
        finally:
            output.finish(None)

    return show


def _text(cell: Cell) -> Any:
    """Blank lines at the end of a cell are not meant as tokens, and the last token is the one that matters most."""
    cell.body = cell.body.rstrip("\n")
    whole = None if cell.literal else placeholders.whole(cell.body)
    if whole and isinstance(value := whole.value(cell.variables), (Generation, list)):
        return value
    if not (text := cell.prompt(text_only=True)):
        raise InputError("%%inspect has no text. Write it under the first line.")
    return text


def _layers(inspector: Inspector, ranges: list[range] | None) -> tuple[int, ...]:
    return inspector.layers(ranges and chain(*ranges))


def _tracked(inspector: Inspector, token: object, hints: list[str]) -> int | None:
    """A line cannot show a leading space without quotes, and a word in mid-sentence has one."""
    if isinstance(token, Bare) and token[:1].isalnum():
        alone, spaced = (inspector.runner.encoder.continuation(each) for each in (token, f" {token}"))
        if len(spaced) == 1:
            if len(alone) == 1 and alone != spaced:
                hints.append(f'This tracks {quoted(f" {token}")}. Without the space, it is --track "{token}".')
            return spaced[0]
        token = token if len(alone) == 1 else f" {token}"
    return None if token is None else inspector.one_token("--track", token)


def _under(hints: Sequence[str], view: View) -> View:
    return (
        View(markup.card(markup.notes(hints)) + view.html, "\n".join([*map(visible, hints), view.text]))
        if hints
        else view
    )
