"""A prompt that is read once for several samples."""

from __future__ import annotations

from dataclasses import dataclass

from nbkit.decoding.arrays import Array


@dataclass(eq=False)
class SharedPrompt:
    """The first sample reads it. The others start from that one's KV cache, and draw from the same `logits`."""

    length: int
    logits: Array | None = None
