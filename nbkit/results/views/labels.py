"""Users' texts as the labels of a plotly figure, and the layout that such figures share."""

from __future__ import annotations

import textwrap
import unicodedata
from typing import Any

from nbkit.results.views.markup import escape, visible

INK = "#848b94"  # readable on white and on black
_CHARACTER_PX = 6.4
NARROW_PX = 360
"""The room that an output has in a window 500 pixels wide."""
FIGURE_CONFIG = {"displayModeBar": False, "responsive": True}


def columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def width_px(text: str) -> float:
    """About, in the figures' font."""
    return _CHARACTER_PX * (columns(text) + 0.25 * sum(map(str.isupper, text)) + 0.7 * sum(map(text.count, "WMwm@")))


def shortened(text: str, most: int) -> str:
    """On one line, and at most `most` Latin letters wide."""
    line = visible(" ".join(text[: 8 * most].split())) or "∅"
    if columns(line) <= most and len(text) <= 8 * most:
        return line
    line = line[:most]
    while columns(line) >= most:
        line = line[:-1]
    return line.rstrip() + "…"


def plotted(text: str) -> str:
    """Plotly reads tags and dollar signs in a label, and MathJax reads backslashes."""
    return escape(text).replace("$", "&#36;").replace("\\", "&#92;")


def wrapped(text: str, room_px: float, most: int) -> list[str]:
    """At most `most` lines, in plotly's markup, that are each about `room_px` wide or less."""
    line = shortened(text, 100 * most)
    letters = max(2, int(len(line) * room_px / width_px(line)))
    lines = textwrap.wrap(line, letters)
    if len(lines) > most:
        lines[most - 1 :] = [" ".join(lines[most - 1 :])[: letters - 1].rstrip() + "…"]
    return list(map(plotted, lines))


def hovered(text: str, most: int) -> str:
    return "<br>".join(map(plotted, textwrap.wrap(shortened(text, most), 64)))


def layout(title: str, width: int | None, height: int, **margin: int) -> dict[str, Any]:
    """`title` is in plotly's markup. Without a `width`, the figure takes the page's."""
    return {
        "template": {"layout": {}},
        "title": {"text": title, "font": {"size": 12}, "x": 0, "y": 1, "yanchor": "top", "pad": {"t": 12, "l": 1}},
        **({"width": width} if width else {}),
        "height": height,
        "margin": margin,
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"color": INK, "size": 12, "family": "system-ui, sans-serif"},
        "hoverlabel": {"bgcolor": "#20242b", "bordercolor": INK, "font": {"color": "#f2f3f5"}, "align": "left"},
        "showlegend": False,
    }
