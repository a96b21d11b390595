"""An occlusion map, drawn over its image."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from nbkit.core.tokens import StopReason
from nbkit.results.views import heatmap, markup
from nbkit.results.views.cards import footer, footer_line
from nbkit.results.views.markup import QUIET, SMALL, View, attribute, block, escape, quoted, visible
from nbkit.results.views.pictures import beside, data_url

if TYPE_CHECKING:
    from nbkit.results.occlusion import Occlusion

_SIDE = 340
_LEAST_RANGE = 0.5  # nats; so that a map of nothing but noise stays pale
_LABELLED_PX = 34
_ABOUT = "Each cell was painted over, and the answer scored again. Its number is the logprob that the answer lost."


def occlusion_view(occlusion: Occlusion) -> View:
    drops, answer = occlusion.drops, "".join(occlusion.tokens)
    known = drops[np.isfinite(drops)]
    top = max(_LEAST_RANGE, np.abs(known).max(initial=0))
    scale = _SIDE / max(occlusion.image.size)
    width, height = (max(1, round(side * scale)) for side in occlusion.image.size)
    labelled = min(width / drops.shape[1], 2 * height / drops.shape[0]) >= _LABELLED_PX
    cells = "".join(_cell(occlusion, row, column, top, labelled) for row, column in np.ndindex(drops.shape))
    picture = (
        f"<div style='flex:none;position:relative;width:{width}px;height:{height}px;border:1px solid {markup.RULE}'>"
        f"<img src='{data_url(occlusion.image, 2 * _SIDE)}' alt='the image' "
        f"style='display:block;margin:0;width:{width}px;height:{height}px'>{cells}</div>"
    )
    state = _state(occlusion, done := int((~np.isnan(drops)).sum()))
    bar = markup.bar(done / drops.size, markup.BLUE, width="240px") if occlusion.profile.stop_reason is None else ""
    words = block(escape(answer), heatmap.TEXT) + block(_ABOUT, f"{QUIET};margin-top:8px") + _legend(top)
    body = beside(picture, words + block(escape(state), f"{SMALL};margin-top:8px") + bar)
    time_s = occlusion.profile.total_time_s
    facts = [f"{drops.shape[0]} × {drops.shape[1]} cells", time_s is not None and markup.seconds(time_s)]
    line = footer_line(occlusion.model, facts)
    grid = markup.aligned([["?" if math.isnan(drop) else f"{drop:6.2f}" for drop in row] for row in drops.round(2) + 0])
    return View(markup.card(body, footer(line)), visible("\n\n".join([answer, _ABOUT, grid, state, line])))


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
        f"The token that loses most is {quoted(occlusion._weakest(row, column))}"
    )


def _tint(share: float) -> str:
    return f"background-color:rgba({'245,115,20' if share > 0 else '40,120,220'},{0.7 * min(abs(share), 1):.2f})"


def _cell(occlusion: Occlusion, row: int, column: int, top: float, labelled: bool) -> str:
    rows, columns, _ = occlusion.token_drops.shape
    drop = float(occlusion.token_drops[row, column].sum())
    place = (
        f"position:absolute;left:{column / columns:.2%};top:{row / rows:.2%};width:{1 / columns:.2%};"
        f"height:{1 / rows:.2%};box-sizing:border-box;border:1px solid rgba(128,128,128,.35);line-height:0"
    )
    if math.isnan(drop):
        return f"<div style='{place};background-color:rgba(128,128,128,.55)'></div>"
    chip = f"display:inline-block;{markup.SANS};font-size:10px;line-height:14px;padding:0 3px;color:#fff"
    label = f"<span style='{chip};background-color:rgba(0,0,0,.65)'>{drop:.1f}</span>"
    title = f"{drop:.2f} nats; most by {quoted(occlusion._weakest(row, column))}"
    shown = label if labelled and abs(drop) >= max(0.05, top / 10) else ""
    return f"<div title={attribute(title)} style='{place};{_tint(drop / top)}'>{shown}</div>"


def _legend(top: float) -> str:
    chips = "".join(
        f"<span style='display:inline-block;padding:0 8px;{_tint(share)}'>{share * top:.1f}</span>"
        for share in (-1, -0.5, 0, 0.5, 1)
    )
    ramp = f"<span style='display:inline-block;border:1px solid {markup.RULE};border-radius:3px'>{chips}</span>"
    ends = [f"<span style='opacity:.72'>{words}</span>" for words in ("spoke against it", "nats; spoke for it")]
    return block(f"{ends[0]}  {ramp}  {ends[1]}", f"{SMALL};font-size:11px;margin-top:8px")
