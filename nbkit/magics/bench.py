"""`%bench`."""

from __future__ import annotations

from IPython.core.magic import magics_class
from IPython.display import display

from nbkit.analysis.bench import bench
from nbkit.core.errors import InputError
from nbkit.magics.arguments import Command, Option
from nbkit.magics.commands import MODEL, variable_name
from nbkit.magics.declaring import NotebookMagics, magic
from nbkit.magics.watching import cell_output
from nbkit.models.base import Model
from nbkit.models.llm import LLM
from nbkit.results.benchmark import Benchmark
from nbkit.results.views.bench_chart import bench_bundle
from nbkit.results.views.bench_table import bench_view
from nbkit.results.views.live import LiveOutput

BENCH = Command(
    "%bench",
    "[A B ...] [options]",
    """
    Measure time to first token, prefill and decode speed and peak memory, at each prompt length.

    Each of A B ... is a variable or a source; without any, the current model is measured. A source is not left loaded.
    The result is also in _benchmark.
    """,
    [
        Option(("-o", "--output"), "Store the Benchmark in this variable.", "NAME", variable_name),
        Option(("-p", "--prompt-tokens"), "The prompt lengths (128 512).", "N ...", int, many=True),
        Option(("-n", "--new-tokens"), "Tokens to generate in each run (64).", "N", int),
        Option(("-r", "--repeats"), "Timed runs at each length, after one to warm up (5).", "N", int),
        Option(("--backends",), "Run each source on each of these engines.", "NAME ...", many=True),
        MODEL.flags["--n-threads"],
    ],
    most_positionals=16,
)


@magics_class
class BenchMagics(NotebookMagics):
    @magic(BENCH)
    def bench(self, line: str) -> None:
        with cell_output() as output:
            names, options = BENCH.parse(line)
            variable = options.pop("output", None)
            earlier = Benchmark.last
            with self._replacing("_benchmark", variable):
                models = {name: self._subject(name, "backends" in options) for name in names} or self._current()
                try:
                    result = bench(models, **options)
                except BaseException as error:
                    partial = None if Benchmark.last is earlier else Benchmark.last
                    if partial is not None and (
                        isinstance(error, KeyboardInterrupt) or any(row.model for row in partial.rows)
                    ):
                        self._keep_benchmark(partial, variable, output)
                    raise
            self._keep_benchmark(result, variable, output)

    def _subject(self, name: str, on_backends: bool) -> LLM | str:
        """A source that is loaded means that model, with its options, unless it is to run on other backends."""
        value = self.shelf._value(name)
        if isinstance(value, Model) or (not on_backends and self.shelf.matching(name)):
            return self.shelf.find(name, LLM)
        return value

    def _current(self) -> LLM:
        if (model := self.shelf.current(LLM)) is None:
            raise InputError("No model is current. Load one with %model, or name some, as in: %bench full q4")
        return model

    def _keep_benchmark(self, result: Benchmark, variable: str | None, output: LiveOutput) -> None:
        self._bind(result, "_benchmark", variable)
        output.finish(bench_view(result))
        if any(row.profiles for row in result.rows):
            display(bench_bundle(result), raw=True)
