"""The texts nearest to a query, as bars."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbkit.results.views import labels, markup
from nbkit.results.views.labels import plotted, shortened
from nbkit.results.views.markup import BLUE, SMALL, attribute, block, escape
from nbkit.results.views.timeline import PLOTLY

if TYPE_CHECKING:
    from nbkit.results.embeddings import Neighbours

_MOST_SHOWN, _LABEL, _INDEX, _ROW_PX, _BAR_PX = 50, 76, 24, 24, 220


def neighbours_bundle(found: Neighbours, *, said: tuple[str, ...] = ()) -> dict[str, Any]:
    """Notes that were `said` above it are left out."""
    names = ["" if label is None else shortened(str(label), _INDEX) for label in found.indices[:_MOST_SHOWN]]
    rows = list(zip(names, found.texts, found.similarities, strict=False))
    rest = f" (the first {len(rows)} of {len(found):,})" if len(found) > len(rows) else ""
    query = f"“{shortened(found.query, _LABEL)}”, by cosine{rest}"
    notes = tuple(note for note in found.notes if note not in said)
    cells = [
        [
            markup.bar(cosine, BLUE, width=f"{_BAR_PX}px"),
            f"{cosine:.3f}",
            f"<span style='opacity:.72'>{escape(row)}</span>",
            f"<span title={attribute(shortened(text, 300))}>{escape(shortened(text, _LABEL))}</span>",
        ]
        for row, text, cosine in rows
    ]
    lines = [[f"{cosine:.3f}", row, shortened(text, _LABEL)] for row, text, cosine in rows]
    heading = block(f"<b>Nearest</b> to {escape(query)}", SMALL)
    return {
        PLOTLY: _figure(rows, f"<b>Nearest</b> to {plotted(query)}", notes),
        "text/html": markup.card(heading, markup.table(cells, "margin:4px 0"), markup.notes(notes)),
        "text/plain": "\n".join([f"Nearest to {query}", markup.aligned(lines), *notes]),
    }


def _figure(rows: list[tuple[str, str, float]], title: str, notes: tuple[str, ...]) -> dict[str, Any]:
    places, cosines = list(range(len(rows))), [round(cosine, 4) for *_, cosine in rows]
    bars = {"type": "bar", "orientation": "h", "y": places, "width": 0.45}
    hover = {"hovertext": [labels.hovered(text, 512) for _, text, _ in rows], "hoverinfo": "text"}
    below = 10 + 18 * len(notes)
    layout = labels.layout(title, 820, 34 + _ROW_PX * max(1, len(rows)) + below, l=2, r=818 - _BAR_PX, t=34, b=below)
    note = {"xref": "paper", "xanchor": "left", "showarrow": False, "borderpad": 0}
    layout |= {
        "barmode": "overlay",
        "hovermode": "y",
        "xaxis": {"range": [0, 1], "visible": False, "fixedrange": True},
        "yaxis": {"range": [len(rows) - 0.5, -0.5], "visible": False, "fixedrange": True},
        "annotations": [
            {**note, "x": 1, "y": place, "xshift": shift, "text": words}
            for place, (row, text, cosine) in enumerate(rows)
            for shift, words in (
                (10, f"<b>{cosine:.3f}</b>"),
                (62, f"{plotted(row)}  {plotted(shortened(text, _LABEL))}"),
            )
        ]
        + [
            {**note, "x": 0, "yref": "paper", "y": 0, "yanchor": "top", "yshift": -6 - 18 * line, "text": plotted(text)}
            for line, text in enumerate(notes)
        ],
    }
    data = [
        {**bars, "x": [1] * len(rows), "marker": {"color": markup.WASH, "line": {"width": 0}}, "hoverinfo": "skip"},
        {**bars, **hover, "x": cosines, "marker": {"color": BLUE, "line": {"width": 0}}},
    ]
    return {"data": data, "layout": layout, "config": labels.FIGURE_CONFIG}
