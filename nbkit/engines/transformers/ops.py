"""The sampler's array operations on a torch device."""

from __future__ import annotations

from collections.abc import Sequence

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
