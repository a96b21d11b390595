"""The changes to a model's computation under which a request runs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from nbkit.core.identity import short_digest

_NAMED_HEADS = 8


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's files, in the engine's own format."""

    path: Path
    scale: float = 1.0

    def __str__(self) -> str:
        return f"adapter {self.path.name} × {self.scale:g}"


@dataclass(frozen=True)
class Steering:
    """Adds `strength` times a vector, given as float32 bytes, to the stream after a block, at every position."""

    layer: int
    vector: bytes
    strength: float = 1.0

    def __str__(self) -> str:
        return f"steered at layer {self.layer} × {self.strength:g} (direction {short_digest(self.vector)})"


@dataclass(frozen=True)
class HeadsOff:
    """Sets the outputs of these attention heads, each a (layer, head), to zero before the output projection."""

    heads: frozenset[tuple[int, int]]

    def __str__(self) -> str:
        names = [f"{layer}.{head}" for layer, head in sorted(self.heads)]
        if len(names) > _NAMED_HEADS:
            return f"without {len(names)} heads (set {short_digest(' '.join(names).encode())})"
        return f"without head{'s' * (len(names) > 1)} {', '.join(names)}" if names else "without 0 heads"


Context: TypeAlias = tuple[Adapter | Steering | HeadsOff, ...]
"""The changes under which a request runs; `()` for the plain model. Only equal contexts share cached tokens."""


def overflow_cure(context: Context) -> str:
    """What to do about numbers that are NaN or infinite under this context."""
    if any(isinstance(change, Steering) for change in context):
        return "Steer with less strength, or load the model in float32."
    return "Load it in float32, or check its weights."
