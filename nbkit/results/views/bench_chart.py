"""A benchmark as a chart: a panel for each measure, a group for each prompt length, and a bar for each model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbkit.results.views import markup
from nbkit.results.views.bench_table import MEASURES, Measure
from nbkit.results.views.figures import INK
from nbkit.results.views.labels import plotted
from nbkit.results.views.markup import RULE, SMALL, block, escape, visible
from nbkit.results.views.timeline import PLOTLY

if TYPE_CHECKING:
    from nbkit.results.benchmark import Benchmark, BenchRow

# Okabe and Ito's colour-blind-safe set, with grey in place of black. Further models repeat it with a pattern.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999"]
_PATTERNS = ["", "/", ".", "x"]


def bench_bundle(benchmark: Benchmark) -> dict[str, Any]:
    rows = [row for row in benchmark.rows if not row.error]
    names = list(dict.fromkeys(row.name for row in rows))
    measures = [measure for measure in MEASURES if any(row._spread(measure.key).median is not None for row in rows)]
    if not measures:
        nothing = "Nothing was measured."
        return {PLOTLY: {"data": [], "layout": {}}, "text/html": markup.notes([nothing]), "text/plain": nothing}
    rows.sort(key=lambda row: row.prompt_tokens)
    lines = [[row.name, f"{row.prompt_tokens:,}", *(measure.cell(row)[0] for measure in measures)] for row in rows]
    return {
        PLOTLY: _figure(rows, names, measures),
        "text/html": markup.card(*(_bars(rows, names, measure) for measure in measures)),
        "text/plain": visible(markup.aligned([["model", "prompt", *(each.title for each in measures)], *lines])),
    }


def _direction(measure: Measure) -> str:
    return f"{'higher' if measure.best is max else 'lower'} is better"


def _figure(rows: list[BenchRow], names: list[str], measures: list[Measure]) -> dict[str, Any]:
    axis = {"gridcolor": markup.WASH, "linecolor": RULE, "zeroline": False, "automargin": True, "fixedrange": True}
    lengths = list(dict.fromkeys(f"{row.prompt_tokens:,}" for row in rows))
    data: list[dict[str, Any]] = []
    tiers, legend_px = (len(measures) + 1) // 2, 20 * ((len(names) + 1) // 2)
    layout: dict[str, Any] = {
        "template": {"layout": {}},
        "height": 210 * tiers + legend_px,
        "margin": {"l": 40, "r": 10, "t": 48, "b": 44 + legend_px},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"color": INK, "size": 12, "family": "system-ui, sans-serif"},
        "grid": {"rows": tiers, "columns": 2, "pattern": "independent", "xgap": 0.2, "ygap": 0.45},
        "legend": {"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"},
        "showlegend": True,
        "barmode": "group",
        "bargap": 0.25,
        "bargroupgap": 0.08,
        "annotations": [],
    }
    for panel, measure in enumerate(measures):
        suffix = str(panel + 1) if panel else ""
        title = {"text": "prompt tokens", "standoff": 4, "font": {"size": 11}}
        order = {"type": "category", "categoryorder": "array", "categoryarray": lengths}
        layout[f"xaxis{suffix}"] = {**axis, **order, "showgrid": False, "title": title}
        layout[f"yaxis{suffix}"] = {**axis, "rangemode": "tozero", "nticks": 6}
        heading = f"<b>{measure.title}</b>, {measure.unit}<br>{_direction(measure)}"
        place = {"xref": f"x{suffix} domain", "x": 0, "xanchor": "left", "yref": f"y{suffix} domain", "y": 1}
        note = {"text": heading, "showarrow": False, "align": "left", "yanchor": "bottom", "yshift": 4}
        layout["annotations"].append({**place, **note})
        for index, name in enumerate(names):
            trace = _trace([row for row in rows if row.name == name], index, measure)
            data.append({**trace, "xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "showlegend": not panel})
    return {"data": data, "layout": layout, "config": {"displayModeBar": False, "responsive": True}}


def _trace(rows: list[BenchRow], index: int, measure: Measure) -> dict[str, Any]:
    spreads = [row._spread(measure.key) for row in rows]
    label, scale = plotted(rows[0].name), measure.per_unit
    pattern = {"shape": _PATTERNS[index // len(_COLOURS) % len(_PATTERNS)]}
    return {
        "type": "bar",
        "name": label,
        "legendgroup": str(index),
        "offsetgroup": str(index),
        "x": [f"{row.prompt_tokens:,}" for row in rows],
        "y": [None if median is None else median / scale for median, _, _ in spreads],
        "error_y": {
            "array": [(q3 - median) / scale if q3 and median else None for median, _, q3 in spreads],
            "arrayminus": [(median - q1) / scale if q1 and median else None for median, q1, _ in spreads],
            "color": INK,
            "thickness": 1.2,
            "width": 3,
        },
        "marker": {"color": _COLOURS[index % len(_COLOURS)], "line": {"width": 0}, "pattern": pattern},
        "hovertext": [f"{label}<br>{' '.join(measure.cell(row))}" for row in rows],
        "hoverinfo": "text",
    }


def _bars(rows: list[BenchRow], names: list[str], measure: Measure) -> str:
    medians = [row._spread(measure.key).median for row in rows]
    longest = max(filter(None, medians), default=1.0)
    cells = [
        [
            f"<span style='opacity:.72'>{row.prompt_tokens:,}</span>",
            escape(row.name),
            markup.bar(median / longest, _COLOURS[names.index(row.name) % len(_COLOURS)], width="320px"),
            f"<span style='white-space:nowrap'>{' '.join(measure.cell(row))}</span>",
        ]
        for row, median in zip(rows, medians, strict=True)
        if median is not None
    ]
    heading = f"<b>{measure.title}</b> <span style='opacity:.72'>by prompt tokens; {_direction(measure)}</span>"
    return block(heading, f"{SMALL};margin-top:8px") + markup.table(cells)
