"""Which layers and tokens a view of a model's inside shows, so that it stays within its size."""

from __future__ import annotations

import json
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.results.layered import MEDIA, Layered
from nbkit.views.markup import View, counted

MOST_BYTES = 500_000
_T = TypeVar("_T")


def within_size(draw: Callable[[int], View], cells: int) -> View:
    """Draw with at most `cells` cells, or with fewer if long tokens make that too large for a notebook's file."""
    while len(json.dumps((view := draw(cells))._repr_mimebundle_())) > MOST_BYTES and cells > 1:
        cells = cells * 2 // 3
    return view


def row_of(result: Layered, layer: object) -> int:
    """The index along the first axis that holds this layer of the model."""
    if (number := checks.whole("A layer", layer, 0)) not in result.layers:
        raise InputError(
            f"This {type(result).__name__} has no layer {number}, only {listed(sorted(result.layers))}. "
            "Choose among those, or read the text again with other layers=."
        )
    return result.layers.index(number)


def rows_of(result: Layered, layers: object) -> list[int]:
    """The indices of the chosen layers, from the model's first to its last."""
    chosen = result.layers if layers is None else _several("layers", "a layer's number, or a list of them", layers)
    return sorted({row_of(result, layer) for layer in chosen}, key=result.layers.__getitem__)


def position_of(result: Layered, position: object) -> int:
    count = len(result.tokens)
    return checks.whole(f"A position among {counted(count, 'token')}", position, -count, count - 1) % count


def spans_of(result: Layered, positions: object, lead: int = 0) -> list[range]:
    """The chosen positions, in order: a span for each token, and one for all of an image or a sound.

    By default they are the whole text, or a generation's answer with the `lead` tokens before it.
    """
    every = range(len(result.tokens))
    if positions is None:
        return merged(result, every[min(max(0, (result.answer_start or 0) - lead), every[-1]) :])
    wanted = "a position, a list of them, or a slice such as slice(10, 30)"
    if isinstance(positions, slice):
        try:
            chosen = every[positions]
        except (TypeError, ValueError):
            checks.refuse("positions", wanted, positions)
        if not chosen:
            raise InputError(f"positions selects no token. Choose from 0 to {every[-1]:,}.")
        return merged(result, sorted(chosen))
    return merged(result, sorted({position_of(result, each) for each in _several("positions", wanted, positions)}))


def merged(result: Layered, positions: Iterable[int]) -> list[range]:
    spans: list[range] = []
    for at in positions:
        if spans and spans[-1].stop == at and result.tokens[at] == result.tokens[at - 1] == MEDIA:
            spans[-1] = range(spans[-1].start, at + 1)
        else:
            spans.append(range(at, at + 1))
    return spans


def cut(result: Layered, spans: list[range], positions: object, most: int) -> list[range]:
    """The start of an answer or of the user's choice; and of any other text the end, which leads to its prediction."""
    most = max(1, most)
    return spans[-most:] if positions is None and result.answer_start is None else spans[:most]


def spread(items: Sequence[_T], most: int) -> list[_T]:
    """At most `most` of them, at equal steps back from the last."""
    step = -(-len(items) // max(1, most)) or 1
    return list(items[::-step][::-1])


def left_out(result: Layered, rows: Sequence[int] | None, spans: Sequence[range] | None, call: str = "show(") -> str:
    """What is shown, if that is not all, and how to see the rest. `call` is the start of the call that does so."""
    shown, keywords = [], []
    if rows is not None and len(rows) < len(result.layers):
        shown.append(f"{len(rows)} of {len(result.layers)} layers")
        keywords.append("layers=[…]")
    if spans is not None and (count := sum(map(len, spans))) < len(result.tokens):
        first, last = spans[0][0], spans[-1][-1]
        where = f" (position {first})" if count == 1 else f" (positions {first} to {last})"
        shown.append(f"{count:,} of {len(result.tokens):,} tokens" + where * (count == last + 1 - first))
        keywords.append("positions=slice(start, stop)")
    return f"Showing {' and '.join(shown)}. For others, use .{call}{', '.join(keywords)})." if shown else ""


def listed(layers: Sequence[int]) -> str:
    """Rising numbers, in words."""
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"{layers[0]} to {layers[-1]}"
    return ", ".join(map(str, layers))


def _several(name: str, wanted: str, value: object) -> Iterable[object]:
    if isinstance(value, numbers.Integral):
        return [value]
    if isinstance(value, (str, bytes)) or not isinstance(value, Iterable) or not (items := list(value)):
        checks.refuse(name, wanted, value)
    return items
