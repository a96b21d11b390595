"""The logit lens: a grid of layers by tokens with each cell's likeliest token, and one prediction by layer."""

from __future__ import annotations

import math
from statistics import median_low
from typing import Any

import numpy as np

from nbkit.results.display import view_of
from nbkit.results.layered import Layers, Positions
from nbkit.results.lens import Lens
from nbkit.views import grids, heatmap, markup, plots, selection
from nbkit.views.grids import ABSENT, LABEL, NO_CELL, Cell
from nbkit.views.labels import cited, place, span_label, token_label
from nbkit.views.markup import BLUE, GREY, ORANGE, View, attribute, block, escape
from nbkit.views.report_parts import heading, quiet
from nbkit.views.scales import percent, shade

_MOST_CELLS, _USUAL_LAYERS, _USUAL_TOKENS = 1200, 48, 32
_LETTERS, _LINE_PX, _AXIS_PX = 10, 18, 56
_FAR_RANK = 1000
_RIVALS = [(BLUE, "solid"), (BLUE, "dash"), (GREY, "solid"), (GREY, "dash")]


@view_of(Lens)
def lens_view(lens: Lens, *, layers: Layers = None, positions: Positions = None) -> View:
    chosen_rows, chosen_spans = selection.rows_of(lens, layers), selection.spans_of(lens, positions, lead=1)

    def draw(cells: int) -> View:
        rows = selection.spread(chosen_rows, min(cells, _USUAL_LAYERS) if layers is None else cells)
        fitting = cells // len(rows)
        spans = selection.cut(
            lens, chosen_spans, positions, min(fitting, _USUAL_TOKENS) if positions is None else fitting
        )
        answer = positions is None and lens.answer_start is not None and lens.track is None and len(chosen_spans) > 1
        return _figure(lens, rows, spans, _about_answer(lens, chosen_spans) if answer else _finding(lens, spans[-1]))

    return selection.within_size(draw, _MOST_CELLS)


def _figure(lens: Lens, rows: list[int], spans: list[range], finding: str) -> View:
    shares = (0.1, 0.5, 1)
    legend = grids.legend(
        grids.ramp("probability", [(f"{share:.0%}", _tint(share, False)) for share in shares]),
        grids.ramp("if it is the target", [(f"<b>{share:.0%}</b>", _tint(share, True)) for share in shares]),
        grids.key(ABSENT, "no value") * any(not lens.ranks[rows, span.start].all() for span in spans),
    )
    ranks = _ranks(lens, rows, spans)
    if lens.track is None:
        target = "the token that comes next, or where none does, the model’s own likeliest"
        ranks = View(markup.fold("The target’s rank in each layer", ranks.html, "margin-top:6px"), "")
    else:
        target, title = cited(lens.track), f"The rank of {cited(lens.track)} in each layer"
        ranks = View(heading(escape(title)) + ranks.html, f"{title}\n{ranks.text}")
    about = (
        "Each cell of the lens is the likeliest next token if the model stopped after that layer. "
        f"The target is {target}. The last row is its probability after layer {lens.layers[rows[-1]]}."
    )
    parts: list[grids.Part] = [
        heatmap.stylesheet(),
        grids.sentence(finding),
        _grid(lens, rows, spans),
        legend,
        ranks,
    ]
    return grids.figure(lens, "Logit lens", parts, [about, selection.left_out(lens, rows, spans)])


def _finding(lens: Lens, span: range) -> str:
    """About every layer of the result, whether it is shown or not."""
    rows, at = selection.rows_of(lens, None), span.start
    ranks, last = lens.ranks[rows, at], lens.layers[rows[-1]]
    if not ranks.all():
        return ""
    start, chance = f"After {place(lens, span)}, {cited(lens.targets[at])}", percent(lens.logprobs[rows[-1], at])
    if ranks[-1] > 1:
        top = cited(lens.top_tokens[rows[-1], at, 0])
        return f"{start} has rank {ranks[-1]:,} and {chance} at layer {last}, where the likeliest is {top}."
    if (since := _settled(lens, rows, at)) == last:
        return f"{start} is the likeliest token at layer {last}, with {chance}."
    found = f"{start} is the likeliest token from layer {since} on, and has {chance} at layer {last}."
    return found + _unread(lens, since)


def _about_answer(lens: Lens, spans: list[range]) -> str:
    rows, predicting = selection.rows_of(lens, None), [span.start for span in spans[:-1]]
    if len(predicting) == 1:
        return _finding(lens, spans[0])
    settled = [_settled(lens, rows, at) for at in predicting if lens.ranks[rows[-1], at] == 1]
    last = lens.layers[rows[-1]]
    found = f"At layer {last}, {len(settled):,} of the answer’s {len(predicting):,} tokens are the likeliest"
    if not settled:
        return f"{found}."
    if len(settled) == 1:
        return f"{found.replace(' are ', ' is ')}, from layer {settled[0]} on.{_unread(lens, settled[0])}"
    return f"{found}, and half of those are so from layer {(since := median_low(settled))} on.{_unread(lens, since)}"


def _unread(lens: Lens, since: int) -> str:
    """To say from which layer on something holds takes all of those, and the one before."""
    if set(range(max(0, since - 1), max(lens.layers))) <= set(lens.layers):
        return ""
    return " This counts only the layers that were read."


def _settled(lens: Lens, rows: list[int], at: int) -> int:
    """The layer from which on the target is the likeliest token, given that it is so in the last of `rows`."""
    return lens.layers[rows[int(np.flatnonzero(lens.ranks[rows, at] > 1).max(initial=-1)) + 1]]


def _tint(probability: float, is_target: bool) -> str:
    return shade(ORANGE, 0.15 + 0.85 * probability) if is_target else shade(BLUE, 0.7 * probability)


def _grid(lens: Lens, rows: list[int], spans: list[range]) -> View:
    """A column for each token. Columns wrap like words, beside an axis that repeats as often as they may need."""
    axis = ["", "token", f"layer {lens.layers[rows[0]]}", *(str(lens.layers[row]) for row in rows[1:]), "target", ""]
    height = f"height:{_LINE_PX * len(axis) + 6}px"
    box = f"display:inline-block;vertical-align:top;white-space:pre;margin-right:1px;{height}"
    html, plain = "", []
    for span in spans:
        at = span.start
        known = bool(lens.ranks[rows[-1], at])
        token, target = span_label(lens, span, _LETTERS), token_label(lens.targets[at], _LETTERS) if known else "–"
        chance = percent(lens.logprobs[rows[-1], at]) if known else " "
        tops = [token_label(lens.top_tokens[row, at, 0], _LETTERS) if lens.ranks[row, at] else "–" for row in rows]
        lines = [
            _line(quiet(str(at))),
            _line(f"<b>{escape(token)}</b>", details=span_label(lens, span, 60)),
            *(_top(lens, row, span, top) for row, top in zip(rows, tops, strict=True)),
            _line(f"<b>{escape(target)}</b>", details=token_label(lens.targets[at], 60) * known),
            _line(quiet(escape(chance))),
        ]
        html += f"<span style='{box}'>{''.join(lines)}</span>"
        plain.append([str(at), token, *tops, target, chance])
    labels = "".join([f"<span style='display:block;{height}'>", "\n".join(axis), "</span>"]) * len(spans)
    beside = f"position:absolute;left:0;top:0;width:{_AXIS_PX - 6}px;text-align:right;white-space:pre;opacity:.72"
    frame = f"position:relative;overflow:hidden;padding-left:{_AXIS_PX}px;white-space:normal;text-wrap:balance"
    drawn = f"<span style='display:block;{frame}'><span style='{beside}'>{labels}</span>{html}</span>"
    style = f"{LABEL};font-size:10.5px;line-height:{_LINE_PX}px"
    return grids.with_plain_form(block(drawn, style), grids.banded(axis, plain))


def _line(html: str, style: str = "", details: str = "") -> str:
    start = f"<span style='display:block;padding:0 4px;border-radius:0;{style}'"
    return f"{start} title={attribute(details)}>{html}<i title></i></span>" if details else f"{start}>{html}</span>"


def _top(lens: Lens, row: int, span: range, label: str) -> str:
    cell = row, span.start
    if not (rank := int(lens.ranks[cell])):
        return _line(" ", f"height:{_LINE_PX - 1}px;{ABSENT}")
    tops = zip(lens.top_logprobs[cell].tolist(), lens.top_tokens[cell], strict=True)
    details = [f"layer {lens.layers[row]}, entropy {lens.entropy[cell]:.2f}"]
    details += [f"{percent(logprob)}\t{token_label(text)}" for logprob, text in tops]
    details.append(f"target: {percent(lens.logprobs[cell])}, rank {rank:,}")
    style = _tint(math.exp(lens.top_logprobs[cell][0]), rank == 1)
    return _line(f"<b>{escape(label)}</b>" if rank == 1 else escape(label), style, "\n".join(details))


def _rank_tint(rank: int) -> str:
    return shade(ORANGE, 1 - math.log(rank, _FAR_RANK))


def _ranks(lens: Lens, rows: list[int], spans: list[range]) -> View:
    def cell(row: int, at: int) -> Cell:
        if not (rank := int(lens.ranks[row, at])):
            return NO_CELL
        details = f"layer {lens.layers[row]}: rank {rank:,}, {percent(lens.logprobs[row, at])}"
        return Cell(grids.short_number(rank), _rank_tint(rank), details, numbered=rank < _FAR_RANK)

    lines = [grids.token_row(lens, span, [cell(row, span.start) for row in rows]) for span in spans]
    drawn = grids.grid("after", "layer", [lens.layers[row] for row in rows], lines)
    ticks = [(f"{rank:,}" + "+" * (rank == _FAR_RANK), _rank_tint(rank)) for rank in (1, 10, 100, _FAR_RANK)]
    return View(drawn.html + grids.legend(grids.ramp("rank", ticks)), drawn.text)


@plots.plot_of(Lens)
def lens_plot(lens: Lens, *, position: int = -1) -> View:
    at, rows = selection.position_of(lens, position), selection.rows_of(lens, None)
    if not lens.ranks[:, at].any():
        return plots.empty_plot(f"Position {at} is inside an image or a sound, where the lens has no values.")
    layers = [lens.layers[row] for row in rows]
    lines = [(lens.targets[at], np.exp(lens.logprobs[rows, at]).tolist()), *_rivals(lens, rows, at)]
    traces = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": plots.escape_label(token_label(text)),
            "x": layers,
            "y": shares,
            "line": {"color": colour, "dash": dash, "width": 3 if colour == ORANGE else 1.5},
            "marker": {"size": 5},
        }
        for (text, shares), (colour, dash) in zip(lines, [(ORANGE, "solid"), *_RIVALS], strict=False)
    ]
    title = f"The next token after {place(lens, range(at, at + 1))}"
    heads = f"<b>{plots.escape_label(title)}</b><br>{plots.escape_label(plots.shortened(lens.model.label, 50))}"
    layout = plots.titled(heads, None, 340, l=10, r=10, t=84, b=10) | {
        "xaxis": {**plots.AXIS, "title": {"text": "layer"}, "dtick": 1 + (layers[-1] - layers[0]) // 16},
        "yaxis": {**plots.AXIS, "title": {"text": "probability"}, "tickformat": ".3~%", "rangemode": "tozero"},
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "hovermode": "x",
    }
    columns = [
        [token_label(text), *("–" if share is None else f"{share:.1%}" for share in shares)] for text, shares in lines
    ]
    table = grids.banded(["layer", *map(str, layers)], columns)
    typed = grids.figure(lens, title, [View(block(escape(table), LABEL), table)], [])
    return View(typed.html, typed.text, plots.figure(traces, layout))


def _rivals(lens: Lens, rows: list[int], at: int) -> list[tuple[str, list[Any]]]:
    """The other tokens that get likeliest in any layer, and their probabilities where those are known."""
    found: dict[int, tuple[str, list[Any]]] = {}
    for index, row in enumerate(rows):
        tops = zip(lens.top_ids[row, at], lens.top_tokens[row, at], lens.top_logprobs[row, at], strict=True)
        for token, text, logprob in tops:
            if text != lens.targets[at]:
                found.setdefault(token, (text, [None] * len(rows)))[1][index] = math.exp(logprob)
    return sorted(found.values(), key=lambda line: -max(share or 0 for share in line[1]))[: len(_RIVALS)]
