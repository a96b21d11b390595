"""Whether confidence can be believed: the mean score of the answers in each bin of confidence."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nbkit.results.views import markup
from nbkit.results.views.figures import INK, quiet, swatch
from nbkit.results.views.labels import NARROW_PX
from nbkit.results.views.markup import BLUE, QUIET, RULE, block, counted
from nbkit.results.views.timeline import PLOTLY

if TYPE_CHECKING:
    import pandas as pd

_HEIGHT = 72
_GREY = "rgba(128,128,128,.55)"
_HEADS = ["confidence", "rows", "mean confidence", "mean score"]
_NONE = "No answer has a confidence, so there is no calibration to show."


def calibration_bundle(bins: pd.DataFrame) -> dict[str, Any]:
    filled = bins.dropna().to_dict("records")
    if not filled:
        return {PLOTLY: {"data": [], "layout": {}}, "text/html": markup.notes([_NONE]), "text/plain": _NONE}
    return {
        PLOTLY: _figure(filled),
        "text/html": markup.card(_table(filled)),
        "text/plain": markup.aligned([_HEADS, *map(_line, filled)]),
    }


def columns(bins: pd.DataFrame) -> str:
    """The plot without plotly: in each bin, a column for how sure the answers were and one for how right."""
    if not bins["rows"].any():
        return ""
    records = bins.to_dict("records")
    cell = "<span style='display:inline-block;width:{:.2f}%;text-align:center;{}'{}>{}</span>"
    pairs = labels = ""
    for each in records:
        both = _column(each["confidence"], _GREY) + _column(each["score"], BLUE) if each["rows"] else ""
        hover = f" title='{_detail(each)}'" if both else ""
        label = f"{each['low']:.0%}+\nn={each['rows']:,}" if both else f"{each['low']:.0%}+\n "
        pairs += cell.format(99.9 / len(records), "vertical-align:bottom", hover, both)
        labels += cell.format(99.9 / len(records), "white-space:pre;vertical-align:top", "", label)
    frame = f"border-top:1px dashed {RULE};border-bottom:1px solid {RULE};line-height:0;white-space:nowrap"
    strut = f"<span style='display:inline-block;height:{_HEIGHT}px;vertical-align:bottom'></span>"
    key = f"{swatch(_GREY)} mean confidence   {swatch(BLUE)} mean score   (0 to 100%, by bin of confidence)"
    plot = (
        f"<div style='max-width:520px'><div style='{frame}'>{strut}{pairs}</div>"
        f"{block(labels, f'{QUIET};font-size:10px;line-height:1.3;margin-top:2px')}</div>"
        f"{block(key, f'{QUIET};font-size:11px;margin-top:3px')}"
    )
    return markup.styled(plot) + markup.unstyled(_table(bins.dropna().to_dict("records")))


def _table(filled: list[Any]) -> str:
    rows = [_line(each) for each in filled]
    for row, each in zip(rows, filled, strict=True):
        row[-1] = f"{markup.bar(each['score'], BLUE, width='160px')} {row[-1]}"
    return markup.table([map(quiet, _HEADS), *rows])


def _line(each: Any) -> list[str]:
    return [_range(each), f"{each['rows']:,}", f"{each['confidence']:.0%}", f"{each['score']:.0%}"]


def _column(share: float, colour: str) -> str:
    size = f"width:34%;height:{max(1, _HEIGHT * share):.0f}px"
    return f"<span style='display:inline-block;vertical-align:bottom;{size};background-color:{colour}'></span>"


def _range(each: Any) -> str:
    return f"{100 * each['low']:.3g} to {100 * each['high']:.3g}%"


def _detail(each: Any) -> str:
    return f"{counted(each['rows'], 'row')}: confidence {each['confidence']:.0%}, score {each['score']:.0%}"


def _figure(filled: list[Any]) -> dict[str, Any]:
    most = max(each["rows"] for each in filled)
    ideal = {"x": [0, 1], "y": [0, 1], "mode": "lines", "line": {"color": INK, "width": 1, "dash": "dash"}}
    sizes = [6 + 16 * math.sqrt(each["rows"] / most) for each in filled]
    measured = {
        "x": [each["confidence"] for each in filled],
        "y": [each["score"] for each in filled],
        "mode": "lines+markers",
        "line": {"color": BLUE, "width": 1.5},
        "marker": {"color": BLUE, "size": sizes, "opacity": 1, "line": {"width": 0}},
        "cliponaxis": False,
        "hovertext": list(map(_detail, filled)),
        "hoverinfo": "text",
    }
    axis = {
        "range": [-0.04, 1.04],
        "tickformat": ".0%",
        "gridcolor": markup.WASH,
        "zeroline": False,
        "fixedrange": True,
    }
    layout = {
        "template": {"layout": {}},
        "width": NARROW_PX,
        "height": 360,
        "margin": {"l": 60, "r": 20, "t": 36, "b": 48},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"color": INK, "size": 12, "family": "system-ui, sans-serif"},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": {**axis, "title": {"text": "mean confidence"}},
        "yaxis": {**axis, "title": {"text": "mean score"}},
    }
    data = [
        {"type": "scatter", "name": "calibrated", "hoverinfo": "skip", **ideal},
        {"type": "scatter", "name": "bins, sized by rows", **measured},
    ]
    return {"data": data, "layout": layout, "config": {"displayModeBar": False}}
