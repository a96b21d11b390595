"""The sampler's array operations in MLX. All are lazy."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from nbkit.decoding.arrays import Array, ArrayOps


class MlxOps(ArrayOps):
    def array(self, values: Sequence[float] | Sequence[int], *, integer: bool = False) -> Array:
        return mx.array(np.asarray(values), dtype=mx.int32 if integer else mx.float32)

    def to_numpy(self, row: Array) -> Array:
        return np.array(row)

    def exp(self, row: Array) -> Array:
        return mx.exp(row)

    def cumsum(self, row: Array) -> Array:
        return mx.cumsum(row)

    def at_least(self, row: Array, floor: float) -> Array:
        return mx.maximum(row, floor)

    def where(self, condition: Array, yes: Array, no: Array) -> Array:
        return mx.where(condition, yes, no)

    def put(self, row: Array, ids: Array, values: Array | float) -> Array:
        changed = mx.array(row)
        changed[ids] = values
        return changed

    def top(self, row: Array, k: int) -> tuple[Array, Array]:
        ids = mx.argmax(row, keepdims=True) if k == 1 else mx.argpartition(-row, k - 1)[:k]
        ids = ids[mx.argsort(-row[ids])]
        return row[ids], ids

    def begin(self, *arrays: Array) -> None:
        mx.async_eval(*arrays)
