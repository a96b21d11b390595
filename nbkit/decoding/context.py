"""The changes to a model's computation under which a request runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from nbkit.core.identity import short_digest
from nbkit.sources.adapters import AdapterFiles

_NAMED_HEADS = 8


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, known by the digest of its files, since people train again into the same folder.

    `path` is its weights in the engine's own format.
    """

    digest: str
    scale: float
    files: AdapterFiles = field(compare=False, repr=False)
    path: Path = field(compare=False)

    def __str__(self) -> str:
        return f"adapter {self.files.name}{f' × {self.scale:g}' * (self.scale != 1)} ({self.digest[:6]})"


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


Scales: TypeAlias = tuple[tuple[str, float], ...]
"""The adapters that a call runs under: each one's digest, and its scale."""


def adapters_of(context: Context) -> list[Adapter]:
    return [change for change in context if isinstance(change, Adapter)]


def scales_of(context: Context) -> Scales:
    """In one order, however they were stacked. An adapter that was stacked twice has the sum of its scales."""
    scales: dict[str, float] = {}
    for adapter in adapters_of(context):
        scales[adapter.digest] = scales.get(adapter.digest, 0.0) + adapter.scale
    return tuple(sorted(scales.items()))


def edits_in(context: Context) -> Context:
    """The changes to activations, which leaves out the adapters."""
    return tuple(change for change in context if not isinstance(change, Adapter))


def overflow_cure(context: Context) -> str:
    """What to do about numbers that are NaN or infinite under this context."""
    if any(isinstance(change, Steering) for change in context):
        return "Steer with less strength, or load the model in float32."
    if adapters_of(context):
        return "Lower the adapter's scale, check its weights, or load the model in float32."
    return "Load it in float32, or check its weights."
