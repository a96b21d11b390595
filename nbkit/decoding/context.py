"""What a request may ask of a model besides reading tokens: changes to its computation, and its activations."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's files, in the engine's own format."""

    path: Path
    scale: float = 1.0


@dataclass(frozen=True)
class Steering:
    """Adds a vector to the residual stream after a block, at every position. `vector` is its float32 bytes."""

    layer: int
    vector: bytes


@dataclass(frozen=True)
class HeadsOff:
    """Sets the outputs of these attention heads, each a (layer, head), to zero before the output projection."""

    heads: frozenset[tuple[int, int]]


Context: TypeAlias = tuple[Adapter | Steering | HeadsOff, ...]
"""The changes under which a request runs; `()` for the plain model. Only equal contexts share cached tokens."""


@dataclass(frozen=True)
class Capture:
    """Activations to read from these layers. For each layer, an engine gives one array, with these axes:

    - `residual`: (positions, width), the stream after the block.
    - `lens`: (positions, vocabulary), that stream through the model's final norm and unembedding.
    - `attention`: (heads, positions, all positions so far), after the softmax.
    """

    kind: Literal["residual", "lens", "attention"]
    layers: tuple[int, ...]
