"""A direction, as a card: its length beside that of the stream that it is added to."""

from __future__ import annotations

from nbkit.core.identity import short_digest
from nbkit.results.direction import Direction
from nbkit.results.display import view_of
from nbkit.views.grids import titled
from nbkit.views.markup import GREY, ORANGE, QUIET, View, block, counted, escape
from nbkit.views.report_parts import bar_table, footer_line, headline, report


@view_of(Direction)
def direction_view(direction: Direction) -> View:
    norm, stream = direction.norm, direction.stream_norm
    figures, bars = {"layer": str(direction.layer), "length": f"{norm:.4g}"}, ""
    about = f"Steering adds this direction, times its strength, to the stream after layer {direction.layer}."
    if not norm:
        about += " It is zero, so that changes nothing."
    elif stream:
        figures["of the stream’s length"] = f"{norm / stream:.{int(norm < stream / 10)}%}"
        lengths = [("direction", norm, ORANGE), ("stream, on average", stream, GREY)]
        rows = [(name, length / max(norm, stream), colour, f"{length:.4g}") for name, length, colour in lengths]
        bars = bar_table(rows, len(rows), "margin-top:8px")
        about += f" At a strength of {stream / norm:.3g}, it is as long as the stream itself."
    facts = [counted(len(direction.vector), "dimension"), f"direction {short_digest(direction.vector.tobytes())}"]
    line = footer_line(direction.model, facts) if direction.model else " · ".join(facts)
    text = "Direction: " + ", ".join(
        f"{value} {name}" if "%" in value else f"{name} {value}" for name, value in figures.items()
    )
    return report(
        [titled("Direction"), headline(figures), bars, block(escape(about), f"{QUIET};margin-top:6px")],
        [text, about],
        line,
    )
