"""Numbers on a grid of tinted cells, with its rows and columns named."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from nbkit.results.views.markup import SANS


def matrix(columns: Sequence[object], rows: Iterable[tuple[str, Iterable[tuple[str, str]]]], cell_px: int) -> str:
    """A row is its name in HTML, and each cell's HTML and style. A cell is `cell_px` wide where there is room."""
    box = "padding:3px 0;border:0;line-height:1.3;vertical-align:middle"
    cell = f"<td style='{box};text-align:center;width:{cell_px}px;{{1}}'>{{0}}</td>".format
    name = f"<td style='{box};text-align:right;padding-right:6px'>{{}}</td>".format
    head = "", [(str(column), "opacity:.72") for column in columns]
    body = "".join(
        f"<tr style='background-color:transparent'>{name(label)}{''.join(cell(*each) for each in cells)}</tr>"
        for label, cells in (head, *rows)
    )
    size = 11 if len(columns) < 10 else 10 if len(columns) < 14 else 9
    looks = f"{SANS};font-size:{size}px;color:inherit;margin:0;border:0;table-layout:auto"
    table = f"<table style='{looks};border-collapse:separate;border-spacing:1px'>{body}</table>"
    return f"<div style='overflow-x:auto'>{table}</div>"
