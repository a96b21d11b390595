"""Building blocks that keep any text as text, in light and dark themes alike.

JupyterLab's HTML export drops every `style` and `title`, and prints as text any tag but `div`, `pre`, `span`, `table`,
`tr`, `td`, `b`, `i`, `code`, `blockquote`, lists and links. So use `table` and `fold` for layout, put a space between
things that only a margin separates, and wrap any other tag in `styled`.
"""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nbkit.views.marimo_output import as_marimo

PLOTLY = "application/vnd.plotly.v1+json"

# Colours are translucent or inherited, so that one output suits every theme.
RULE = "rgba(128,128,128,.3)"
WASH = "rgba(128,128,128,.14)"
BLUE = "#3b8ed0"
ORANGE = "#f57314"
GREY = "#9aa1a9"
MONO = "font-family:ui-monospace,Menlo,Consolas,monospace"
SANS = "font-family:system-ui,sans-serif"
SMALL = f"{SANS};font-size:12px;line-height:1.6"
QUIET = f"{SMALL};opacity:.72"

# Controls, direction overrides, line separators and lone surrogates.
_HIDDEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\u2028\u2029\ud800-\udfff]")
# The export keeps classes, and its stylesheet hides this one and does nothing else to it.
_UNSEEN_IN_EXPORT = "jp-FileSize-hidden"
BAR_CHARACTERS = 12
# An untrusted notebook keeps only the first rule of each pair.
_WRAP = "overflow-wrap:break-word;overflow-wrap:anywhere"
_BREAK = "word-break:break-all;word-break:break-word"


@dataclass(frozen=True)
class View:
    """A static output: HTML, text for viewers without HTML, and optionally a figure for viewers with plotly.

    The figure is plotly's JSON as plain dicts, so that showing it does not import plotly.
    """

    html: str
    text: str
    figure: dict[str, Any] | None = None

    def _repr_html_(self) -> str:
        return self.html

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {**({PLOTLY: self.figure} if self.figure else {}), "text/html": self.html, "text/plain": self.text}

    def _display_(self) -> Any:
        """marimo calls this."""
        return as_marimo(self.html, self.figure)

    def __repr__(self) -> str:
        return self.text


def visible(text: str) -> str:
    """Spell out the characters that would act on a page or terminal instead of showing in it."""
    return _HIDDEN.sub(_spell, text)


def escape(text: str) -> str:
    return html.escape(visible(text), quote=False)


def attribute(text: str) -> str:
    """A quoted attribute value. Single quotes, because a notebook's JSON spends two bytes on a double one."""
    return "'" + escape(text).replace("'", "&#39;").replace('"', "&quot;").replace("\n", "&#10;") + "'"


def quoted(text: str) -> str:
    """A token's text on one line, with its whitespace showing."""
    return visible(text).replace(" ", "␣").replace("\n", "↵").replace("\t", "⇥") or "∅"


def block(content: str, style: str) -> str:
    """HTML whose whitespace is kept, and which MathJax leaves alone."""
    wrap = f"white-space:pre-wrap;word-break:normal;{_WRAP}"
    if MONO not in style and not _needs_pre(content):
        return f"<div style='{wrap};{style}'>{content}</div>"
    reset = "margin:0;padding:0;border:0;background-color:transparent;color:inherit;overflow:visible"
    # A parser drops a newline that directly follows <pre>.
    guard = "\n" if content.startswith("\n") else ""
    pre = f"<pre style='{reset};{wrap};{style}'>{guard}{content}</pre>"
    # In the export, this class gives a fixed-width font and the colours of terminal output.
    return f"<div class='jp-RenderedText' style='padding:0'>{pre}</div>"


def card(*parts: str) -> str:
    """The outer element of every view."""
    return f"<div class='nbkit' style='max-width:900px;padding:4px 0'>{''.join(parts)}</div>"


def styled(content: str, *, inline: bool = False) -> str:
    """HTML that is shown only where styles are kept."""
    tag, display = ("span", "inline") if inline else ("div", "block")
    return f"<{tag} class='{_UNSEEN_IN_EXPORT}' style='display:{display}'>{content}</{tag}>" if content else ""


def unstyled(content: str, *, inline: bool = False) -> str:
    """HTML that is shown only where styles are dropped."""
    tag = "span" if inline else "div"
    return f"<{tag} style='display:none'>{content}</{tag}>" if content else ""


def fold(summary: str, body: str, style: str = "", *, is_open: bool = False) -> str:
    """HTML that a click on `summary` shows. The export cannot fold, so there it is a quotation."""
    head = f"<summary style='{QUIET};cursor:pointer;display:list-item'>{summary}</summary>"
    details = f"<details{' open' * is_open} style='{style}'>{head}{body}</details>"
    return styled(details) + unstyled(f"<blockquote><div><i>{summary}</i></div>{_bare(body)}</blockquote>")


def notes(remarks: Iterable[str]) -> str:
    return "".join(block(escape(remark), f"{QUIET};margin-bottom:6px") for remark in remarks)


def bar(share: float, colour: str, *, start: float = 0.0, width: str = "100%") -> str:
    """A horizontal bar that fills `share` of a track, from `start`. The track is at most `width` long."""
    share = min(max(0.0, share), 1 - start)
    fill = f"margin-left:{start:.1%};width:{share:.1%};min-width:1px;background-color:{colour}"
    drawn = track(f"<span style='display:block;height:8px;border-radius:2px;{fill}'></span>", width, WASH)
    before, filled = round(BAR_CHARACTERS * start), round(BAR_CHARACTERS * share)
    return drawn + unstyled(("░" * before + "█" * filled).ljust(BAR_CHARACTERS, "░")[:BAR_CHARACTERS], inline=True)


def sparkline(shares: Iterable[float]) -> str:
    """Columns as characters, for values from 0 to 1."""
    return "".join("▁▂▃▄▅▆▇█"[round(7 * min(share, 1))] for share in shares)


def track(content: str, width: str, colour: str = "transparent") -> str:
    """A box that is `width` wide if there is room. Only a table cell shrinks like that."""
    box = f"display:table-cell;width:{width};min-width:36px;border-radius:2px;background-color:{colour}"
    outer = "display:inline-table;line-height:0;vertical-align:middle" + ";width:100%" * (width == "100%")
    return f"<span style='{outer}'><span style='{box}'>{content}</span></span>"


def breaking(content: str) -> str:
    """The style that lets a cell break a very long word, such as a URL, if it has one. A number is never broken."""
    return f"{_BREAK};min-width:80px" if re.search(r"\S{20}", re.sub("<[^>]*>", "", content)) else ""


def table(rows: Iterable[Iterable[str]], style: str = "", *, cell: str = "", widths: Sequence[str] = ()) -> str:
    """Rows of HTML cells, each in the style `cell`, and without the stripes and right-alignment of a notebook's tables.

    With `widths`, the table fills the page and its columns are fixed. Without, a table that cannot fit scrolls.
    """
    looks = "padding:2px 12px 2px 0;border:0;text-align:left;vertical-align:middle;line-height:1.6;white-space:pre-wrap"

    def entry(column: int, content: str) -> str:
        wrap = _WRAP if widths else f"overflow-wrap:normal;{breaking(content)}"
        width = f";width:{widths[column]}" if widths else ""
        content = block(content, f"{SMALL};{wrap};{_text_rules(cell)}") if _needs_pre(content) else content
        return f"<td style='{looks};{wrap};{cell}{width}'>{content}</td>"

    body = "".join(
        f"<tr style='background-color:transparent'>{''.join(entry(*each) for each in enumerate(row))}</tr>"
        for row in rows
    )
    layout = "table-layout:fixed;width:100%" if widths else "table-layout:auto"
    whole = f"<table style='{SMALL};margin:0;border:0;border-collapse:collapse;color:inherit;{layout}'>{body}</table>"
    return f"<div style='overflow-x:auto;{style}'>{whole}</div>"


def matrix(columns: Sequence[object], rows: Iterable[tuple[str, Iterable[tuple[str, str]]]], cell_px: int) -> str:
    """Numbers on a grid of tinted cells, with its rows and columns named.

    A row is its name in HTML, and each cell's HTML and style. A cell is `cell_px` wide where there is room.
    """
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


def aligned(rows: list[list[str]]) -> str:
    """A table as plain text."""
    widths = [max(map(terminal_width, column)) for column in zip(*rows, strict=True)]

    def padded(text: str, width: int) -> str:
        return text + " " * (width - terminal_width(text))

    return "\n".join("  ".join(map(padded, row, widths)).rstrip() for row in rows)


def terminal_width(text: str) -> int:
    """An East Asian character takes two columns."""
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def number(value: float | None, form: str) -> str:
    """In the format `form`, or a dash if it is unknown."""
    return "–" if value is None else format(value, form)


def seconds(value: float) -> str:
    if value < 1:
        return f"{value * 1000:.0f} ms" if value >= 0.01 else f"{value * 1000:.1f} ms"
    return f"{value:.1f} s"


def speed(value: float) -> str:
    return f"{value:,.0f} tokens/s" if value >= 10 else f"{value:.1f} tokens/s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _needs_pre(content: str) -> bool:
    """The export breaks a `<pre>` in mid-word, so only line breaks, tokens and what MathJax would read get one."""
    return any(mark in content for mark in ("\n", "$", "\\", "class='ansi-", MONO))


def _text_rules(style: str) -> str:
    return ";".join(rule for rule in style.split(";") if rule.startswith(("white-space", "overflow", "text-")))


def _bare(content: str) -> str:
    """This module's HTML, without what the export would drop or hide anyway."""
    content = re.sub(r"<img [^>]*>|<i title></i>|<style>[^<]*</style>", "", content)
    return re.sub(r"<[^>]*>", lambda tag: re.sub(r" (?:style|title)='[^']*'", "", tag[0]), content)


def _spell(match: re.Match[str]) -> str:
    code = ord(match[0])
    return chr(0x2400 + code) if code < 0x20 else f"⟨U+{code:04X}⟩"
