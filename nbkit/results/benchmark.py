"""Speed and memory, measured over models and prompt lengths."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.results.codec import from_json
from nbkit.results.display import draw
from nbkit.results.profile import ProfilingData
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

_TIMED = ("ttft_s", "prefill_speed", "decoding_speed")
_COUNTED = {"read_tokens": "prompt_tokens", "cached_tokens": "cached_tokens", "generated_tokens": "generated_tokens"}
_NO_GPU_MEMORY_REPORT = ("llama_cpp", "onnx")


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


def spread(row: BenchRow, measure: str) -> Spread:
    """The median and quartiles, over the row's runs, of an attribute of `ProfilingData`."""
    if measure == "peak_memory_bytes":
        return Spread(None if _memory_is_partial(row) else row.peak_memory_bytes)
    values = [value for profile in row.profiles if (value := getattr(profile, measure)) is not None]
    return Spread(*np.percentile(values, [50, 25, 75]).tolist()) if len(values) > 1 else Spread(*values)


def _memory_is_partial(row: BenchRow) -> bool:
    return row.model is not None and row.model.device != "cpu" and row.model.backend in _NO_GPU_MEMORY_REPORT


@dataclass(frozen=True, kw_only=True, repr=False)
class Benchmark(Result, format="benchmark"):
    """Speed and memory, measured over models and prompt lengths. `nbkit.bench` returns it.

    A notebook shows it as a table, with the best figures in bold.

    Attributes:
        last: The latest result, on the class. After an interrupt, it holds the rows that were finished.
        rows: One for each model and prompt length, with a `ProfilingData` for each timed run in its `profiles`.
        new_tokens: The tokens generated in each run.
        repeats: The timed runs in each row.
        hardware: `cpu`, `cores`, `memory_bytes`, `gpu`, `system` and `date`. They describe the machine that ran
            `bench`, which may not be a server's.
        versions: The versions of Python, nbkit and the engines' packages on that machine.
        stop_reason: `completed`, or else why the run ended early.

    Examples:
        >>> from transformers import pipeline
        >>> pipe = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> model = nbkit.load(pipe.model, tokenizer=pipe.tokenizer)
        >>> result = nbkit.bench({"smol": model}, prompt_tokens=8, new_tokens=2, repeats=1)
        >>> [(row.name, row.prompt_tokens, len(row.profiles)) for row in result.rows]
        [('smol', 8, 1)]
    """

    last: ClassVar[Benchmark | None] = None

    rows: list[BenchRow]
    new_tokens: int
    repeats: int
    hardware: dict[str, Any]
    versions: dict[str, str]
    stop_reason: StopReason
    _remarks: tuple[str, ...] = ()

    @property
    def notes(self) -> list[str]:
        """Sentences on why a figure is missing, or is not quite what was asked for.

        Examples:
            >>> from transformers import pipeline
            >>> pipe = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> model = nbkit.load(pipe.model, tokenizer=pipe.tokenizer)
            >>> result = nbkit.bench({"smol": model}, prompt_tokens=8, new_tokens=2, repeats=1)
            >>> result.notes
            ['smol was timed in this process, and its memory is unknown: ...']
        """
        notes = list(self._remarks)
        if self.stop_reason is StopReason.USER:
            notes.insert(0, "Interrupted. The rows that were finished are kept in nbkit.Benchmark.last.")
        for row in self.rows:
            read, cached, generated = (spread(row, measure).median for measure in _COUNTED.values())
            if read not in (None, row.prompt_tokens):
                notes.append(f"{row.name} takes text, so its prompts are only near these lengths. See read_tokens.")
            if cached and cached > row.prompt_tokens / 10:
                notes.append(f"{row.name} had part of its prompts cached. See cached_tokens.")
            if generated is not None and generated < self.new_tokens:
                notes.append(f"{row.name} ended its answers early. See generated_tokens.")
            if _memory_is_partial(row):
                notes.append(f"The memory of {row.name} is unknown: its engine does not report what it holds on a GPU.")
        return list(dict.fromkeys(notes))

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each model and prompt length. Its `attrs` hold `hardware` and `versions`.

        Returns:
            The columns `model`, `engine` and `prompt_tokens`; the medians `ttft_s`, `prefill_speed` and
            `decoding_speed` (tokens a second), each with its quartiles in `_q1` and `_q3` columns;
            `peak_memory_bytes`; the engine's own counts `read_tokens`, `cached_tokens` and `generated_tokens`;
            `n_threads`, `n_threads_batch` and `error`.

        Examples:
            >>> from transformers import pipeline
            >>> pipe = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> model = nbkit.load(pipe.model, tokenizer=pipe.tokenizer)
            >>> result = nbkit.bench({"smol": model}, prompt_tokens=8, new_tokens=2, repeats=1)
            >>> result.to_frame()[["model", "read_tokens", "generated_tokens"]].values.tolist()
            [['smol', 8.0, 2.0]]
        """
        import pandas as pd

        timed = [measure + ending for measure in _TIMED for ending in ("", "_q1", "_q3")]
        numbers = [*timed, "peak_memory_bytes", *_COUNTED, "n_threads", "n_threads_batch"]
        rows = [
            [
                row.name,
                row.model and row.model.engine,
                row.prompt_tokens,
                *(value for measure in _TIMED for value in spread(row, measure)),
                spread(row, "peak_memory_bytes").median,
                *(spread(row, measure).median for measure in _COUNTED.values()),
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
        """A plotly figure, with a panel for each measure and a bar for each model and prompt length.

        Examples:
            >>> from transformers import pipeline
            >>> pipe = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> model = nbkit.load(pipe.model, tokenizer=pipe.tokenizer)
            >>> result = nbkit.bench({"smol": model}, prompt_tokens=8, new_tokens=2, repeats=1)
            >>> result.plot().data[0].x
            ('8',)
        """
        return draw(self, "plot")

    def _check(self) -> None:
        kinds = {"cpu": str | None, "gpu": str | None, "system": str, "cores": int, "memory_bytes": int}
        for name, kind in kinds.items():
            from_json(self.hardware[name], kind)

    def __repr__(self) -> str:
        return f"Benchmark({', '.join(dict.fromkeys(repr(row.name) for row in self.rows))}, rows={len(self.rows)})"
