"""Patched runs, in batches. The positions before the first patch, and the blocks below each, are computed once."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import mlx.core as mx

from nbkit.decoding.arrays import Array
from nbkit.decoding.captures import EMBEDDING
from nbkit.decoding.edits import Edit, Sweep, edits_of
from nbkit.engines.mlx.blocks import Blocks, Tap, edit_tap
from nbkit.engines.mlx.caches import can_repeat, in_order, repeated

_CACHE_STEP = 256  # the tokens that a new KV cache has room for


class _CancelledError(Exception):
    """Leaves the model's forward pass between two blocks."""


class SweepRun:
    def __init__(self, blocks: Blocks, sweep: Sweep, cancelled: Callable[[], bool], chunk: int, pool: int) -> None:
        self._blocks, self._model, self._sweep, self._cancelled = blocks, blocks.model, sweep, cancelled
        self._chunk = chunk
        self._edits = [edit_tap(edit) for edit in edits_of([sweep.context], blocks.anatomy)]
        self._prefix = in_order(self._model.new_cache())
        self._shared = sweep.unchanged if can_repeat(self._prefix) else 0
        held = len(sweep.ids) if self._shared else max(len(sweep.ids), _CACHE_STEP)
        self._most_runs = max(1, pool // held)  # each has a KV cache of its own
        self._unpatched: dict[int, list[Array]] = {}  # the stream after a block, in each of the suffix's chunks

    def batches(self) -> Generator[Sequence[Array], None, None]:
        with suppress(_CancelledError):
            for positions in self._chunks(0, self._shared):
                self._forward(positions, 1, self._prefix, self._edits)
                mx.eval([cache.state for cache in self._prefix])
            if len(self._sweep.patches) > 1:
                self._run_unpatched({_last_unchanged(patch) for patch in self._sweep.patches} - {EMBEDDING})
            for patch in self._sweep.patches:
                assert patch.where is not None
                parts = _slices(0, len(patch.where), self._most_runs)
                yield [row for runs in parts for row in self._run_patched(patch, runs)]
        mx.clear_cache()

    def _run_unpatched(self, layers: Iterable[int]) -> None:
        def keep(layer: int, stream: Array) -> Array:
            self._unpatched.setdefault(layer, []).append(mx.array(stream))
            return stream

        caches, taps = self._caches(1), [Tap("stream", layer, partial(keep, layer)) for layer in layers]
        for positions in self._chunks(self._shared, len(self._sweep.ids)) if taps else ():
            self._forward(positions, 1, caches, [*self._edits, *taps])

    def _run_patched(self, patch: Edit, runs: slice) -> list[Array]:
        """Given the stream below the patch, lazy MLX skips those blocks, unless a later one needs their keys."""
        count, below = runs.stop - runs.start, _last_unchanged(patch)
        caches, streams = self._caches(count), self._unpatched.get(below)
        for index, positions in enumerate(self._chunks(self._shared, len(self._sweep.ids))):
            known = [Tap("stream", below, partial(_in_place_of, streams[index]))] if streams else []
            taps = [*self._edits, *known, edit_tap(patch, runs, positions)]
            logits = self._forward(positions, count, caches, taps, first=below + 1 if streams else 0)
        mx.eval(rows := logits[:, -1].astype(mx.float32))
        return list(rows)

    def _forward(self, positions: slice, count: int, caches: list[Any], taps: list[Tap], first: int = 0) -> Array:
        """Lazy logits at the last position. The blocks from `first` on are computed one by one, to stop in time."""
        ids, short = self._sweep.ids, self._model.short_context
        self._model.use_long_factors(short is not None and len(ids) > short)
        tokens = mx.array([[int(token) for token in ids[positions]]] * count)
        stops = [Tap("stream", layer, self._compute) for layer in range(first, self._blocks.anatomy.layers)]
        with self._blocks.tapped([*taps, *stops, self._blocks.last_position()]):
            return self._model.logits(tokens, caches)

    def _compute(self, stream: Array) -> Array:
        if self._cancelled():
            raise _CancelledError
        mx.eval(stream)
        return stream

    def _caches(self, count: int) -> list[Any]:
        if not self._shared:
            return in_order(self._model.new_cache())
        return [repeated(cache, count) for cache in self._prefix]

    def _chunks(self, start: int, stop: int) -> list[slice]:
        return _slices(start, stop, self._chunk)


def _last_unchanged(patch: Edit) -> int:
    """The last block that computes the same in all of this patch's runs."""
    return patch.layer if patch.site == "stream" else patch.layer - 1


def _in_place_of(known: Array, stream: Array) -> Array:
    return mx.broadcast_to(known, stream.shape)


def _slices(start: int, stop: int, size: int) -> list[slice]:
    return [slice(at, min(at + size, stop)) for at in range(start, stop, size)]
