"""The texts nearest to a query, as bars."""

from __future__ import annotations

from typing import Any

from nbkit.results.display import view_of
from nbkit.results.embeddings import Neighbours
from nbkit.views import markup, plots
from nbkit.views.markup import BLUE, SMALL, View, attribute, block, escape
from nbkit.views.plots import shortened
from nbkit.views.report_parts import quiet

_MOST_SHOWN, _LABEL, _INDEX, _BAR_PX, _LINE_PX = 50, 76, 24, 120, plots.NARROW_PX - 50


@view_of(Neighbours)
@plots.plot_of(Neighbours)
def neighbours_view(found: Neighbours, *, said: tuple[str, ...] = ()) -> View:
    """`said` are notes that the cell has shown already, which are left out."""
    names = ["" if label is None else shortened(str(label), _INDEX) for label in found.indices[:_MOST_SHOWN]]
    rows = list(zip(names, found.texts, found.similarities, strict=False))
    rest = f" (the first {len(rows)} of {len(found):,})" if len(found) > len(rows) else ""
    query = f"“{shortened(found.query, _LABEL)}”, by cosine{rest}"
    notes = tuple(note for note in found.notes if note not in said)
    cells = []
    for row, text, cosine in rows:
        label = f"<span title={attribute(shortened(text, 300))}>{escape(shortened(text, _LABEL))}</span>"
        cells.append([markup.bar(cosine, BLUE, width=f"{_BAR_PX}px"), f"{cosine:.3f}", quiet(escape(row)), label])
    lines = [[f"{cosine:.3f}", row, shortened(text, _LABEL)] for row, text, cosine in rows]
    heading = block(f"<b>Nearest</b> to {escape(query)}", SMALL)
    about = plots.wrapped(found.query, _LINE_PX, 1)[0]
    title = f"<b>Nearest</b> by cosine{rest} to<br>“{about}”"
    html = markup.card(heading, markup.table(cells, "margin:4px 0"), markup.notes(notes))
    plain = "\n".join([f"Nearest to {query}", markup.aligned(lines), *map(markup.visible, notes)])
    return View(html, plain, _figure(rows, title, notes))


def _figure(rows: list[tuple[str, str, float]], title: str, notes: tuple[str, ...]) -> dict[str, Any]:
    """Each text stands over its bar, in lines that fit a narrow window."""
    places, cosines = list(range(len(rows))), [round(cosine, 4) for *_, cosine in rows]
    bars = {"type": "bar", "orientation": "h", "y": places, "width": 0.2}
    hover = {"hovertext": [plots.hover_text(text, 512) for _, text, _ in rows], "hoverinfo": "text"}
    words = [plots.wrapped(f"{row}: {text}" if row else text, _LINE_PX, 2) for row, text, _ in rows]
    remarks = [line for text in notes for line in plots.wrapped(text, plots.NARROW_PX, 9)]
    row_px, below = 20 + 16 * max(map(len, words), default=1), 10 + 16 * len(remarks)
    height = 48 + row_px * max(1, len(rows)) + below
    layout = plots.titled(title, plots.NARROW_PX, height, l=48, r=2, t=48, b=below)
    note = {"xref": "paper", "x": 0, "xanchor": "left", "showarrow": False, "borderpad": 0, "align": "left"}
    figures = [{**note, "y": y, "xshift": -46, "text": f"<b>{cosine:.3f}</b>"} for y, (*_, cosine) in enumerate(rows)]
    texts = [{**note, "y": y, "yanchor": "bottom", "yshift": 7, "text": "<br>".join(w)} for y, w in enumerate(words)]
    under = {**note, "yref": "paper", "y": 0, "yanchor": "top", "xshift": -46, "text": "<br>".join(remarks)}
    layout |= {
        "barmode": "overlay",
        "hovermode": "y",
        "xaxis": {"range": [0, 1], "visible": False, "fixedrange": True},
        "yaxis": {"range": [len(rows) - 0.8, -0.8], "visible": False, "fixedrange": True},
        "annotations": [*figures, *texts, *([under] if remarks else [])],
    }
    data = [
        {**bars, "x": [1] * len(rows), "marker": {"color": markup.WASH, "line": {"width": 0}}, "hoverinfo": "skip"},
        {**bars, **hover, "x": cosines, "marker": {"color": BLUE, "line": {"width": 0}}},
    ]
    return plots.figure(data, layout)
