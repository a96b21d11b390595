"""The few array operations that the sampler needs, so that logits can stay on their device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""One row of an engine's own array type: it has arithmetic, indexing, `max`, `sum` and `tolist`."""


# exp(-80) is nothing beside 1 in float32. The floor keeps out slow denormals, and 0 × -inf.
_FLOOR = -80.0


class ArrayOps(Protocol):
    def array(self, values: Sequence[float] | Sequence[int], *, integer: bool = False) -> Array: ...

    def to_numpy(self, row: Array) -> Array:
        """A copy on the host."""

    def exp(self, row: Array) -> Array: ...

    def cumsum(self, row: Array) -> Array: ...

    def at_least(self, row: Array, floor: float) -> Array: ...

    def where(self, condition: Array, yes: Array, no: Array) -> Array: ...

    def put(self, row: Array, ids: Array, values: Array | float) -> Array:
        """A copy of `row` with `values` at `ids`."""

    def top(self, row: Array, k: int) -> tuple[Array, Array]:
        """The `k` largest values, largest first, and their ids."""

    def begin(self, *arrays: Array) -> None:
        """Start computing these without waiting for them. Only a lazy library has anything to do."""
        return

    def totals(self, row: Array, value: Array) -> tuple[Array, ...]:
        """The peak; the sums of exp(d) and d exp(d), where d = row - peak; and how many exceed `value`."""
        peak = row.max()
        shifted = self.at_least(row - peak, _FLOOR)
        weights = self.exp(shifted)
        return peak, weights.sum(), (weights * shifted).sum(), (row > value).sum()


class NumpyOps(ArrayOps):
    def __init__(self) -> None:
        self._scratch = np.empty((2, 0), dtype=np.float32)

    def totals(self, row: Array, value: Array) -> tuple[Array, ...]:
        """In place, since making arrays the size of a vocabulary costs more than the arithmetic."""
        if self._scratch.shape[1] != len(row):
            self._scratch = np.empty((2, len(row)), dtype=np.float32)
        shifted, weights = self._scratch
        peak = row.max()
        np.subtract(row, peak, out=shifted)
        if not shifted.min() > _FLOOR:
            np.maximum(shifted, _FLOOR, out=shifted)
        total = np.exp(shifted, out=weights).sum()
        return peak, total, np.multiply(weights, shifted, out=weights).sum(), np.int64(np.count_nonzero(row > value))

    def array(self, values: Sequence[float] | Sequence[int], *, integer: bool = False) -> Array:
        return np.array(values, dtype=np.int64 if integer else np.float32)

    def to_numpy(self, row: Array) -> Array:
        return row.copy()

    def exp(self, row: Array) -> Array:
        return np.exp(row)

    def cumsum(self, row: Array) -> Array:
        return np.cumsum(row, dtype=np.float64)

    def at_least(self, row: Array, floor: float) -> Array:
        return np.maximum(row, np.float32(floor))

    def where(self, condition: Array, yes: Array, no: Array) -> Array:
        return np.where(condition, yes, no)

    def put(self, row: Array, ids: Array, values: Array | float) -> Array:
        changed = row.copy()
        changed[ids] = values
        return changed

    def top(self, row: Array, k: int) -> tuple[Array, Array]:
        # Split the row into at least k groups. The k-th largest of their maxima is a floor for the top k,
        # and few values pass it, so only those are sorted.
        groups = max(1024, 4 * k)
        if len(row) >= 2 * groups:
            maxima = row[: len(row) // groups * groups].reshape(-1, groups).max(axis=0)
            ids = np.flatnonzero(~(row < np.sort(maxima)[-k]))  # NaN passes too, so there are always k
        else:
            ids = np.arange(len(row))
        ids = ids[np.argsort(-row[ids], kind="stable")[:k]]
        return row[ids], ids
