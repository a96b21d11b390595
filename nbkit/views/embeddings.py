"""Embeddings, as a heatmap of the cosine of every pair of texts and as a map of the texts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from nbkit.core.embedding import unit
from nbkit.core.tokens import StopReason
from nbkit.results.display import view_of
from nbkit.results.embeddings import Embeddings
from nbkit.views import markup, plots
from nbkit.views.markup import BLUE, QUIET, RULE, SMALL, View, attribute, block, counted, escape, visible
from nbkit.views.plots import escape_label, shortened
from nbkit.views.report_parts import footer, footer_line, time_fact

# The heatmap: the most texts in the figure, with labels, in the HTML table, and with numbers in their cells.
_MOST_PLOTTED, _MOST_LABELLED, _MOST_TABLED, _MOST_NUMBERED = 200, 40, 24, 14
_LABEL, _LABEL_PX = 44, 160
_RAMP = np.array([(238, 244, 250), (125, 184, 230), (14, 74, 132)])
# The map: the most points in the figure, in the HTML, and with labels.
_MOST_POINTS, _MOST_HTML_POINTS, _MOST_NAMED_POINTS = 5000, 300, 40
_WIDTH, _HEIGHT, _INSET = plots.NARROW_PX - 4, 440, 28
_POINT_LABEL, _LINE_PX = 34, 15
_SIDES = [(side * right, up) for right, up in ((8, 0), (7, 7), (7, -7), (2, 13), (2, -13)) for side in (1, -1)]
_SIDES += [(0, 13), (0, -13)]
Label = tuple[str, float, float]
"""A text, and the offset in pixels (right, up) from its point to its nearer end. At `right == 0` it is centred."""


def summary_view(embeddings: Embeddings, hints: Sequence[str] = ()) -> View:
    """Only the notes and the footer line, to stand above a plot."""
    remarks, line = [*hints, *embeddings.notes], _footer_line(embeddings)
    return View(markup.card(markup.notes(remarks), block(escape(line), QUIET)), visible("\n".join([*remarks, line])))


@view_of(Embeddings)
def embeddings_view(embeddings: Embeddings) -> View:
    """Only the HTML heatmap, without a figure, since an array is often displayed by accident."""
    line = _footer_line(embeddings)
    table = _table(embeddings).html if len(embeddings) > 1 else ""
    text = visible("\n".join([*embeddings.notes, repr(embeddings), line]))
    return View(markup.card(markup.notes(embeddings.notes), table, footer(line)), text)


@plots.plot_of(Embeddings, "heatmap")
def similarity_plot(embeddings: Embeddings) -> View:
    table = _table(embeddings)
    return View(markup.card(table.html), table.text, _figure(embeddings))


def _footer_line(embeddings: Embeddings) -> str:
    profile = embeddings.profile
    facts = [
        f"{counted(len(embeddings), 'text')} × {embeddings.shape[1]:,} dimensions",
        profile.prompt_tokens is not None and counted(profile.prompt_tokens, "token"),
        time_fact(profile),
        profile.stop_reason == StopReason.USER and "interrupted (user)",
    ]
    return footer_line(embeddings.model, facts)


def _cosines(embeddings: Embeddings, most: int) -> tuple[Any, float, str]:
    """The cosines of the first `most` texts, the low end of their colour scale, and a remark if texts are left out."""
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
    categories = [f"<b>{row}</b>  {plots.hover_text(text, 128)}" for row, text in enumerate(texts)]
    every = list(range(0, count, 1 if numbered else 5 if named else 20))
    rows = list(range(count)) if named else every
    names = [_name(texts[row], row, lines=1 + numbered) if named else f"{row} " for row in rows]
    # Plotly measures the labels, and makes room for them.
    axis = {"type": "category", "fixedrange": named, "automargin": True, "showgrid": False, "zeroline": False}
    axis |= {"tickfont": {"size": 11}, "tickangle": 0}
    width = plots.NARROW_PX if count <= 4 else None
    layout = plots.titled(f"<b>Cosine similarity</b>{rest}", width, height + 100, l=10, r=10, t=52, b=48) | {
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
    return plots.figure([trace], layout)


def _name(text: str, row: int, lines: int) -> str:
    return " <br>".join(plots.wrapped(text, _LABEL_PX, lines)) + f"  <b>{row}</b> "


def _table(embeddings: Embeddings) -> View:
    cosines, low, rest = _cosines(embeddings, _MOST_TABLED)
    texts, numbered = embeddings.texts[: len(cosines)], len(cosines) <= _MOST_NUMBERED

    def cell(cosine: float) -> tuple[str, str]:
        share, number = (cosine - low) / (1 - low), _number(cosine, short=len(texts) > 6)
        exported = markup.unstyled(number, inline=True)
        hovered = f"<span title='{number}' style='display:block;height:14px'>{exported}</span>"
        colours = f"background-color:{_colour(share)};color:{'#fff' if share > 0.68 else '#222'}"
        return number if numbered else hovered, colours

    def name(row: int, text: str) -> str:
        most, wrap = (_LABEL, "min-width:72px") if numbered else (_LABEL // 2 - 2, "white-space:nowrap")
        label = f"<span title={attribute(shortened(text, 300))}>{escape(shortened(text, most))}</span> <b>{row}</b>"
        return block(label, f"{SMALL};font-size:11px;line-height:1.3;{wrap};{markup.breaking(label)}")

    lines = [(name(row, text), map(cell, cosines[row])) for row, text in enumerate(texts)]
    heads = [row if numbered or row % 5 == 0 else markup.unstyled(str(row), inline=True) for row in range(len(texts))]
    grid = markup.matrix(heads, lines, 36 if numbered else 18)
    ramp = "".join(f"<span style='background-color:{_colour(step / 7)}'>   </span>" for step in range(8))
    legend = f"<span style='white-space:pre'>{low:g} {ramp} 1</span>"
    heading = block(f"<b>Cosine similarity</b>{rest}" + markup.styled(f"    {legend}", inline=True), SMALL)
    rows = [[f"{row} {shortened(text, _LABEL)}", *map(_number, cosines[row])] for row, text in enumerate(texts)]
    text = markup.aligned([["", *map(str, range(len(rows)))], *rows])
    return View(heading + grid, f"Cosine similarity{rest}\n{text}")


def projection(vectors: Any) -> tuple[Any, float]:
    """Each row's two coordinates, and the share of the variance that they keep."""
    points = np.zeros((len(vectors), 2))
    if len(vectors) < 2:
        return points, 1.0
    centred = unit(vectors).astype(float)
    centred -= centred.mean(axis=0)
    tall = len(centred) > centred.shape[1]  # the smaller of the two Gram matrices gives the same axes
    variances, axes = np.linalg.eigh(centred.T @ centred if tall else centred @ centred.T)
    kept, axes = variances[:-3:-1].clip(0), axes[:, :-3:-1]
    points[:, : len(kept)] = centred @ axes if tall else axes * np.sqrt(kept)
    points *= np.where(points[0] > 0, -1, 1)  # the sign of an axis is arbitrary, so fix it
    return points, float(kept.sum() / variances.sum()) if variances.sum() > 1e-10 else 1.0


@plots.plot_of(Embeddings, "map")
def map_plot(embeddings: Embeddings) -> View:
    """The texts on the first two principal components of their unit vectors."""
    total = len(embeddings.texts)
    rows = _evenly_spaced(total, _MOST_POINTS)
    texts = [embeddings.texts[row] for row in rows]
    points, kept = projection(embeddings[rows])
    low, high = points.min(axis=0, initial=0), points.max(axis=0, initial=0)
    size = np.array([_WIDTH, _HEIGHT])
    per_pixel = max(1e-4, *((high - low) / (size - 2 * _INSET)))  # the same on both axes, so that distances are true
    corner = (low + high - per_pixel * size) / 2
    pixels = (points - corner) / per_pixel
    names = _placed(rows, texts, pixels) if total <= _MOST_NAMED_POINTS else {}

    def heading(shown: int) -> str:
        some = f"\n{shown:,} evenly spaced texts out of {total:,}" if shown < total else ""
        return f"<b>Map</b>: two principal components, with {kept:.0%} of the variance{some}"

    axis = {"showgrid": False, "zeroline": False, "showticklabels": False, "linecolor": RULE, "mirror": True}
    # Labels are placed for a narrow window. A wider one only adds room at the sides.
    title, above = heading(len(rows)).replace("\n", "<br>"), 34 + 16 * (len(rows) < total)
    layout = plots.titled(title, None, _HEIGHT + above + 10, l=2, r=2, t=above, b=10) | {
        "xaxis": axis,
        "yaxis": {**axis, "scaleanchor": "x"},
        "hovermode": "closest",
        "annotations": [_annotation(points[at], label) for at, label in names.items()],
    }
    few = total <= _MOST_HTML_POINTS
    trace = {
        "type": "scatter",
        "mode": "markers",
        "x": points[:, 0].round(5).tolist(),
        "y": points[:, 1].round(5).tolist(),
        "marker": {"color": BLUE, "size": 9 if few else 5, "opacity": 0.85 if few else 0.55},
        "hovertext": [f"<b>{row}</b>  {plots.hover_text(text, 256)}" for row, text in zip(rows, texts, strict=True)],
        "hoverinfo": "text",
    }
    drawn = _evenly_spaced(len(rows), _MOST_HTML_POINTS)
    dots = "".join(_dot(f"{rows[at]}  {shortened(texts[at], 256)}", pixels[at], names.get(at)) for at in drawn)
    frame = f"{SMALL};position:relative;width:{_WIDTH}px;height:{_HEIGHT}px;border:1px solid {RULE};margin-top:4px"
    listed = _evenly_spaced(len(rows), _MOST_NAMED_POINTS)
    lines = [[f"{rows[at]} {shortened(texts[at], _POINT_LABEL)}", *map("{:+.2f}".format, points[at])] for at in listed]
    picture = markup.styled(block(heading(len(drawn)), SMALL) + block(dots, frame))
    places = markup.table([["text", "x", "y"], *(map(escape, line) for line in lines)])
    html = markup.card(picture, markup.unstyled(block(heading(len(listed)), SMALL) + places))
    text = "\n".join([heading(len(listed)).replace("<b>Map</b>", "Map"), markup.aligned(lines)])
    return View(html, text, plots.figure([trace], layout))


def _evenly_spaced(count: int, most: int) -> list[int]:
    shown = min(count, most)
    return [place * count // shown for place in range(shown)]


def _placed(rows: list[int], texts: list[str], pixels: Any) -> dict[int, Label]:
    """A label goes on the first side of its point where it covers nothing. Failing that, a shorter one does."""
    taken = [(x - 5, x + 5, y - 5, y + 5) for x, y in pixels]
    placed: dict[int, Label] = {}
    for at, (x, y) in enumerate(pixels):
        names = [f"{rows[at]}  {shortened(texts[at], most)}" for most in (_POINT_LABEL, 26, 18, 12)]
        for name, (right, up) in product([*names, str(rows[at])], _SIDES):
            width = plots.width_px(name)
            left = x + right - width * (right < 0 if right else 0.5)
            box = (left, left + width, y + up - _LINE_PX / 2, y + up + _LINE_PX / 2)
            if box[0] > 0 and box[1] < _WIDTH and not any(_overlap(box, other) for other in taken):
                taken.append(box)
                placed[at] = (name, right, up)
                break
    return placed


def _overlap(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return one[0] < other[1] and other[0] < one[1] and one[2] < other[3] and other[2] < one[3]


def _annotation(point: Any, label: Label) -> dict[str, Any]:
    name, right, up = label
    anchor = "left" if right > 0 else "right" if right else "center"
    place = {"x": point[0], "y": point[1], "xshift": right, "yshift": up, "xanchor": anchor}
    return {**place, "text": escape_label(name), "showarrow": False, "borderpad": 0}


def _dot(title: str, pixel: Any, label: Label | None) -> str:
    x, y = pixel[0], _HEIGHT - pixel[1]
    disc = f"width:9px;height:9px;border-radius:5px;opacity:.85;background-color:{BLUE}"
    place = f"position:absolute;left:{x - 4.5:.0f}px;top:{y - 4.5:.0f}px"
    dot = f"<span title={attribute(title)} style='{place};{disc}'></span>"
    if label is None:
        return dot
    name, right, up = label
    left = x + (right or -plots.width_px(name) / 2)
    side = f"left:{left:.0f}px" if right >= 0 else f"right:{_WIDTH - x - right:.0f}px"
    style = f"position:absolute;{side};top:{y - up - _LINE_PX / 2:.0f}px;line-height:{_LINE_PX}px;white-space:pre"
    return f"{dot}<span style='{style}'>{escape(name)}</span>"
