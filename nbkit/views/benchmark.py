"""A benchmark as a table, with what failed and what it ran on, and as a bar chart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nbkit.core.machine import size_text
from nbkit.results.benchmark import Benchmark, BenchRow, spread
from nbkit.results.display import view_of
from nbkit.views import markup, plots
from nbkit.views.markup import SMALL, View, block, counted, escape, visible
from nbkit.views.plots import INK, escape_label
from nbkit.views.report_parts import named, quiet, report

# Okabe and Ito's colour-blind-safe set, with grey in place of black. Further models repeat it with a pattern.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999"]
_PATTERNS = ["", "/", ".", "x"]


class Measure(NamedTuple):
    key: str
    title: str
    show: Callable[[float], str]
    better: str
    unit: str
    per_unit: float = 1.0

    def cell(self, row: BenchRow) -> tuple[str, str]:
        """The median, and half the distance between the quartiles as a share of it."""
        median, q1, q3 = spread(row, self.key)
        if median is None:
            return "–", ""
        return self.show(median), "" if q1 is None or q3 is None or not median else f"±{(q3 - q1) / 2 / median:.0%}"


def _seconds(value: float) -> str:
    return f"{value:.2f} s" if 1 <= value < 10 else markup.seconds(value)


def _speed(value: float) -> str:
    return f"{value:,.0f} tok/s" if value >= 100 else f"{value:.1f} tok/s"


def _size(value: float) -> str:
    return f"{value / 1e9:.2f} GB" if value >= 1e9 else size_text(value)


MEASURES = [
    Measure("ttft_s", "first token", _seconds, "lower", "s"),
    Measure("prefill_speed", "prefill", _speed, "higher", "tokens/s"),
    Measure("decoding_speed", "decode", _speed, "higher", "tokens/s"),
    Measure("peak_memory_bytes", "peak memory", _size, "lower", "GB", 1e9),
]


@view_of(Benchmark)
def benchmark_view(benchmark: Benchmark) -> View:
    heads = ["prompt tokens", *(measure.title for measure in MEASURES)]
    html, text = [[quiet(head) for head in ("model", *heads)]], [["model", "engine", "threads", *heads]]
    for index, row in enumerate(benchmark.rows):
        engine, length = row.model.engine if row.model else "–", f"{row.prompt_tokens:,}"
        repeated = index and benchmark.rows[index - 1].name == row.name
        naming = "" if repeated else named(row.name, engine if row.model else "", _threads(row))
        html.append([naming, length, *(_cell(benchmark, row, measure) for measure in MEASURES)])
        figures = (" ".join(measure.cell(row)) for measure in MEASURES)
        text.append([row.name, engine, _threads(row) or "–", length, *figures])
    failures, lines = _failures(benchmark), _setup(benchmark)
    parts = [
        markup.notes(benchmark.notes),
        markup.table(html, "font-variant-numeric:tabular-nums", cell="vertical-align:bottom;padding-right:10px"),
        *(block(escape(failure), f"{SMALL};margin-top:6px") for failure in failures),
    ]
    return report(parts, [*benchmark.notes, markup.aligned(text), *failures], lines)


def _threads(row: BenchRow) -> str:
    if row.n_threads is None:
        return ""
    prefill = "" if row.n_threads_batch == row.n_threads else f", {row.n_threads_batch} for prefill"
    return counted(row.n_threads, "thread") + prefill


def _cell(benchmark: Benchmark, row: BenchRow, measure: Measure) -> str:
    """The best at its prompt length is in bold."""
    rivals = [other for other in benchmark.rows if other.prompt_tokens == row.prompt_tokens]
    known = [median for other in rivals if (median := spread(other, measure.key).median) is not None]
    value, variation = measure.cell(row)
    if len(known) > 1 and spread(row, measure.key).median == (max if measure.better == "higher" else min)(known):
        value = f"<b>{value}</b>"
    return f"{value} {quiet(variation)}"


def _failures(benchmark: Benchmark) -> list[str]:
    lengths: dict[tuple[str, str], list[str]] = {}
    for row in benchmark.rows:
        if row.error:
            lengths.setdefault((row.name, row.error), []).append(f"{row.prompt_tokens:,}")
    return [f"{name} failed at {' and '.join(each)}: {error}" for (name, error), each in lengths.items()]


def _setup(benchmark: Benchmark) -> str:
    hardware, runs, names = benchmark.hardware, benchmark.repeats, {row.name for row in benchmark.rows}
    method = f"median of {runs} runs ± half the interquartile range" if runs > 1 else "one run"
    lines = [
        [method, counted(benchmark.new_tokens, "new token"), "the best in bold" if len(names) > 1 else ""],
        [hardware["cpu"], counted(hardware["cores"], "core"), size_text(hardware["memory_bytes"]), hardware["gpu"]],
        [hardware["system"], *(f"{package} {version}" for package, version in benchmark.versions.items())],
    ]
    return "\n".join(" · ".join(filter(None, line)) for line in lines)


@plots.plot_of(Benchmark)
def benchmark_plot(benchmark: Benchmark) -> View:
    """A panel for each measure, a group for each prompt length, and a bar for each model."""
    rows = [row for row in benchmark.rows if not row.error]
    names = list(dict.fromkeys(row.name for row in rows))
    measures = [measure for measure in MEASURES if any(spread(row, measure.key).median is not None for row in rows)]
    if not measures:
        return plots.empty_plot("Nothing was measured.")
    rows.sort(key=lambda row: row.prompt_tokens)
    lines = [[row.name, f"{row.prompt_tokens:,}", *(measure.cell(row)[0] for measure in measures)] for row in rows]
    html = markup.card(*(_bars(rows, names, measure) for measure in measures))
    text = visible(markup.aligned([["model", "prompt", *(each.title for each in measures)], *lines]))
    return View(html, text, _figure(rows, names, measures))


def _figure(rows: list[BenchRow], names: list[str], measures: list[Measure]) -> dict[str, Any]:
    axis = {**plots.AXIS, "fixedrange": True}
    lengths = list(dict.fromkeys(f"{row.prompt_tokens:,}" for row in rows))
    data: list[dict[str, Any]] = []
    grid_rows, legend_px = (len(measures) + 1) // 2, 20 * ((len(names) + 1) // 2)
    layout: dict[str, Any] = {
        "height": 210 * grid_rows + legend_px,
        "margin": {"l": 40, "r": 10, "t": 48, "b": 44 + legend_px},
        "grid": {"rows": grid_rows, "columns": 2, "pattern": "independent", "xgap": 0.2, "ygap": 0.45},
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
        heading = f"<b>{measure.title}</b>, {measure.unit}<br>{measure.better} is better"
        place = {"xref": f"x{suffix} domain", "x": 0, "xanchor": "left", "yref": f"y{suffix} domain", "y": 1}
        note = {"text": heading, "showarrow": False, "align": "left", "yanchor": "bottom", "yshift": 4}
        layout["annotations"].append({**place, **note})
        for index, name in enumerate(names):
            trace = _trace([row for row in rows if row.name == name], index, measure)
            data.append({**trace, "xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "showlegend": not panel})
    return plots.figure(data, layout)


def _trace(rows: list[BenchRow], index: int, measure: Measure) -> dict[str, Any]:
    spreads = [spread(row, measure.key) for row in rows]
    label, scale = escape_label(rows[0].name), measure.per_unit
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
    medians = [spread(row, measure.key).median for row in rows]
    longest = max(filter(None, medians), default=1.0)
    cells = []
    for row, median in zip(rows, medians, strict=True):
        if median is not None:
            bar = markup.bar(median / longest, _COLOURS[names.index(row.name) % len(_COLOURS)], width="320px")
            figure = f"<span style='white-space:nowrap'>{' '.join(measure.cell(row))}</span>"
            cells.append([quiet(f"{row.prompt_tokens:,}"), escape(row.name), bar, figure])
    heading = f"<b>{measure.title}</b> " + quiet(f"by prompt tokens; {measure.better} is better")
    return block(heading, f"{SMALL};margin-top:8px") + markup.table(cells)
