"""Speed and memory, measured over models and prompt lengths."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.results.profile import ProfilingData

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

_TIMED = ("ttft_s", "prefill_speed", "decoding_speed")
_COUNTED = {"read_tokens": "prompt_tokens", "cached_tokens": "cached_tokens", "generated_tokens": "generated_tokens"}
_HOST_ONLY = ("llama_cpp", "onnx")


class Spread(NamedTuple):
    """A median, and its quartiles if there was more than one run."""

    median: float | None = None
    q1: float | None = None
    q3: float | None = None


@dataclass(frozen=True, kw_only=True)
class BenchRow:
    """One model at one prompt length. `profiles` has each timed run, and `model` is `None` if it did not load."""

    name: str
    model: ModelInfo | None
    prompt_tokens: int
    profiles: tuple[ProfilingData, ...] = ()
    peak_memory_bytes: int | None = None
    error: str | None = None
    n_threads: int | None = None
    n_threads_batch: int | None = None

    @property
    def _memory_is_partial(self) -> bool:
        """These engines do not say what they hold on a GPU."""
        return self.model is not None and self.model.device != "cpu" and self.model.backend in _HOST_ONLY

    def _spread(self, measure: str) -> Spread:
        if measure == "peak_memory_bytes":
            return Spread(None if self._memory_is_partial else self.peak_memory_bytes)
        values = [value for profile in self.profiles if (value := getattr(profile, measure)) is not None]
        return Spread(*np.percentile(values, [50, 25, 75]).tolist()) if len(values) > 1 else Spread(*values)


@dataclass(frozen=True, kw_only=True, repr=False)
class Benchmark:
    """`hardware` and `versions` are those of the machine that ran `bench`, which a server's need not be."""

    last: ClassVar[Benchmark | None] = None
    """The latest result. After an interrupt, it holds the rows that were finished."""

    rows: list[BenchRow]
    new_tokens: int
    repeats: int
    hardware: dict[str, Any]
    versions: dict[str, str]
    stop_reason: StopReason
    _remarks: tuple[str, ...] = ()

    @property
    def notes(self) -> list[str]:
        """Why a figure is missing, or is not quite what was asked for."""
        notes = list(self._remarks)
        if self.stop_reason is StopReason.USER:
            notes.insert(0, "Interrupted. The rows that were finished are kept in nbkit.Benchmark.last.")
        for row in self.rows:
            read, cached, generated = (row._spread(measure).median for measure in _COUNTED.values())
            if read not in (None, row.prompt_tokens):
                notes.append(f"{row.name} takes text, so its prompts are only near these lengths. See read_tokens.")
            if cached and cached > row.prompt_tokens / 10:
                notes.append(f"{row.name} had part of its prompts cached. See cached_tokens.")
            if generated is not None and generated < self.new_tokens:
                notes.append(f"{row.name} ended its answers early. See generated_tokens.")
            if row._memory_is_partial:
                notes.append(f"The memory of {row.name} is unknown: its engine does not report what it holds on a GPU.")
        return list(dict.fromkeys(notes))

    def to_frame(self) -> pd.DataFrame:
        """One row for each model and prompt length: medians, with their quartiles in the `_q1` and `_q3` columns."""
        import pandas as pd

        timed = [measure + ending for measure in _TIMED for ending in ("", "_q1", "_q3")]
        numbers = [*timed, "peak_memory_bytes", *_COUNTED, "n_threads", "n_threads_batch"]
        rows = [
            [
                row.name,
                row.model and row.model.engine,
                row.prompt_tokens,
                *(value for measure in _TIMED for value in row._spread(measure)),
                row._spread("peak_memory_bytes").median,
                *(row._spread(measure).median for measure in _COUNTED.values()),
                row.n_threads,
                row.n_threads_batch,
                row.error,
            ]
            for row in self.rows
        ]
        frame = pd.DataFrame(rows, columns=["model", "engine", "prompt_tokens", *numbers, "error"])
        frame = frame.astype(dict.fromkeys(numbers, float))
        frame.attrs.update(hardware=dict(self.hardware), versions=dict(self.versions))
        return frame

    def plot(self) -> Figure:
        """A plotly figure, with a panel for each measure."""
        from nbkit.results.views.bench_chart import bench_bundle
        from nbkit.results.views.chart import Chart

        return Chart.of(bench_bundle(self))

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbkit.results.views.bench_table import bench_view

        return bench_view(self)._repr_mimebundle_()

    def __repr__(self) -> str:
        return f"Benchmark({', '.join(dict.fromkeys(repr(row.name) for row in self.rows))}, rows={len(self.rows)})"
