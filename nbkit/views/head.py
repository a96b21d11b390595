"""One attention head: over the text, and as its weights from token to token."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.tokens import Token
from nbkit.results.attention import Attention, heads_present
from nbkit.results.display import view_of
from nbkit.results.layered import Positions
from nbkit.views import grids, heatmap, selection
from nbkit.views.attention import FIRST_TOKEN, weight_ramps
from nbkit.views.grids import ABSENT, Cell, Row
from nbkit.views.labels import place, span_label
from nbkit.views.markup import BLUE, ORANGE, QUIET, View, block, escape
from nbkit.views.scales import shade

_MOST_CELLS = 4096
_MOST_LETTERS = 48  # of one token in the text
_TINTED, _NUMBERED = 0.002, 0.095


@view_of(Attention, "head")
def head_view(attention: Attention, *, layer: int, head: int, positions: Positions = None) -> View:
    row, name = selection.row_of(attention, layer), attention.model.name
    if not (count := int(heads_present(attention)[row].sum())):
        raise InputError(f"Layer {layer} of {name} has no attention heads, or their weights are NaN. Choose another.")
    weights = attention.weights[row, checks.whole(f"A head in layer {layer} of {name}", head, 0, count - 1)]
    chosen = selection.spans_of(attention, positions)

    def draw(cells: int) -> View:
        spans = selection.cut(attention, chosen, positions, math.isqrt(cells))
        targets = selection.merged(attention, range(spans[-1].stop))
        if hidden := len(targets) > max(math.isqrt(cells), len(spans) + 1):
            targets = spans if spans[0].start == 0 else [targets[0], *spans]
        answer = positions is None and attention.answer_start is not None
        absent = any(math.isnan(weights[span.start, 0]) for span in spans)
        parts: list[grids.Part] = [
            heatmap.stylesheet(),
            _over_text(attention, weights, spans if answer else spans[-1:], max(1, cells // 4)),
            _matrix(attention, weights, spans, targets, hidden),
            grids.legend(
                *weight_ramps(lambda weight, first: _tint(weight, FIRST_TOKEN if first else BLUE)),
                grids.key(_tint(0.5, ORANGE), "on the tokens left out") * hidden,
                grids.key(ABSENT, "no value") * absent,
            ),
        ]
        about = "Each row is one token’s attention, in percent. The columns are the positions that it can look at."
        about += " The second adds up all that are left out." * hidden
        rest = selection.left_out(attention, None, spans, f"head({layer}, {head}, ")
        return grids.figure(attention, f"Head {layer}.{head}", parts, [about, rest])

    return selection.within_size(draw, _MOST_CELLS)


def _tint(weight: float, colour: str) -> str:
    return shade(colour, math.sqrt(max(weight, 0)))


def _colour(target: range) -> str:
    return BLUE if target.start else FIRST_TOKEN


def _over_text(attention: Attention, weights: NDArray[np.float32], sources: list[range], most: int) -> View:
    """The last `most` tokens up to the last of `sources`, tinted by the mean weight that those give them."""
    if not (rows := [span.start for span in sources if not np.isnan(weights[span.start]).any()]):
        return View("", "")
    spans = selection.merged(attention, range(rows[-1] + 1))
    shares = np.add.reduceat(weights[rows, : rows[-1] + 1].mean(axis=0), [span.start for span in spans]).tolist()
    first, *others = sorted(range(len(spans)), key=lambda index: -shares[index])[:3]
    strongest = [first, *(index for index in others if shares[index] >= 0.01)]
    named = ", ".join(f"{shares[index]:.0%} to {place(attention, spans[index])}" for index in strongest)
    who = place(attention, range(rows[0], rows[0] + 1)) if len(rows) == 1 else "the answer’s tokens below, on average"
    finding = grids.sentence(f"From {who}, the attention goes {named}.")

    def token(span: range, share: float) -> str:
        text = attention.tokens[span.start] if len(span) == 1 else span_label(attention, span)
        text = text[:_MOST_LETTERS] + "…" * (len(text) > _MOST_LETTERS)
        style = _tint(share, _colour(span)) * (share >= _TINTED) + ";border-bottom:2px solid" * (span.start in rows)
        return heatmap.styled_span(Token(None, text, 0), style, f"{share:.1%} to {place(attention, span)}")

    text = "".join(map(token, spans[-most:], shares[-most:]))
    skipped = block(escape(f"[{spans[-most].start:,} earlier tokens]"), QUIET) if len(spans) > most else ""
    return View(finding.html + skipped + block(text, f"{heatmap.TEXT};margin-bottom:8px"), finding.text)


def _matrix(
    attention: Attention, weights: NDArray[np.float32], spans: list[range], targets: list[range], hidden: bool
) -> View:
    """A row for each of `spans` and a column for each of `targets`. If any are `hidden`, their sum comes second."""
    others = np.ones(len(attention.tokens), bool)
    others[[at for span in targets for at in span]] = False

    def cell(weight: float, target: str, colour: str) -> Cell:
        if math.isnan(weight):
            return grids.NO_CELL
        return Cell(f"{100 * weight:.0f}", _tint(weight, colour), f"{weight:.1%} to {target}", weight >= _NUMBERED)

    def line(span: range) -> Row:
        row = weights[span.start]
        # Some models read a prompt in both directions.
        seen = targets if (row[span.stop :] > 0).any() else [each for each in targets if each.start <= span.start]
        cells = [cell(float(row[each.start : each.stop].sum()), place(attention, each), _colour(each)) for each in seen]
        if hidden:
            at = int((rest := np.where(others, row, 0)).argmax())
            strongest = f", most to {place(attention, range(at, at + 1))}" * bool(rest[at] > 0)
            cells.insert(1, cell(float(rest.sum()), f"the tokens left out{strongest}", ORANGE))
        after = span_label(attention, span, 9) * (seen[-1] == span)
        return grids.token_row(attention, span, cells)._replace(after=after)

    columns: list[object] = [span.start for span in targets]
    columns[1:1] = ["…"] * hidden
    return grids.grid("from", "to", columns, list(map(line, spans)), square=True)
