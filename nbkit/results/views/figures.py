"""What the reports of analyses have in common: headline figures, headings and keys."""

from __future__ import annotations

from collections.abc import Mapping

from nbkit.results.views.markup import QUIET, SANS, SMALL, block, escape

ORANGE = "#f57314"
INK = "#848b94"
"""For a chart's text, in either theme."""


def headline(figures: Mapping[str, str]) -> str:
    """Large values, each over its name."""
    spans = (
        "<span style='display:inline-block;margin-right:36px'>"
        f"<span style='font-size:24px;font-weight:600'>{value}</span>\n"
        f"<span style='{QUIET}'>{escape(name)}</span></span>"
        for name, value in figures.items()
    )
    return block("".join(spans), f"{SANS};line-height:1.25")


def heading(text: str) -> str:
    return block(text, f"{SMALL};font-weight:600;margin-top:14px;margin-bottom:4px")


def swatch(colour: str) -> str:
    return f"<span style='display:inline-block;width:8px;height:8px;background-color:{colour}'></span>"


def quiet(html: str) -> str:
    return f"<span style='opacity:.72'>{html}</span>"
