"""A sweep of patches. What precedes a patch, in positions and in blocks, is computed only once where that is safe."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from nbkit.decoding.edits import Edit, Sweep
from nbkit.engines.transformers import kv_cache
from nbkit.engines.transformers.inside import Inside, Taps, TensorEdit


class CancelledError(Exception):
    """Ends a forward pass between two blocks."""


class SweepRunner:
    """Nothing stays on the model between two calls of `logits`.

    Args:
        inside: The model.
        sweep: The text and its patches.
        cancelled: Whether to stop.
        span: The most positions in one forward pass.
        pool: The most tokens that the runs of one pass may cache together.
        long: Whether the text has LongRoPE's long factors.
    """

    def __init__(
        self, inside: Inside, sweep: Sweep, cancelled: Callable[[], bool], *, span: int, pool: int, long: bool
    ) -> None:
        self._inside, self._sweep, self._cancelled, self._span, self._long = inside, sweep, cancelled, span, long
        self._group = max(1, pool // len(sweep.ids))
        self._shared = sweep.unchanged if kv_cache.is_attention_only(inside.sample_cache) else 0

    def logits(self, patch: Edit) -> torch.Tensor:
        """At the last position of each of the patch's runs."""
        assert patch.where is not None
        runs = len(patch.where)
        groups = [slice(at, min(at + self._group, runs)) for at in range(0, runs, self._group)]
        return torch.cat([self._patched(patch, group) for group in groups])

    def _patched(self, patch: Edit, group: slice) -> Any:
        runs, before = group.stop - group.start, _last_unchanged(patch)
        stream = self._streams.get(before)

        def tap(taps: Taps, positions: slice) -> None:
            if stream is not None:
                taps.resume_after(before, stream)
            values, where = (_part(each, group, positions) for each in (patch.values, patch.where))
            edit = TensorEdit.of(replace(patch, values=values, where=where), self._inside.model.device)
            taps.at(edit.site, edit.layer, edit.apply)

        return self._read(runs, self._shared, len(self._sweep.ids), self._prefix_for(runs), tap)[0]

    @cached_property
    def _prefix(self) -> Any:
        return self._read(1, 0, self._shared, None, lambda *_: None)[1]

    def _prefix_for(self, runs: int) -> Any:
        return kv_cache.repeated(self._prefix, runs) if self._shared else None

    @cached_property
    def _streams(self) -> dict[int, torch.Tensor]:
        """The unpatched stream after each block that a run may start from.

        A bypassed block caches nothing, so that is only for a text whose rest takes one pass.
        """
        layers = {layer for layer in map(_last_unchanged, self._sweep.patches) if layer >= 0}
        streams: dict[int, torch.Tensor] = {}

        def keep(layer: int, stream: torch.Tensor) -> None:
            streams[layer] = stream.clone()

        def tap(taps: Taps, _: slice) -> None:
            for layer in layers:
                taps.at("stream", layer, partial(keep, layer))

        if layers and len(self._sweep.ids) - self._shared <= self._span and self._inside.skips_blocks(self._check):
            self._read(1, self._shared, len(self._sweep.ids), self._prefix_for(1), tap)
        return streams

    def _read(self, runs: int, start: int, stop: int, cache: Any, tap: Callable[[Taps, slice], None]) -> Any:
        """The last logits and the cache, after these positions of the text."""
        for at in range(start, stop, self._span):
            positions = slice(at, min(at + self._span, stop))
            with self._inside.hooked([self._sweep.context]) as taps:
                taps.between_blocks(self._check)
                taps.last_logits_only()
                tap(taps, positions)
                logits, cache = self._inside.run([list(self._sweep.ids[positions])] * runs, cache, at, self._long)
        return logits[:, -1], cache

    def _check(self) -> None:
        if self._cancelled():
            raise CancelledError


def _last_unchanged(patch: Edit) -> int:
    """The last block that runs alike with the patch and without."""
    return patch.layer - (patch.site == "heads")


def _part(array: Any, runs: slice, positions: slice) -> Any:
    """An axis of size 1 stands for all."""
    return array[runs if array.shape[0] > 1 else slice(None), positions if array.shape[1] > 1 else slice(None)]
