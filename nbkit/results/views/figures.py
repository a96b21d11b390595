"""What the reports of analyses have in common: headline figures, headings and keys."""

from __future__ import annotations

from collections.abc import Mapping

from nbkit.results.views.markup import QUIET, SANS, SMALL, block, breaking, escape

ORANGE = "#f57314"
INK = "#848b94"
"""For a chart's text, in either theme."""


def headline(figures: Mapping[str, str]) -> str:
    """Large values, each over its name."""
    return "".join(
        f"<div style='{SANS};line-height:1.25;display:inline-block;margin-right:32px'>"
        f"<b style='display:block;font-size:24px;font-weight:600'>{value}</b> "
        f"<span style='{QUIET}'>{escape(name)}</span></div>"
        for name, value in figures.items()
    )


def heading(text: str) -> str:
    return block(f"<b>{text}</b>", f"{SMALL};margin-top:14px;margin-bottom:4px")


def named(name: str, *details: str) -> str:
    """A model's name over what it runs on, which in one cell leaves a narrow table more room."""
    under = block(escape(", ".join(filter(None, details))), f"{QUIET};font-size:11px;line-height:1.3")
    return block(f"<b>{escape(name)}</b>", f"{SMALL};min-width:76px;{breaking(escape(name))}") + under


def swatch(colour: str) -> str:
    return f"<span style='display:inline-block;width:8px;height:8px;background-color:{colour}'></span>"


def quiet(html: str) -> str:
    return f"<span style='opacity:.72'>{html}</span>"
