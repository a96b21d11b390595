"""Patching: many runs in a call, in a context of their own, where they share the text's unchanged start."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import llama_cpp as lib
import numpy as np
from numpy.typing import NDArray

from nbkit.decoding.arrays import Array
from nbkit.decoding.captures import EMBEDDING
from nbkit.decoding.context import scales_of
from nbkit.decoding.edits import Edit, Sweep, edits_of
from nbkit.engines.llamacpp import native
from nbkit.engines.llamacpp.inside.editing import watch_for
from nbkit.engines.llamacpp.inside.hook import Watch
from nbkit.engines.llamacpp.inside.scratch import Cancelled, Loaded, Scratch
from nbkit.engines.llamacpp.inside.sites import Sites
from nbkit.engines.llamacpp.inside.tensors import Tensor

_TOKENS_A_CALL = 256
_MOST_RUNS = 32
_MOST_RECURRENT_RUNS = 4  # each has a state of its own, of tens of megabytes


def run_sweep(
    loaded: Loaded, sites: Sites, sweep: Sweep, cancelled: Callable[[], bool]
) -> Generator[Sequence[Array], None, None]:
    """A batch with more runs than one call takes is given in parts."""
    recurrent = lib.llama_model_is_recurrent(loaded.model) or lib.llama_model_is_hybrid(loaded.model)
    length, rest = len(sweep.ids), len(sweep.ids) - sweep.unchanged
    runs = min(_MOST_RECURRENT_RUNS if recurrent else _MOST_RUNS, max(map(_runs_of, sweep.patches), default=1))
    runs = max(1, min(runs, _TOKENS_A_CALL // rest))
    cells = sweep.unchanged + runs * rest
    if sites.has_long_rope:
        cells = loaded.sequence_cells + native.padded(1) * (length > (loaded.short_context or length))
        runs = min(runs, (cells - sweep.unchanged) // rest)
    tokens = min(_TOKENS_A_CALL, max(sweep.unchanged, runs * rest, runs + 1))
    sizes = {"n_seq_max": runs + 1, "n_outputs_max": runs + 1}
    with suppress(Cancelled), loaded.scratch(tokens, cells=cells, cancelled=cancelled, **sizes) as scratch:
        loaded.adapters.apply(scratch.context, scales_of(sweep.context))
        runner = _Runner(scratch, sites, sweep, loaded.window, cancelled)
        runner.feed(range(1), range(sweep.unchanged))
        for patch in sweep.patches:
            for first in range(0, _runs_of(patch), runs):
                yield runner.run(_part(patch, 0, slice(first, first + runs)))


class _Runner:
    """Sequence 0 holds the unchanged start, and each run is a copy of it."""

    def __init__(
        self, scratch: Scratch, sites: Sites, sweep: Sweep, window: int | None, cancelled: Callable[[], bool]
    ) -> None:
        self._scratch, self._sites, self._sweep, self._cancelled = scratch, sites, sweep, cancelled
        self._window = window if window and window < len(sweep.ids) else None
        self._edits = edits_of([sweep.context], sites.anatomy)

    def run(self, patch: Edit) -> Sequence[Array]:
        name = self._sites.per_layer_inputs
        if not name or patch.layer != EMBEDDING:
            return self._from_start(patch)
        # They are made from the embedding, but are no part of the stream, so they stay as they are without the patch.
        kept: list[NDArray[Any]] = []

        def restore(tensor: Tensor) -> None:
            with tensor.changed() as data:
                data[...] = kept.pop(0)

        reading, restoring = Watch(), Watch()
        reading.after[name].append(lambda tensor: kept.append(tensor.read()))
        restoring.after[name].append(restore)
        self._from_start(replace(patch, where=np.zeros((_runs_of(patch), 1, 1), bool)), reading)
        return self._from_start(patch, restoring)

    def feed(
        self, sequences: range, positions: range, patch: Edit | None = None, also: Watch | None = None
    ) -> Sequence[Array]:
        rows: Sequence[Array] = []
        for step in self._steps(positions, len(sequences)):
            if self._cancelled():
                raise Cancelled
            if self._window and step.start >= self._window:
                for sequence in sequences:
                    lib.llama_memory_seq_rm(self._scratch.memory, sequence, 0, step.start + 1 - self._window)
            tokens, edits = self._sweep.ids[step], [*self._edits, *([_part(patch, 1, step)] if patch else [])]
            watch = watch_for(edits, self._sites, len(sequences), len(tokens))
            watch.after |= also.after if also else {}
            rows = self._scratch.decode(sequences, step.start, tokens, 1, watch)
        return rows

    def _from_start(self, patch: Edit, also: Watch | None = None) -> Sequence[Array]:
        memory, sequences = self._scratch.memory, range(1, 1 + _runs_of(patch))
        for sequence in sequences:
            lib.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
        rows = self.feed(sequences, range(self._sweep.unchanged, len(self._sweep.ids)), patch, also)
        for sequence in sequences:
            lib.llama_memory_seq_rm(memory, sequence, -1, -1)
        return rows

    def _steps(self, positions: range, sequences: int) -> Iterator[slice]:
        """Past a window that llama.cpp ignores, each token sees other ones, so each needs a call of its own."""
        start, window = positions.start, self._window or positions.stop
        while start < positions.stop:
            stop = min(positions.stop, start + _TOKENS_A_CALL // sequences, max(window, start + 1))
            yield slice(start, stop)
            start = stop


def _runs_of(patch: Edit) -> int:
    return len(patch.values if patch.where is None else patch.where)


def _part(patch: Edit, axis: int, part: slice) -> Edit:
    """The patch for some of its runs, or some of its positions."""

    def cut(array: NDArray[Any]) -> NDArray[Any]:
        return array if array.shape[axis] == 1 else array[(slice(None),) * axis + (part,)]

    return replace(patch, values=cut(patch.values), where=None if patch.where is None else cut(patch.where))
