"""`%bench`."""

from __future__ import annotations

from nbkit.analysis.bench.api import bench
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError
from nbkit.magics.arguments import Command, Flag
from nbkit.magics.cell import Cell
from nbkit.magics.flags import flags_of, output_flag
from nbkit.models.base import Model
from nbkit.models.llm import LLM
from nbkit.results.benchmark import Benchmark
from nbkit.views.benchmark import benchmark_plot, benchmark_view

BENCH = Command(
    "%bench",
    "[A B ...] [options]",
    [
        output_flag("Benchmark"),
        Flag("-p --prompt-tokens N ...", "The prompt lengths. Default: 128 512.", int, many=True),
        Flag("-n --new-tokens N", "Tokens to generate in each run. Default: 64.", int),
        Flag("-r --repeats N", "Timed runs at each length, after one to warm up. Default: 5.", int),
        Flag("--backends NAME ...", "Run each source on each of these engines.", many=True),
        *flags_of(ModelConfig, ["n_threads"]),
    ],
    most_positionals=16,
)


def run_bench(cell: Cell) -> None:
    """Measure time to first token, prefill and decode speed and peak memory, at each prompt length.

    Each of A B ... is a variable or a source; without any, the current model is measured. A source is not left loaded.
    The result is also in _benchmark.
    """
    earlier = Benchmark.last
    with cell.replacing("_benchmark"):
        models = {name: _subject(cell, name) for name in cell.names} or cell.models.current(LLM)
        if models is None:
            raise InputError("No model is current. Load one with %model, or name some, as in: %bench full q4")
        try:
            result = bench(models, **cell.options)
        except BaseException as error:
            partial = None if Benchmark.last is earlier else Benchmark.last
            if partial is not None and (isinstance(error, KeyboardInterrupt) or any(row.model for row in partial.rows)):
                _keep(cell, partial)
            raise
    _keep(cell, result)


def _subject(cell: Cell, name: str) -> LLM | str:
    """A source that is loaded means that model, with its options, unless it is to run on other backends."""
    value = cell.models.named(name)
    if isinstance(value, Model) or ("backends" not in cell.options and cell.models.matching(name)):
        return cell.models.find(name, LLM)
    return value


def _keep(cell: Cell, result: Benchmark) -> None:
    cell.keep("_benchmark", result)
    cell.show(benchmark_view(result), any(row.profiles for row in result.rows) and benchmark_plot(result))
