"""The sampler's array operations on a torch device."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from nbkit.decoding.arrays import Array, ArrayOps


class TorchOps(ArrayOps):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._wide = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64

    def array(self, values: Sequence[float] | Sequence[int], *, integer: bool = False) -> Array:
        return torch.tensor(values, dtype=torch.int64 if integer else torch.float32, device=self._device)

    def to_numpy(self, row: Array) -> Array:
        return row.cpu().numpy().copy()

    def exp(self, row: Array) -> Array:
        return row.exp()

    def cumsum(self, row: Array) -> Array:
        return row.cumsum(0, dtype=self._wide)

    def at_least(self, row: Array, floor: float) -> Array:
        return row.clamp(min=floor)

    def where(self, condition: Array, yes: Array, no: Array) -> Array:
        return torch.where(condition, yes, no)

    def put(self, row: Array, ids: Array, values: Array | float) -> Array:
        changed = row.clone()
        changed[ids] = values
        return changed

    def top(self, row: Array, k: int) -> tuple[Array, Array]:
        values, ids = row.topk(k)
        return values, ids

    def at(self, row: Array, index: Array | int) -> Array:
        """Indexing by a tensor of no dimensions would read it."""
        return row[index] if isinstance(index, int) else row.gather(0, index.reshape(1)).squeeze(0)

    def read(self, arrays: Sequence[Array]) -> list[Any]:
        """As one tensor of floats. Even float32 holds ids and ranks exactly, up to 16 million."""
        numbers = iter(torch.cat([array.reshape(-1).to(self._wide) for array in arrays]).tolist())
        parts = [
            list(map(float if each.is_floating_point() else int, islice(numbers, each.numel()))) for each in arrays
        ]
        return [part if array.ndim else part[0] for array, part in zip(arrays, parts, strict=True)]
