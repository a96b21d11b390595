"""What the views of a model's inside are made of: a grid of tinted cells, its legend, and the figure around them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from nbkit.results.layered import Layered
from nbkit.views import markup
from nbkit.views.labels import span_label
from nbkit.views.markup import MONO, QUIET, SANS, SMALL, View, attribute, block, counted, escape, terminal_width
from nbkit.views.report_parts import footer_line, quiet, ramp_box, report

ABSENT = "border-bottom:1px dotted #888"
"""The style of a cell that has no value."""
LABEL = f"{MONO};font-size:11px;white-space:pre"
_LETTER_PX = 6.7
_TEXT_WIDTH = 110
_MOST_NUMBERED = 1000
Part: TypeAlias = View | str
"""A part of a figure. One that is only HTML is left out of the plain form."""


class Cell(NamedTuple):
    """`text` is printed if there is room and the cell is `numbered`, and is always in the plain form."""

    text: str
    style: str
    details: str
    numbered: bool = True


class Row(NamedTuple):
    """A row's cells may end early, and `after` is then written beside the last."""

    number: int
    label: str
    cells: Sequence[Cell]
    after: str = ""
    bold: bool = False


NO_CELL = Cell("–", ABSENT, "no value", numbered=False)


def token_row(result: Layered, span: range, cells: Sequence[Cell]) -> Row:
    return Row(span.start, span_label(result, span, 14), cells)


def grid(down: str, across: str, columns: Sequence[object], rows: Sequence[Row], *, square: bool = False) -> View:
    """A heatmap that shrinks with the page. `down` and `across` name its axes."""
    digits = max(len(str(row.number)) for row in rows)
    names = [f"{row.number:>{digits}} {row.label}".rstrip() for row in rows]
    left = round(_LETTER_PX * max(map(terminal_width, [down, *names]))) + 8
    right = round(_LETTER_PX * max(terminal_width(row.after) for row in rows)) + 6
    width = min(26 if square else 44, max(8, (900 - left - right) // len(columns) - 1))
    height = max(14, min(width, 26 if square else 20 if len(rows) <= 40 else 14))
    numbered = width >= 16 and len(rows) * len(columns) <= _MOST_NUMBERED
    align = "left" if any(row.label for row in rows) else "right"

    def label(html: str, style: str = "") -> str:
        return block(html, f"font-size:11px;white-space:pre;line-height:14px;overflow:hidden;{style}")

    def line(row: Row, name: str) -> str:
        number, text = quiet(name[:digits]), escape(name[digits:])
        first = label(number + (f"<b>{text}</b>" if row.bold else text), f"text-align:{align}")
        cells = "".join(_cell(cell, height if numbered and cell.numbered else 0) for cell in row.cells)
        after = label(escape(row.after), f"{MONO};text-align:left;opacity:.72") if row.after else ""
        rest = f"<td colspan={len(columns) + 1 - len(row.cells)} style='padding:0 0 0 4px'>{after}</td>"
        return _tr(f"<td style='padding:0 6px 0 0;{MONO}'>{first}</td>{cells}{rest}", height)

    step = 1 if len(columns) <= 16 else 2 if len(columns) <= 32 else 5
    tick = "<td style='padding:0;text-align:center;white-space:nowrap;opacity:.72'>{}</td>".format
    ticks = "".join(tick("" if at % step else column) for at, column in enumerate(columns))
    corner = f"<td style='padding:0 6px 0 0;width:{left - 6}px;text-align:{align};font-size:11px;opacity:.72'>"
    head = _tr(f"{corner}{down}</td>{ticks}<td style='padding:0;width:{right}px'></td>", 16)
    looks = f"{SANS};font-size:10px;color:inherit;margin:0;border:0;border-collapse:separate;border-spacing:1px"
    table = f"<table style='{looks};table-layout:fixed;width:100%'>{head}{''.join(map(line, rows, names))}</table>"
    title = block(across, f"{QUIET};font-size:11px;text-align:center;margin:0 {right}px 0 {left}px")
    drawn = f"<div style='max-width:{left + right + 3 + (width + 1) * len(columns)}px'>{title}{table}</div>"
    texts = [[cell.text for cell in row.cells] + [""] * (len(columns) - len(row.cells)) for row in rows]
    plain = banded([f"{down} / {across}", *names], list(zip(map(str, columns), *texts, strict=True)))
    return with_plain_form(drawn, plain)


def with_plain_form(html: str, text: str) -> View:
    """`html` where styles are kept, and `text` in the export and in a terminal."""
    return View(markup.styled(html) + markup.unstyled(block(escape(text), MONO)), text)


def banded(axis: Sequence[str], columns: Sequence[Sequence[str]]) -> str:
    """Columns as plain text, in as many bands as a terminal needs. Each band begins with `axis`."""
    bands: list[list[Sequence[str]]] = []
    room = 0
    for column in columns:
        if (width := max(map(terminal_width, column)) + 2) > room:
            bands.append([axis])
            room = _TEXT_WIDTH - max(map(terminal_width, axis))
        bands[-1].append(column)
        room -= width
    return "\n\n".join(markup.aligned([list(row) for row in zip(*band, strict=True) if any(row[1:])]) for band in bands)


def ramp(name: str, ticks: Iterable[tuple[str, str]], after: str = "") -> str:
    """A scale for a legend: its name, and a label and a style for each tick."""
    chips = "".join(f"<span style='display:inline-block;padding:0 6px;{style}'>{text}</span>" for text, style in ticks)
    return f"{quiet(name)}  {ramp_box(chips)}  {quiet(after)}"


def key(style: str, meaning: str) -> str:
    return f"<span style='display:inline-block;width:16px;height:10px;{style}'></span> {quiet(meaning)}"


def legend(*entries: str) -> str:
    kept = "".join(f"<span style='display:inline-block;margin:4px 12px 0 0'>{each}</span>" for each in entries if each)
    return markup.styled(block(kept, f"{SMALL};font-size:11px;margin-top:4px"))


def titled(title: str) -> str:
    return block(f"<b>{escape(title)}</b>", f"{SMALL};font-size:13px")


def sentence(text: str) -> View:
    return View(block(escape(text), f"{SMALL};margin-bottom:6px") if text else "", text)


def figure(result: Layered, title: str, parts: Iterable[Part], captions: Iterable[str]) -> View:
    """A title, `parts`, the captions and the footer."""
    views = [View(part, "") if isinstance(part, str) else part for part in parts]
    remarks = list(filter(None, captions))
    html = [titled(title), *(view.html for view in views)]
    html += [block(escape(remark), f"{QUIET};margin-top:6px") for remark in remarks]
    facts = [counted(len(result.layers), "layer"), counted(len(result.tokens), "token")]
    return report(html, [title, *(view.text for view in views), *remarks], footer_line(result.model, facts))


def short_number(value: float) -> str:
    """A count or a length, in about four characters."""
    if value >= 999_500:
        return f"{value:.0e}".replace("e+0", "e").replace("e+", "e")
    if value >= 999.5:
        return f"{value / 1000:.{int(value < 9950)}f}k"
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def _tr(cells: str, height: int) -> str:
    return f"<tr style='background-color:transparent;height:{height}px'>{cells}</tr>"


def _cell(cell: Cell, height: int) -> str:
    """With a `height`, its text is printed. A text that is too wide wraps out of sight, so no number is cut short."""
    box = f"height:{height}px;line-height:{height}px;overflow:hidden;text-align:center"
    text = f"<div style='{box}'>&#8203;{cell.text}</div>" if height else ""
    return f"<td style='padding:0;{cell.style}' title={attribute(cell.details)}>{text}</td>"
