"""An occlusion map, drawn over its image."""

from __future__ import annotations

import math

import numpy as np

from nbkit.core.tokens import StopReason
from nbkit.results.display import view_of
from nbkit.results.occlusion import Occlusion, most_affected
from nbkit.views import heatmap, markup
from nbkit.views.markup import QUIET, SMALL, View, attribute, block, escape, quoted
from nbkit.views.pictures import LEFT_OUT, beside, data_url
from nbkit.views.report_parts import footer_line, quiet, ramp_box, report, time_fact

_SIDE = 340
_LEAST_RANGE = 0.5  # nats; so that a map of nothing but noise stays pale
_MARKED = 0.25  # of the range
_ABOUT = "Each cell was painted over, and the answer scored again. Its number is the logprob that the answer lost."


@view_of(Occlusion)
def occlusion_view(occlusion: Occlusion) -> View:
    drops, answer = occlusion.drops, "".join(occlusion.tokens)
    known = drops[np.isfinite(drops)]
    top = max(_LEAST_RANGE, np.abs(known).max(initial=0))
    state = _state(occlusion, done := int((~np.isnan(drops)).sum()))
    bar = markup.bar(done / drops.size, markup.BLUE, width="240px") if occlusion.profile.stop_reason is None else ""
    crowded = drops.shape[1] > 8
    lines = [(quiet(str(row)), [_entry(drop, top, crowded) for drop in each]) for row, each in enumerate(drops, 1)]
    numbers = markup.matrix(range(1, drops.shape[1] + 1), lines, 24 if crowded else 44) + _legend(top)
    above = block(escape(answer), heatmap.TEXT) + block(escape(state), f"{SMALL};margin-bottom:8px")
    picture = markup.styled(_picture(occlusion, top)) + LEFT_OUT
    parts = [above, beside(picture, numbers), block(_ABOUT, f"{QUIET};margin-top:8px"), bar]
    facts = [f"{drops.shape[0]} × {drops.shape[1]} cells", time_fact(occlusion.profile)]
    grid = markup.aligned([["?" if math.isnan(drop) else f"{drop:6.2f}" for drop in row] for row in drops.round(2) + 0])
    return report(parts, [answer, _ABOUT, grid, state], footer_line(occlusion.model, facts))


def _state(occlusion: Occlusion, done: int) -> str:
    drops = occlusion.drops
    if occlusion.profile.stop_reason != StopReason.COMPLETED:
        return f"{'Interrupted' if occlusion.profile.stop_reason else 'Covering cells'}: {done} of {drops.size}"
    row, column = map(int, np.unravel_index(drops.argmax(), drops.shape))
    if not drops[row, column] >= math.log(1.25):
        return "No single cell matters much to this answer."
    return (
        f"Row {row + 1}, column {column + 1} matters most: without it, the answer keeps "
        f"{100 * math.exp(-drops[row, column]):.2g}% of its probability. "
        f"The token that loses most is {quoted(most_affected(occlusion, row, column))}"
    )


def _hue(share: float) -> str:
    return "245,115,20" if share > 0 else "40,120,220"


def _tint(share: float) -> str:
    return f"background-color:rgba({_hue(share)},{0.7 * min(abs(share), 1):.2f})"


def _entry(drop: float, top: float, crowded: bool) -> tuple[str, str]:
    """In a crowded grid, a drop under a tenth of the range is a dot."""
    if math.isnan(drop):
        return "?", f"background-color:{markup.WASH}"
    places = 1 if crowded or top >= 2 else 2
    number = "·" if crowded and abs(drop) < top / 10 else f"{round(drop, places) + 0:.{places}f}"
    return number, _tint(drop / top)


def _picture(occlusion: Occlusion, top: float) -> str:
    """The image stays uncovered: a cell gets a frame, which is thicker for a larger drop."""
    width = max(1, round(_SIDE * occlusion.image.width / max(occlusion.image.size)))
    drops, cells = occlusion.drops, ""
    rows, columns = drops.shape
    for row, column in np.ndindex(rows, columns):
        drop, title = float(drops[row, column]), f"row {row + 1}, column {column + 1}"
        border = "1px solid rgba(128,128,128,.4)"
        if not math.isnan(drop):
            title += f": {drop:.2f} nats; most by {quoted(most_affected(occlusion, row, column))}"
        if (share := abs(drop) / top) >= _MARKED:
            border = f"{1 + min(share, 1) * (3 if max(rows, columns) <= 8 else 2):.0f}px solid rgb({_hue(drop)})"
        place = f"left:{column / columns:.2%};top:{row / rows:.2%};width:{1 / columns:.2%};height:{1 / rows:.2%}"
        style = f"position:absolute;{place};box-sizing:border-box;border:{border}"
        cells += f"<div title={attribute(title)} style='{style}'></div>"
    return (
        f"<div style='position:relative;width:{width}px;max-width:100%'>"
        f"<img src='{data_url(occlusion.image, 2 * _SIDE)}' alt='the image' "
        f"style='display:block;margin:0;width:100%'>{cells}</div>"
    )


def _legend(top: float) -> str:
    chips = "".join(
        f"<span style='display:inline-block;padding:0 8px;{_tint(share)}'>{share * top:.1f}</span>"
        for share in (-1, -0.5, 0, 0.5, 1)
    )
    legend = f"{quiet('spoke against it')}  {ramp_box(chips)}  {quiet('spoke for it')}"
    return markup.styled(block(legend, f"{SMALL};font-size:11px;margin-top:8px"))
