"""The residual stream, as its length at each layer and token."""

from __future__ import annotations

import math

import numpy as np

from nbkit.results.activations import Activations
from nbkit.results.display import view_of
from nbkit.results.layered import Layers, Positions
from nbkit.views import grids, selection
from nbkit.views.grids import ABSENT, Cell, short_number
from nbkit.views.labels import place
from nbkit.views.markup import BLUE, View
from nbkit.views.scales import shade

_MOST_CELLS, _USUAL_TOKENS, _MOST_TOKENS = 4000, 32, 200


@view_of(Activations)
def activations_view(activations: Activations, *, layers: Layers = None, positions: Positions = None) -> View:
    chosen_rows, chosen_spans = selection.rows_of(activations, layers), selection.spans_of(activations, positions)

    def draw(cells: int) -> View:
        rows = selection.spread(chosen_rows, min(cells, 128))
        most = min(cells // len(rows), _USUAL_TOKENS if positions is None else _MOST_TOKENS)
        return _figure(activations, rows, selection.cut(activations, chosen_spans, positions, most))

    return selection.within_size(draw, _MOST_CELLS)


def _figure(activations: Activations, rows: list[int], spans: list[range]) -> View:
    layers = [activations.layers[row] for row in rows]
    norms = np.array([np.linalg.norm(activations.residual[rows, span.start].astype(float), axis=1) for span in spans])
    known = norms[np.isfinite(norms) & (norms > 0)]
    low = float(known.min()) if known.size else 1.0
    ratio = max(2.0, known.max(initial=0) / low)

    def length_shade(norm: float) -> str:
        return shade(BLUE, math.log(max(norm / low, 1), ratio))

    def cell(layer: int, norm: float) -> Cell:
        if not math.isfinite(norm):
            return grids.NO_CELL
        return Cell(short_number(norm), length_shade(norm), f"layer {layer}: {norm:.5g}")

    lines = [
        grids.token_row(activations, span, list(map(cell, layers, each)))
        for span, each in zip(spans, norms.tolist(), strict=True)
    ]
    ticks = [(short_number(norm), length_shade(norm)) for norm in np.geomspace(low, low * ratio, 5).tolist()]
    legend = grids.legend(grids.ramp("length", ticks), grids.key(ABSENT, "no value") * (not np.isfinite(norms).all()))
    finding = ""
    if known.size > 1:
        line, column = np.argwhere(norms == known.max())[0]
        finding = (
            f"Of the cells shown, the median is {short_number(float(np.median(known)))} and the longest is "
            f"{short_number(known.max())}, at {place(activations, spans[line])} after layer {layers[column]}."
        )
    about = (
        "Each cell is the length (Euclidean norm) of the residual stream after one layer, at one token, on a "
        f"logarithmic scale. The vectors are in .residual, of shape {activations.residual.shape}."
    )
    parts: list[grids.Part] = [grids.sentence(finding), grids.grid("token", "layer", layers, lines), legend]
    return grids.figure(activations, "Residual stream", parts, [about, selection.left_out(activations, rows, spans)])
