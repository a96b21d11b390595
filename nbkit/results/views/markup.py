"""Building blocks that keep any text as text, in light and dark themes alike."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# Colours are translucent or inherited, so that one output suits every theme.
RULE = "rgba(128,128,128,.3)"
WASH = "rgba(128,128,128,.14)"
BLUE = "#3b8ed0"
MONO = "font-family:ui-monospace,Menlo,Consolas,monospace"
SANS = "font-family:system-ui,sans-serif"
SMALL = f"{SANS};font-size:12px;line-height:1.6"
QUIET = f"{SMALL};opacity:.72"

# Controls, direction overrides, line separators and lone surrogates.
_HIDDEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class View:
    """A static output: HTML, and text for viewers without it."""

    html: str
    text: str

    def _repr_html_(self) -> str:
        return self.html

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {"text/html": self.html, "text/plain": self.text}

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
    """HTML in a `<pre>`, which keeps MathJax off its dollar signs, less that element's usual looks."""
    reset = "margin:0;padding:0;border:0;background-color:transparent;color:inherit;overflow:visible"
    wrap = "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere"
    # A parser drops a newline that directly follows <pre>.
    guard = "\n" if content.startswith("\n") else ""
    return f"<pre style='{reset};{wrap};{style}'>{guard}{content}</pre>"


def card(*parts: str) -> str:
    return f"<div class='nbkit' style='max-width:900px;padding:4px 0'>{''.join(parts)}</div>"


def notes(remarks: Iterable[str]) -> str:
    return "".join(block(escape(remark), f"{QUIET};margin-bottom:6px") for remark in remarks)


def bar(share: float, colour: str, *, start: float = 0.0, width: str = "100%") -> str:
    """A horizontal bar that fills `share` of a track, from `start`."""
    box = "display:inline-block;height:8px;border-radius:2px"
    fill = f"margin-left:{start:.1%};width:{min(max(share, 0), 1 - start):.1%};min-width:1px;vertical-align:top"
    return (
        f"<span style='{box};width:{width};background-color:{WASH};line-height:0;vertical-align:middle'>"
        f"<span style='{box};{fill};background-color:{colour}'></span></span>"
    )


def table(rows: Iterable[Iterable[str]], style: str = "") -> str:
    """Rows of HTML cells, laid out without `<table>`, which notebooks stripe and right-align."""
    cell = "<span style='display:table-cell;padding:2px 14px 2px 0;vertical-align:middle'>{}</span>"
    body = "".join(f"<span style='display:table-row'>{''.join(map(cell.format, row))}</span>" for row in rows)
    return block(f"<span style='display:table'>{body}</span>", f"{SMALL};overflow-wrap:normal;{style}")


def aligned(rows: list[list[str]]) -> str:
    """A table as plain text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def seconds(value: float) -> str:
    if value < 1:
        return f"{value * 1000:.0f} ms" if value >= 0.01 else f"{value * 1000:.1f} ms"
    return f"{value:.1f} s"


def speed(value: float) -> str:
    return f"{value:,.0f} tokens/s" if value >= 10 else f"{value:.1f} tokens/s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _spell(match: re.Match[str]) -> str:
    code = ord(match[0])
    return chr(0x2400 + code) if code < 0x20 else f"⟨U+{code:04X}⟩"
