"""Steering, ablation and patching, reduced to the two operations that an engine needs: add, and replace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nbkit.decoding.captures import Anatomy, Floats
from nbkit.decoding.context import Context, HeadsOff, Steering


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to the activations of a batch. Its arrays have all of the site's axes, some of them with size 1.

    The axes are (sequences, positions, width) for `stream`, and (sequences, positions, heads, head width) for `heads`.
    """

    site: Literal["stream", "heads"]
    layer: int
    values: Floats
    where: NDArray[np.bool_] | None = None
    """Where `values` replace the activations. With `None`, they are added."""


def edits_of(contexts: Sequence[Context], anatomy: Anatomy) -> list[Edit]:
    """For a batch whose sequences have these contexts: at most one edit a site and layer, alike at every position."""
    added: dict[int, Floats] = {}
    off: dict[int, NDArray[np.bool_]] = {}
    for row, context in enumerate(contexts):
        for change in context:
            if isinstance(change, Steering):
                vectors = added.setdefault(change.layer, np.zeros((len(contexts), 1, anatomy.width), np.float32))
                vectors[row, 0] += change.strength * np.frombuffer(change.vector, np.float32)
            elif isinstance(change, HeadsOff):
                for layer, head in change.heads:
                    mask = off.setdefault(layer, np.zeros((len(contexts), 1, anatomy.heads[layer], 1), bool))
                    mask[row, 0, head] = True
    zero = np.zeros((1, 1, 1, 1), np.float32)
    return [
        *(Edit("stream", layer, vectors) for layer, vectors in added.items()),
        *(Edit("heads", layer, zero, mask) for layer, mask in off.items()),
    ]


@dataclass(frozen=True)
class Sweep:
    """Many runs of one text under one context, each with a piece of its activations replaced."""

    ids: Sequence[int]
    context: Context
    patches: Sequence[Edit]
    """One for each batch, whose runs are the first axis of its `where`. It applies after the context's edits."""
    unchanged: int = 0
    """The leading positions that no patch alters, which an engine may compute just once. Fewer than `ids`."""
