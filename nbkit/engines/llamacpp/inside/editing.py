"""Applying edits to the rows of a graph's tensors, which are those of one sequence after another's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkit.decoding.edits import Edit
from nbkit.engines.llamacpp.inside.hook import Handler, Watch
from nbkit.engines.llamacpp.inside.sites import Sites
from nbkit.engines.llamacpp.inside.tensors import Tensor


def watch_for(edits: Iterable[Edit], sites: Sites, sequences: int = 1, positions: int = 1) -> Watch:
    """For a call with so many sequences, each with so many tokens, and logits after its last.

    The sizes do not matter to an edit that is alike in every row.
    """
    watch = Watch()
    for edit in edits:
        parts = (sites.anatomy.heads[edit.layer], -1) if edit.site == "heads" else (-1,)
        watch.after[sites.name(edit.site, edit.layer)].append(_applying(edit, parts, sequences, positions))
    return watch


def _applying(edit: Edit, parts: tuple[int, ...], sequences: int, positions: int) -> Handler:
    done = 0  # llama.cpp may split a step of several sequences into several graphs

    def rows_of(array: NDArray[Any], count: int) -> NDArray[Any]:
        if array.shape[:2] == (1, 1):
            return array.reshape(1, *array.shape[2:])
        whole = np.broadcast_to(array, (sequences, positions, *array.shape[2:]))
        # Late blocks keep only the rows whose logits are wanted.
        rows = whole.reshape(-1, *array.shape[2:]) if count == sequences * positions else whole[:, -1]
        if done + count > len(rows) or (positions > 1 and count != len(rows)):
            raise RuntimeError(f"llama.cpp computed {count} rows for {sequences} sequences of {positions} tokens")
        return rows[done : done + count]

    def apply(tensor: Tensor) -> None:
        nonlocal done
        with tensor.changed() as data:
            if not data.size:
                return
            rows = data.reshape(count := data.size // data.shape[-1], *parts)
            if edit.where is None:
                rows += rows_of(edit.values, count)
            else:
                np.copyto(rows, rows_of(edit.values, count), where=rows_of(edit.where, count))
            data[...] = rows.reshape(data.shape)
            done += count

    return apply
