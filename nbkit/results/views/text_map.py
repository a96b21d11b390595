"""Texts on a plane: the first two principal components of their unit vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.core.embedding import unit
from nbkit.results.views import labels, markup
from nbkit.results.views.labels import plotted, shortened
from nbkit.results.views.markup import BLUE, RULE, SMALL, attribute, block, escape
from nbkit.results.views.timeline import PLOTLY

if TYPE_CHECKING:
    from nbkit.results.embeddings import Embeddings

_MOST_PLOTTED, _MOST_DRAWN, _MOST_LABELLED = 5000, 300, 40
_WIDTH, _HEIGHT, _INSET = labels.NARROW_PX - 4, 440, 28
_LABEL, _LINE_PX = 34, 15
_SIDES = [(side * right, up) for right, up in ((8, 0), (7, 7), (7, -7), (2, 13), (2, -13)) for side in (1, -1)]
_SIDES += [(0, 13), (0, -13)]
Label = tuple[str, float, float]
"""A text, and how many pixels right of its point and above it the nearer end is. At 0, it is centred."""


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
    points *= np.where(points[0] > 0, -1, 1)  # an axis has no sign of its own
    return points, float(kept.sum() / variances.sum()) if variances.sum() > 1e-10 else 1.0


def map_bundle(embeddings: Embeddings) -> dict[str, Any]:
    total = len(embeddings.texts)
    rows = _spread(total, _MOST_PLOTTED)
    texts = [embeddings.texts[row] for row in rows]
    points, kept = projection(embeddings[rows])
    low, high = points.min(axis=0, initial=0), points.max(axis=0, initial=0)
    size = np.array([_WIDTH, _HEIGHT])
    per_pixel = max(1e-4, *((high - low) / (size - 2 * _INSET)))  # the same on both axes, so that distances are true
    corner = (low + high - per_pixel * size) / 2
    pixels = (points - corner) / per_pixel
    names = _placed(rows, texts, pixels) if total <= _MOST_LABELLED else {}

    def heading(shown: int) -> str:
        some = f"\n{shown:,} evenly spaced texts out of {total:,}" if shown < total else ""
        return f"<b>Map</b>: two principal components, with {kept:.0%} of the variance{some}"

    axis = {"showgrid": False, "zeroline": False, "showticklabels": False, "linecolor": RULE, "mirror": True}
    # Labels are placed for a narrow window. A wider one only adds room at the sides.
    title, above = heading(len(rows)).replace("\n", "<br>"), 34 + 16 * (len(rows) < total)
    layout = labels.layout(title, None, _HEIGHT + above + 10, l=2, r=2, t=above, b=10) | {
        "xaxis": axis,
        "yaxis": {**axis, "scaleanchor": "x"},
        "hovermode": "closest",
        "annotations": [_annotation(points[at], label) for at, label in names.items()],
    }
    few = total <= _MOST_DRAWN
    trace = {
        "type": "scatter",
        "mode": "markers",
        "x": points[:, 0].round(5).tolist(),
        "y": points[:, 1].round(5).tolist(),
        "marker": {"color": BLUE, "size": 9 if few else 5, "opacity": 0.85 if few else 0.55},
        "hovertext": [f"<b>{row}</b>  {labels.hovered(text, 256)}" for row, text in zip(rows, texts, strict=True)],
        "hoverinfo": "text",
    }
    drawn = _spread(len(rows), _MOST_DRAWN)
    dots = "".join(_dot(f"{rows[at]}  {shortened(texts[at], 256)}", pixels[at], names.get(at)) for at in drawn)
    frame = f"{SMALL};position:relative;width:{_WIDTH}px;height:{_HEIGHT}px;border:1px solid {RULE};margin-top:4px"
    listed = _spread(len(rows), _MOST_LABELLED)
    lines = [[f"{rows[at]} {shortened(texts[at], _LABEL)}", *(f"{each:+.2f}" for each in points[at])] for at in listed]
    picture = markup.styled(block(heading(len(drawn)), SMALL) + block(dots, frame))
    places = markup.table([["text", "x", "y"], *(map(escape, line) for line in lines)])
    return {
        PLOTLY: {"data": [trace], "layout": layout, "config": labels.FIGURE_CONFIG},
        "text/html": markup.card(picture, markup.unstyled(block(heading(len(listed)), SMALL) + places)),
        "text/plain": "\n".join([heading(len(listed)).replace("<b>Map</b>", "Map"), markup.aligned(lines)]),
    }


def _spread(count: int, most: int) -> list[int]:
    shown = min(count, most)
    return [place * count // shown for place in range(shown)]


def _placed(rows: list[int], texts: list[str], pixels: Any) -> dict[int, Label]:
    """A label goes on the first side of its point where it covers nothing. Failing that, a shorter one does."""
    taken = [(x - 5, x + 5, y - 5, y + 5) for x, y in pixels]
    placed: dict[int, Label] = {}
    for at, (x, y) in enumerate(pixels):
        for name in (*(f"{rows[at]}  {shortened(texts[at], most)}" for most in (_LABEL, 26, 18, 12)), str(rows[at])):
            width = labels.width_px(name)
            for right, up in _SIDES:
                left = x + right - width * (right < 0 if right else 0.5)
                box = (left, left + width, y + up - _LINE_PX / 2, y + up + _LINE_PX / 2)
                if box[0] > 0 and box[1] < _WIDTH and not any(_overlap(box, other) for other in taken):
                    taken.append(box)
                    placed[at] = (name, right, up)
                    break
            if at in placed:
                break
    return placed


def _overlap(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return one[0] < other[1] and other[0] < one[1] and one[2] < other[3] and other[2] < one[3]


def _annotation(point: Any, label: Label) -> dict[str, Any]:
    name, right, up = label
    anchor = "left" if right > 0 else "right" if right else "center"
    place = {"x": point[0], "y": point[1], "xshift": right, "yshift": up, "xanchor": anchor}
    return {**place, "text": plotted(name), "showarrow": False, "borderpad": 0}


def _dot(title: str, pixel: Any, label: Label | None) -> str:
    x, y = pixel[0], _HEIGHT - pixel[1]
    disc = f"width:9px;height:9px;border-radius:5px;opacity:.85;background-color:{BLUE}"
    place = f"position:absolute;left:{x - 4.5:.0f}px;top:{y - 4.5:.0f}px"
    dot = f"<span title={attribute(title)} style='{place};{disc}'></span>"
    if label is None:
        return dot
    name, right, up = label
    left = x + (right or -labels.width_px(name) / 2)
    side = f"left:{left:.0f}px" if right >= 0 else f"right:{_WIDTH - x - right:.0f}px"
    style = f"position:absolute;{side};top:{y - up - _LINE_PX / 2:.0f}px;line-height:{_LINE_PX}px;white-space:pre"
    return f"{dot}<span style='{style}'>{escape(name)}</span>"
