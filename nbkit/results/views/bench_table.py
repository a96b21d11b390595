"""A benchmark as a table, with what failed and what it ran on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from nbkit.core.machine import size_text
from nbkit.results.views import markup
from nbkit.results.views.cards import footer
from nbkit.results.views.figures import named, quiet
from nbkit.results.views.markup import SMALL, View, block, counted, escape, visible

if TYPE_CHECKING:
    from nbkit.results.benchmark import Benchmark, BenchRow


class Measure(NamedTuple):
    key: str
    title: str
    show: Callable[[float], str]
    best: Callable[..., float]
    unit: str
    per_unit: float = 1.0

    def cell(self, row: BenchRow) -> tuple[str, str]:
        """The median, and half the distance between the quartiles as a share of it."""
        median, q1, q3 = row._spread(self.key)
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
    Measure("ttft_s", "first token", _seconds, min, "s"),
    Measure("prefill_speed", "prefill", _speed, max, "tokens/s"),
    Measure("decoding_speed", "decode", _speed, max, "tokens/s"),
    Measure("peak_memory_bytes", "peak memory", _size, min, "GB", 1e9),
]


def bench_view(benchmark: Benchmark) -> View:
    heads = ["prompt tokens", *(measure.title for measure in MEASURES)]
    html, text = [[quiet(head) for head in ("model", *heads)]], [["model", "engine", "threads", *heads]]
    for index, row in enumerate(benchmark.rows):
        engine, length = row.model.engine if row.model else "–", f"{row.prompt_tokens:,}"
        repeated = index and benchmark.rows[index - 1].name == row.name
        naming = "" if repeated else named(row.name, engine if row.model else "", _threads(row))
        html.append([naming, length, *(_cell(benchmark, row, measure) for measure in MEASURES)])
        figures = (" ".join(measure.cell(row)) for measure in MEASURES)
        text.append([row.name, engine, _threads(row) or "–", length, *figures])
    failures, lines = _failures(benchmark), _circumstances(benchmark)
    parts = [
        markup.notes(benchmark.notes),
        markup.table(html, "font-variant-numeric:tabular-nums", cell="vertical-align:bottom;padding-right:10px"),
        *(block(escape(failure), f"{SMALL};margin-top:6px") for failure in failures),
        footer(lines),
    ]
    return View(markup.card(*parts), visible("\n\n".join([*benchmark.notes, markup.aligned(text), *failures, lines])))


def _threads(row: BenchRow) -> str:
    if row.n_threads is None:
        return ""
    prefill = "" if row.n_threads_batch == row.n_threads else f", {row.n_threads_batch} for prefill"
    return counted(row.n_threads, "thread") + prefill


def _cell(benchmark: Benchmark, row: BenchRow, measure: Measure) -> str:
    """The best at its prompt length is in bold."""
    rivals = (other._spread(measure.key).median for other in benchmark.rows if other.prompt_tokens == row.prompt_tokens)
    known = [median for median in rivals if median is not None]
    value, spread = measure.cell(row)
    if len(known) > 1 and row._spread(measure.key).median == measure.best(known):
        value = f"<b>{value}</b>"
    return f"{value} {quiet(spread)}"


def _failures(benchmark: Benchmark) -> list[str]:
    lengths: dict[tuple[str, str], list[str]] = {}
    for row in benchmark.rows:
        if row.error:
            lengths.setdefault((row.name, row.error), []).append(f"{row.prompt_tokens:,}")
    return [f"{name} failed at {' and '.join(each)}: {error}" for (name, error), each in lengths.items()]


def _circumstances(benchmark: Benchmark) -> str:
    hardware, names = benchmark.hardware, {row.name for row in benchmark.rows}
    method = (
        f"median of {benchmark.repeats} runs ± half the interquartile range" if benchmark.repeats > 1 else "one run"
    )
    lines = [
        [method, counted(benchmark.new_tokens, "new token"), "the best in bold" if len(names) > 1 else ""],
        [hardware["cpu"], counted(hardware["cores"], "core"), size_text(hardware["memory_bytes"]), hardware["gpu"]],
        [hardware["system"], *(f"{package} {version}" for package, version in benchmark.versions.items())],
    ]
    return "\n".join(" · ".join(filter(None, line)) for line in lines)
