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
from nbkit.results.views.labels import shortened
from nbkit.results.views.markup import QUIET, SMALL, View, attribute, block, counted, escape, visible
from nbkit.results.views.matrix import matrix
from nbkit.results.views.timeline import PLOTLY

if TYPE_CHECKING:
    from nbkit.results.embeddings import Embeddings

_MOST_PLOTTED, _MOST_LABELLED, _MOST_TABLED, _MOST_NUMBERED = 200, 40, 24, 14
_LABEL, _LABEL_PX = 44, 160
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


def _number(cosine: float, *, short: bool = False) -> str:
    number = f"{round(cosine, 2) + 0:.2f}"
    return number.replace("0.", ".").replace("1.00", "1") if short else number


def _colour(share: float) -> str:
    return "#" + "".join(f"{round(np.interp(share, (0, 0.5, 1), channel)):02x}" for channel in _RAMP.T)


def _figure(embeddings: Embeddings) -> dict[str, Any]:
    cosines, low, rest = _cosines(embeddings, _MOST_PLOTTED)
    count, texts = len(cosines), embeddings.texts[: len(cosines)]
    named, numbered = count <= _MOST_LABELLED, count <= _MOST_NUMBERED
    height = max(1, count) * (36 if numbered else 18) if named else 560
    # Each text is sent once, as a category, for hovering. The axes have shorter labels.
    categories = [f"<b>{row}</b>  {labels.hovered(text, 128)}" for row, text in enumerate(texts)]
    every = list(range(0, count, 1 if numbered else 5 if named else 20))
    rows = list(range(count)) if named else every
    names = [_name(texts[row], row, lines=1 + numbered) if named else f"{row} " for row in rows]
    # Plotly measures the labels, and makes room for them.
    axis = {"type": "category", "fixedrange": named, "automargin": True, "showgrid": False, "zeroline": False}
    axis |= {"tickfont": {"size": 11}, "tickangle": 0}
    width = labels.NARROW_PX if count <= 4 else None
    layout = labels.layout(f"<b>Cosine similarity</b>{rest}", width, height + 100, l=10, r=10, t=52, b=48) | {
        "xaxis": {**axis, "side": "top", "tickvals": every, "ticktext": list(map(str, every))},
        "yaxis": {**axis, "autorange": "reversed", "tickvals": rows, "ticktext": names},
    }
    bar = {"orientation": "h", "thickness": 8, "outlinewidth": 0, "lenmode": "pixels", "len": 180, "xpad": 0, "ypad": 8}
    trace = {
        "type": "heatmap",
        "x": categories,
        "y": categories,
        "z": cosines.round(3).tolist(),
        "zmin": low,
        "zmax": 1,
        "colorscale": [[share, _colour(share)] for share in (0, 0.5, 1)],
        "colorbar": {**bar, "x": 0, "xanchor": "left", "y": 0, "yanchor": "top", "nticks": 5},
        "xgap": int(named),
        "ygap": int(named),
        "hovertemplate": "%{y}<br>%{x}<br>cosine <b>%{z:.3f}</b><extra></extra>",
    }
    if numbered:
        numbers = [[_number(cosine, short=count > 6) for cosine in row] for row in cosines]
        trace |= {"text": numbers, "texttemplate": "%{text}"}  # plotly sizes them to fit
    return {"data": [trace], "layout": layout, "config": labels.FIGURE_CONFIG}


def _name(text: str, row: int, lines: int) -> str:
    return " <br>".join(labels.wrapped(text, _LABEL_PX, lines)) + f"  <b>{row}</b> "


def _table(embeddings: Embeddings) -> View:
    cosines, low, rest = _cosines(embeddings, _MOST_TABLED)
    texts, numbered = embeddings.texts[: len(cosines)], len(cosines) <= _MOST_NUMBERED

    def cell(cosine: float) -> tuple[str, str]:
        share, number = (cosine - low) / (1 - low), _number(cosine, short=len(texts) > 6)
        hovered = (
            f"<span title='{number}' style='display:block;height:14px'>{markup.unstyled(number, inline=True)}</span>"
        )
        colours = f"background-color:{_colour(share)};color:{'#fff' if share > 0.68 else '#222'}"
        return number if numbered else hovered, colours

    def name(row: int, text: str) -> str:
        most, wrap = (_LABEL, "min-width:72px") if numbered else (_LABEL // 2 - 2, "white-space:nowrap")
        label = f"<span title={attribute(shortened(text, 300))}>{escape(shortened(text, most))}</span> <b>{row}</b>"
        return block(label, f"{SMALL};font-size:11px;line-height:1.3;{wrap};{markup.breaking(label)}")

    lines = [(name(row, text), map(cell, cosines[row])) for row, text in enumerate(texts)]
    heads = [row if numbered or row % 5 == 0 else markup.unstyled(str(row), inline=True) for row in range(len(texts))]
    grid = matrix(heads, lines, 36 if numbered else 18)
    ramp = "".join(f"<span style='background-color:{_colour(step / 7)}'>   </span>" for step in range(8))
    legend = f"<span style='white-space:pre'>{low:g} {ramp} 1</span>"
    heading = block(f"<b>Cosine similarity</b>{rest}" + markup.styled(f"    {legend}", inline=True), SMALL)
    rows = [[f"{row} {shortened(text, _LABEL)}", *map(_number, cosines[row])] for row, text in enumerate(texts)]
    return View(
        heading + grid, f"Cosine similarity{rest}\n" + markup.aligned([["", *map(str, range(len(rows)))], *rows])
    )
