"""What the views of results have in common: the frame with its footer, headline figures, headings and keys."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.results.profile import ProfilingData
from nbkit.views.markup import (
    QUIET,
    RULE,
    SANS,
    SMALL,
    View,
    bar,
    block,
    breaking,
    card,
    escape,
    seconds,
    table,
    visible,
)


def report(html: Iterable[str], paragraphs: Iterable[str], line: str) -> View:
    """A view of these pieces of HTML, or these paragraphs of plain text, over the footer `line`."""
    return View(card(*html, footer(line)), visible("\n\n".join(filter(None, [*paragraphs, line]))))


def footer_line(model: ModelInfo, facts: Sequence[object]) -> str:
    """The model, its engine, and those of `facts` that are strings."""
    return " · ".join([model.name, model.engine, *(fact for fact in facts if isinstance(fact, str))])


def time_fact(profile: ProfilingData) -> str | None:
    return None if profile.total_time_s is None else seconds(profile.total_time_s)


def footer(line: str) -> str:
    lines = "".join(block(f"<i style='font-style:normal'>{escape(each)}</i>", QUIET) for each in line.split("\n"))
    return f"<div style='margin-top:8px;padding-top:5px;border-top:1px solid {RULE}'>{lines}</div>"


def partial_note(reason: StopReason | None, kept: str) -> list[str]:
    """A note for a run that ended early. `kept` says what the figures cover."""
    return {StopReason.USER: [f"Interrupted. {kept}"], StopReason.ERROR: [f"Failed. {kept}"], None: []}.get(reason, [])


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


def bar_table(rows: Sequence[tuple[str, float, str, str]], most: int, style: str) -> str:
    """A bar for each of the first `most` rows, which are a label, a share, a colour and a figure."""
    cells = [[escape(label), bar(share, colour, width="240px"), figure] for label, share, colour, figure in rows[:most]]
    return table([*cells, [f"and {len(rows) - most} more"]] if len(rows) > most else cells, style)


def ramp_box(chips: str) -> str:
    """The border around a legend's scale of tints."""
    return f"<span style='display:inline-block;border:1px solid {RULE};border-radius:3px'>{chips}</span>"


def swatch(colour: str) -> str:
    return f"<span style='display:inline-block;width:8px;height:8px;background-color:{colour}'></span>"


def quiet(html: str) -> str:
    return f"<span style='opacity:.72'>{html}</span>"
