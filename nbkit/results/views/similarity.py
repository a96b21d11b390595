"""The cosine of every pair of texts, as a heatmap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.core.embedding import unit
from nbkit.core.tokens import StopReason
from nbkit.results.views import labels, markup
from nbkit.results.views.cards import footer, footer_line
from nbkit.results.views.labels import plotted, shortened
from nbkit.results.views.markup import QUIET, SMALL, View, attribute, block, counted, escape, visible
from nbkit.results.views.timeline import PLOTLY

if TYPE_CHECKING:
    from nbkit.results.embeddings import Embeddings

_MOST_PLOTTED, _MOST_LABELLED, _MOST_TABLED, _MOST_NUMBERED = 200, 40, 24, 14
_LABEL = 44
_RAMP = np.array([(238, 244, 250), (125, 184, 230), (14, 74, 132)])


def summary_view(embeddings: Embeddings, hints: Sequence[str] = ()) -> View:
    remarks, line = [*hints, *embeddings.notes], _footer_line(embeddings)
    return View(markup.card(markup.notes(remarks), block(escape(line), QUIET)), visible("\n".join([*remarks, line])))


def embeddings_view(embeddings: Embeddings) -> View:
    """What the array itself shows: no more than the script-free heatmap, since it may be shown in passing."""
    line = _footer_line(embeddings)
    table = _table(embeddings).html if len(embeddings) > 1 else ""
    text = visible("\n".join([*embeddings.notes, repr(embeddings), line]))
    return View(markup.card(markup.notes(embeddings.notes), table, footer(line)), text)


def similarity_bundle(embeddings: Embeddings) -> dict[str, Any]:
    table = _table(embeddings)
    return {PLOTLY: _figure(embeddings), "text/html": markup.card(table.html), "text/plain": table.text}


def _footer_line(embeddings: Embeddings) -> str:
    profile = embeddings.profile
    facts = [
        f"{counted(len(embeddings), 'text')} × {embeddings.shape[1]:,} dimensions",
        profile.prompt_tokens is not None and counted(profile.prompt_tokens, "token"),
        profile.total_time_s is not None and markup.seconds(profile.total_time_s),
        profile.stop_reason == StopReason.USER and "interrupted (user)",
    ]
    return footer_line(embeddings.model, facts)


def _cosines(embeddings: Embeddings, most: int) -> tuple[Any, float, str]:
    """Those of the first texts, where their scale starts, and what to say of the rest."""
    rows = unit(embeddings[:most])
    cosines = np.clip(rows @ rows.T, -1, 1).astype(float)
    rest = f" of the first {most} of {len(embeddings):,} texts" if len(embeddings) > most else ""
    return cosines, min(0.9, math.floor(10 * cosines.min(initial=1)) / 10), rest


def _number(cosine: float) -> str:
    return f"{round(cosine, 2) + 0:.2f}"


def _colour(share: float) -> str:
    return "#" + "".join(f"{round(np.interp(share, (0, 0.5, 1), channel)):02x}" for channel in _RAMP.T)


def _figure(embeddings: Embeddings) -> dict[str, Any]:
    cosines, low, rest = _cosines(embeddings, _MOST_PLOTTED)
    count, texts = len(cosines), embeddings.texts[: len(cosines)]
    names = [shortened(text, _LABEL) for text in texts] if count <= _MOST_LABELLED else []
    side = min(560, count * (40 if count <= _MOST_NUMBERED else 22)) or 40
    height = min(side, 30 * count) or 30
    left = 40 + round(labels.CHARACTER_PX * max(map(labels.columns, names), default=0))
    # Each text is sent once, as a category, so the axes' own labels are for hovering only.
    categories = [f"<b>{row}</b>  {labels.hovered(text, 128)}" for row, text in enumerate(texts)]
    axis = {"type": "category", "visible": False, "fixedrange": bool(names)}
    note = {"showarrow": False, "borderpad": 0}
    row_note = {**note, "xref": "paper", "x": 0, "xanchor": "right"}
    column_note = {**note, "yref": "paper", "y": 1, "yanchor": "bottom", "yshift": 3, "font": {"size": 11}}
    step = 1 if count <= _MOST_TABLED else 5 if names else 20
    layout = labels.layout(
        f"<b>Cosine similarity</b>{rest}", max(300, left + side + 70), max(height, 90) + 62, l=left, r=70, t=52, b=10
    )
    layout["margin"] |= {"r": layout["width"] - left - side, "b": layout["height"] - 52 - height}
    layout |= {
        "xaxis": axis,
        "yaxis": {**axis, "autorange": "reversed"},
        "annotations": [
            *({**row_note, "y": row, "xshift": -28, "text": plotted(name)} for row, name in enumerate(names)),
            *({**row_note, "y": row, "xshift": -6, "text": str(row)} for row in range(0, count, 1 if names else step)),
            *({**column_note, "x": row, "text": str(row)} for row in range(0, count, step)),
        ],
    }
    bar = {"thickness": 10, "outlinewidth": 0, "lenmode": "pixels", "len": min(200, max(height, 90)), "ypad": 0}
    trace = {
        "type": "heatmap",
        "x": categories,
        "y": categories,
        "z": cosines.round(3).tolist(),
        "zmin": low,
        "zmax": 1,
        "colorscale": [[share, _colour(share)] for share in (0, 0.5, 1)],
        "colorbar": {**bar, "y": 1, "yanchor": "top", "tickprefix": " "},
        "xgap": 2 * bool(names),
        "ygap": 2 * bool(names),
        "hovertemplate": "%{y}<br>%{x}<br>cosine <b>%{z:.3f}</b><extra></extra>",
    }
    if count <= _MOST_NUMBERED:
        numbers = [list(map(_number, row)) for row in cosines]
        trace |= {"text": numbers, "texttemplate": "%{text}", "textfont": {"size": 11}}
    return {"data": [trace], "layout": layout, "config": labels.FIGURE_CONFIG}


def _table(embeddings: Embeddings) -> View:
    cosines, low, rest = _cosines(embeddings, _MOST_TABLED)
    texts, numbered = embeddings.texts[: len(cosines)], len(cosines) <= _MOST_NUMBERED
    box = f"display:inline-block;width:{38 if numbered else 20}px;margin-right:2px;text-align:center"

    def cell(cosine: float) -> str:
        share = (cosine - low) / (1 - low)
        colours = f"background-color:{_colour(share)};color:{'#fff' if share > 0.68 else '#222'}"
        shown, title = (_number(cosine), "") if numbered else (" ", f" title='{_number(cosine)}'")
        return f"<span style='{box};{colours}'{title}>{shown}</span>"

    def line(name: str, cells: str) -> str:
        column = "<span style='display:table-cell;white-space:pre;padding:1px 6px 1px 0;text-align:right'>{}</span>"
        return f"<span style='display:table-row'>{column.format(name)}{column.format(cells)}</span>"

    lines = [line("", "".join(f"<span style='{box};opacity:.72'>{row}</span>" for row in range(len(texts))))]
    for row, text in enumerate(texts):
        name = f"<span title={attribute(shortened(text, 300))}>{escape(shortened(text, _LABEL))}</span>"
        number = f"<span style='display:inline-block;width:22px;opacity:.72'>{row}</span>"
        lines.append(line(name + number, "".join(map(cell, cosines[row]))))
    ends = f"<span style='{box};width:38px'>{low:g}</span>{{}}<span style='{box};width:24px'>1</span>"
    ramp = "".join(f"<span style='background-color:{_colour(step / 7)}'>   </span>" for step in range(8))
    heading = block(f"<b>Cosine similarity</b>{rest}   {ends.format(ramp)}", SMALL)
    grid = block(f"<span style='display:table'>{''.join(lines)}</span>", f"{SMALL};line-height:22px;overflow-x:auto")
    rows = [[f"{row} {shortened(text, _LABEL)}", *map(_number, cosines[row])] for row, text in enumerate(texts)]
    return View(
        heading + grid, f"Cosine similarity{rest}\n" + markup.aligned([["", *map(str, range(len(rows)))], *rows])
    )
