"""Reading a model's activations: where they can be read, and what a request gets of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nbkit.decoding.arrays import Array

Floats: TypeAlias = NDArray[np.float32]
EMBEDDING = -1
"""In place of a layer: the stream that enters block 0."""


@dataclass(frozen=True)
class Anatomy:
    """The shape of a model's stack of blocks."""

    width: int
    heads: tuple[int, ...]
    """The query heads of each block; 0 for one without attention."""

    @property
    def layers(self) -> int:
        return len(self.heads)


@dataclass(frozen=True)
class Capture:
    """Activations to read, after any edits. For each layer, an engine gives one array, with these axes:

    - `stream`: (positions, width), the residual stream after the block, before any final norm.
    - `heads`: (positions, heads, head width), the input of attention's output projection.
    - `attention`: (heads, positions, all positions so far), after the softmax; 0 outside a sliding window.
    """

    site: Literal["stream", "heads", "attention"]
    layers: tuple[int, ...]
    """In rising order. For `stream`, maybe `EMBEDDING`; for the others, only blocks that have attention."""
    length: int
    """The tokens in the whole text."""


class Chunk(NamedTuple):
    """What one call of the engine captured. It is valid only on the engine's thread, and until its next call."""

    start: int
    stop: int
    layers: Iterator[Floats]
    """Each layer's array in turn. It ends early if the request is cancelled."""
    logits: Array
    """The model's own, at the last position."""
    unembed: Callable[[Floats], Sequence[Array]]


Reduce: TypeAlias = Callable[[Chunk], object]
"""Keeps what it needs of each chunk, so that the whole is never held."""
