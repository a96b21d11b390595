"""What plotly figures have in common: their registration, their layout, and users' texts as labels."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

from nbkit.results.display import view_of
from nbkit.views.markup import RULE, WASH, View, escape, notes, terminal_width, visible

INK = "#848b94"  # readable on white and on black
_CHARACTER_PX = 6.4
NARROW_PX = 360
"""The room that an output has in a window 500 pixels wide."""
AXIS = {"gridcolor": WASH, "linecolor": RULE, "zeroline": False, "automargin": True}
_F = TypeVar("_F", bound=Callable[..., View])


def plot_of(kind: type, name: str = "plot") -> Callable[[_F], _F]:
    """Like `view_of`, for a view with a figure that the result's method `name` returns as a plotly `Figure`."""

    def register(function: _F) -> _F:
        @view_of(kind, name)
        def as_figure(result: object, **options: Any) -> Any:
            from nbkit.views.chart import Chart

            return Chart.of(function(result, **options)._repr_mimebundle_())

        return function

    return register


def empty_plot(reason: str) -> View:
    return View(notes([reason]), reason, {"data": [], "layout": {}})


def figure(data: list[dict[str, Any]], layout: dict[str, Any], *, responsive: bool = True) -> dict[str, Any]:
    """Plotly's JSON for a transparent figure without a toolbar, which suits light and dark themes."""
    theme = {
        "template": {"layout": {}},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"color": INK, "size": 12, "family": "system-ui, sans-serif"},
    }
    config = {"displayModeBar": False} | ({"responsive": True} if responsive else {})
    return {"data": data, "layout": theme | layout, "config": config}


def width_px(text: str) -> float:
    """An estimate, for the figures' font."""
    return _CHARACTER_PX * (
        terminal_width(text) + 0.25 * sum(map(str.isupper, text)) + 0.7 * sum(map(text.count, "WMwm@"))
    )


def shortened(text: str, most: int) -> str:
    """On one line, and at most `most` Latin letters wide."""
    line = visible(" ".join(text[: 8 * most].split())) or "∅"
    if terminal_width(line) <= most and len(text) <= 8 * most:
        return line
    line = line[:most]
    while terminal_width(line) >= most:
        line = line[:-1]
    return line.rstrip() + "…"


def escape_label(text: str) -> str:
    """Escape a label: plotly reads tags and dollar signs, and MathJax reads backslashes."""
    return escape(text).replace("$", "&#36;").replace("\\", "&#92;")


def wrapped(text: str, room_px: float, most: int) -> list[str]:
    """At most `most` lines, in plotly's markup, that are each about `room_px` wide or less."""
    line = shortened(text, 100 * most)
    letters = max(2, int(len(line) * room_px / width_px(line)))
    lines = textwrap.wrap(line, letters)
    if len(lines) > most:
        lines[most - 1 :] = [" ".join(lines[most - 1 :])[: letters - 1].rstrip() + "…"]
    return list(map(escape_label, lines))


def hover_text(text: str, most: int) -> str:
    return "<br>".join(map(escape_label, textwrap.wrap(shortened(text, most), 64)))


def titled(title: str, width: int | None, height: int, **margin: int) -> dict[str, Any]:
    """A layout with a `title`, in plotly's markup. Without a `width`, the figure takes the page's."""
    return {
        "title": {"text": title, "font": {"size": 12}, "x": 0, "y": 1, "yanchor": "top", "pad": {"t": 12, "l": 1}},
        **({"width": width} if width else {}),
        "height": height,
        "margin": margin,
        "hoverlabel": {"bgcolor": "#20242b", "bordercolor": INK, "font": {"color": "#f2f3f5"}, "align": "left"},
        "showlegend": False,
    }
