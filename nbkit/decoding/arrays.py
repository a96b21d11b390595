"""The few array operations that the sampler needs, so that logits can stay on their device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""One row of an engine's own array type: it has arithmetic, indexing, `max`, `sum` and `tolist`."""
Top: TypeAlias = tuple[Array, Array]
"""The largest values of a row, largest first, and their ids."""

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

    def top(self, row: Array, k: int) -> Top: ...

    def at(self, row: Array, index: Array | int) -> Array:
        """One value. Neither it nor the index leaves the device."""
        return row[index]

    def read(self, arrays: Sequence[Array]) -> list[Any]:
        """Each as a Python number or list. The host waits for the device only once."""
        return [array.tolist() for array in arrays]

    def begin(self, *arrays: Array) -> None:
        """Start computing these without waiting for them. Only a lazy library has anything to do."""
        return

    def totals(self, row: Array, value: Array, top: Top) -> tuple[Array, ...]:
        """The sums of exp(d) and d exp(d), where d = row - its peak; and how many exceed `value`."""
        shifted = self.at_least(row - top[0][0], _FLOOR)
        weights = self.exp(shifted)
        return weights.sum(), (weights * shifted).sum(), (row > value).sum()

    def log_sum_exp(self, row: Array) -> float:
        peak, total = self.read([peak := row.max(), self.exp(row - peak).sum()])
        return float(peak + math.log(total))


class NumpyOps(ArrayOps):
    def __init__(self) -> None:
        self._scratch = np.empty((2, 0), dtype=np.float32)

    def totals(self, row: Array, value: Array, top: Top) -> tuple[Array, ...]:
        """In place, since making arrays the size of a vocabulary costs more than the arithmetic."""
        if self._scratch.shape[1] != len(row):
            self._scratch = np.empty((2, len(row)), dtype=np.float32)
        (shifted, weights), leading = self._scratch, top[0]
        np.subtract(row, leading[0], out=shifted)
        if not shifted.min() > _FLOOR:
            np.maximum(shifted, _FLOOR, out=shifted)
        total = np.exp(shifted, out=weights).sum()
        likelier = np.count_nonzero((leading if value >= leading[-1] else row) > value)
        return total, np.multiply(weights, shifted, out=weights).sum(), np.int64(likelier)

    def array(self, values: Sequence[float] | Sequence[int], *, integer: bool = False) -> Array:
        return np.asarray(values, dtype=np.int64 if integer else np.float32)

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

    def top(self, row: Array, k: int) -> Top:
        # Split the row into at least k groups. The k-th largest of their maxima is a floor for the top k,
        # and few values pass it, so only those are sorted.
        groups = max(1024, 4 * k)
        if len(row) < 2 * groups:
            ids = (-row).argsort(kind="stable")[:k]
            return row[ids], ids
        whole = len(row) // groups * groups
        maxima = row[:whole].reshape(-1, groups).max(axis=0)
        np.maximum(maxima[: len(row) - whole], row[whole:], out=maxima[: len(row) - whole])
        maxima.sort()
        if maxima[-1] != maxima[-1]:  # NaN, which is put first so that it is noticed
            ids = np.argsort(~np.isnan(row), kind="stable")[:k]
            return row[ids], ids
        passing = row >= maxima[-k]
        if maxima[-k] == -np.inf:  # under a mask, where a few of the impossible will do
            passing[2 * k :] = row[2 * k :] > -np.inf
        ids = passing.nonzero()[0]
        ids = ids[(-row[ids]).argsort(kind="stable")[:k]]
        return row[ids], ids
