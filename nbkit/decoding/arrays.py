"""The few array operations that the sampler needs, so that logits can stay on their device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""One row of an engine's own array type: it has arithmetic, indexing, `max`, `sum` and `tolist`."""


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


class NumpyOps:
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
            ids = np.flatnonzero(~(row < np.partition(maxima, -k)[-k]))  # NaN passes too, so there are always k
        else:
            ids = np.arange(len(row))
        ids = ids[np.argsort(-row[ids], kind="stable")[:k]]
        return row[ids], ids

    def begin(self, *arrays: Array) -> None:
        pass
