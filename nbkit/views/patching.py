"""Activation patching, on a diverging scale: tokens by layers, or layers by heads."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from nbkit.core.errors import InputError
from nbkit.results.display import view_of
from nbkit.results.layered import Layers, Positions
from nbkit.results.patching import Patching, largest
from nbkit.views import grids, selection
from nbkit.views.grids import ABSENT, Cell, Row
from nbkit.views.labels import cited, place, token_label
from nbkit.views.markup import View
from nbkit.views.scales import diverging

_MOST_CELLS, _USUAL_TOKENS, _MOST_TOKENS = 5200, 48, 200
_LEAST_RANGE = 0.1  # so that a map of nothing but noise stays pale
_MARKED = 0.1  # of the range
_STRONGEST = "These are the {} with the strongest effects. "


@view_of(Patching)
def patching_view(patching: Patching, *, layers: Layers = None, positions: Positions = None) -> View:
    if patching.by == "head" and positions is not None:
        raise InputError("Each head was patched at all positions at once. Leave positions out.")
    chosen_rows, chosen_spans = selection.rows_of(patching, layers), selection.spans_of(patching, positions)
    top = max(_LEAST_RANGE, np.abs(patching.effects[np.isfinite(patching.effects)]).max(initial=0))

    def by_head(cells: int) -> View:
        heads = range(patching.effects.shape[1])
        rows = sorted(_strongest(patching.effects, chosen_rows, cells // len(heads)), key=patching.layers.__getitem__)
        lines = [Row(patching.layers[row], "", [_cell(patching, row, head, top) for head in heads]) for row in rows]
        about = "Each cell is a run of the corrupted text with one head’s output taken from the clean text’s run."
        about += _differences(patching)
        drawn = grids.grid("layer", "head", heads, lines)
        rest = _STRONGEST.format("layers") * (len(rows) < len(chosen_rows)) + selection.left_out(patching, rows, None)
        return _figure(patching, drawn, top, about, rest)

    def by_layer(cells: int) -> View:
        rows = selection.spread(chosen_rows, min(cells, 128))
        most = min(cells // len(rows), _USUAL_TOKENS if positions is None else _MOST_TOKENS)
        shown = sorted(_strongest(patching.effects[rows].T, [span.start for span in chosen_spans], most))
        lines = [_token_row(patching, at, [_cell(patching, row, at, top) for row in rows]) for at in shown]
        about = (
            "Each cell is a run of the corrupted text with the stream that enters one layer, at one token, taken from "
            "the clean text’s run. Where the texts differ, a row reads corrupted ← clean."
        )
        about += _differences(patching) * (len(shown) < len(patching.tokens))
        rest = selection.left_out(patching, rows, [range(at, at + 1) for at in shown])
        rest = _STRONGEST.format("tokens") * (len(shown) < len(chosen_spans)) + rest
        drawn = grids.grid("token", "layer", [patching.layers[row] for row in rows], lines)
        return _figure(patching, drawn, top, about, rest)

    return selection.within_size(by_head if patching.by == "head" else by_layer, _MOST_CELLS)


def _figure(patching: Patching, drawn: View, top: float, about: str, rest: str) -> View:
    answer, foil = cited(patching.answer), cited(patching.foil)
    ticks = [(_number(share * top), diverging(share)) for share in (-1, -0.5, 0, 0.5, 1)]
    missing = np.isnan(patching.effects)
    legend = grids.legend(
        grids.ramp("against the answer", ticks, "for it"),
        grids.key(ABSENT, "no such head" if patching.complete else "not reached") * bool(missing.any()),
    )
    scale = (
        f"The scale is the lead of {answer} over {foil}: 0 is the corrupted text’s ({_number(patching.corrupted_lead)} "
        f"logits), and 1 the clean text’s ({_number(patching.clean_lead)})."
    )
    partial = f"Incomplete: only {int((~missing).sum()):,} of {missing.size:,} cells have a value. "
    finding = grids.sentence(partial * (not patching.complete) + _finding(patching, top))
    title = f"Patching by {patching.by}: {answer} against {foil}"
    return grids.figure(patching, title, [finding, drawn, legend], [f"{about} {scale}", rest])


def _strongest(effects: NDArray[np.float64], indices: list[int], most: int) -> list[int]:
    """Among equals, the later ones."""
    peaks = np.nan_to_num(np.abs(effects)).max(axis=1)
    return sorted(indices, key=peaks.__getitem__)[-max(1, most) :]


def _finding(patching: Patching, top: float) -> str:
    def named(sign: int, most: int) -> str:
        signed = sign * np.nan_to_num(patching.effects)
        if patching.by == "layer":  # each token once, at its strongest layer
            signed = np.where(np.arange(len(signed))[:, None] == signed.argmax(axis=0), signed, 0)
        cells = [cell for cell in largest(signed, most) if signed[cell] >= _MARKED * top]
        return ", ".join(_piece(patching, *cell) for cell in cells)

    restoring, opposing = named(1, 5 if patching.by == "head" else 3), named(-1, 2)
    nothing = f"No single piece {'' if patching.complete else 'so far '}restores much of the answer."
    found = f"Restoring most: {restoring}." if restoring else nothing
    return found + f" Working against it: {opposing}." * bool(opposing)


def _piece(patching: Patching, row: int, column: int) -> str:
    """A head; or a token, with the layers around `row` in which it keeps half of its effect."""
    peak = patching.effects[row, column]
    if patching.by == "head":
        return f"{patching.layers[row]}.{column} ({_number(peak)})"
    strong = {
        layer for layer, each in zip(patching.layers, patching.effects[:, column], strict=True) if each / peak >= 0.5
    }
    first = last = patching.layers[row]
    while first - 1 in strong:
        first -= 1
    while last + 1 in strong:
        last += 1
    layers = f"layer {first} (" if first == last else f"layers {first} to {last} (up to "
    return f"{place(patching, range(column, column + 1))} in {layers}{_number(peak)})"


def _differences(patching: Patching) -> str:
    pairs = enumerate(zip(patching.tokens, patching.clean_tokens, strict=True))
    differing = [(at, clean) for at, (corrupted, clean) in pairs if corrupted != clean]
    swaps = [f"{place(patching, range(at, at + 1))} for {cited(clean)}" for at, clean in differing[:3]]
    more = f", and differs at {len(differing) - 3:,} more positions" * (len(differing) > 3)
    return f" The corrupted text has {', '.join(swaps)}{more}." * bool(swaps)


def _token_row(patching: Patching, at: int, cells: list[Cell]) -> Row:
    corrupted, clean = patching.tokens[at], patching.clean_tokens[at]
    if corrupted == clean:
        return grids.token_row(patching, range(at, at + 1), cells)
    return Row(at, f"{token_label(corrupted, 9)} ← {token_label(clean, 9)}", cells, bold=True)


def _cell(patching: Patching, row: int, column: int, top: float) -> Cell:
    if not math.isfinite(effect := float(patching.effects[row, column])):
        return grids.NO_CELL
    where = f"{patching.layers[row]}.{column}" if patching.by == "head" else f"layer {patching.layers[row]}"
    return Cell(_number(effect), diverging(effect / top), f"{where}: {effect:.3f}", abs(effect) >= _MARKED * top)


def _number(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}"
