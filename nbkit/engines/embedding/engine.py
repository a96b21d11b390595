"""What an `Embedder` talks to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from nbkit.core.embedding import EmbeddingConfig, Item
from nbkit.core.identity import ModelInfo


@dataclass(frozen=True)
class Batch:
    """Vectors that need not have unit length yet. Unknown is `None`."""

    vectors: NDArray[np.float32]
    truncated: Sequence[bool | None]
    tokens: int | None
    peak_memory_bytes: int | None = None

    @classmethod
    def joined(cls, batches: Sequence[Batch]) -> Batch:
        counts = [batch.tokens for batch in batches if batch.tokens is not None]
        return cls(
            np.concatenate([batch.vectors for batch in batches]),
            [cut for batch in batches for cut in batch.truncated],
            sum(counts) if len(counts) == len(batches) else None,
            max(batch.peak_memory_bytes or 0 for batch in batches) or None,
        )


class EmbeddingEngine(Protocol):
    """Any thread may call it. `info.n_ctx` is the most tokens that it reads at once."""

    info: ModelInfo
    dim: int
    prefixes: Mapping[str, str]
    notes: Sequence[str]

    def embed(self, items: Sequence[Item], config: EmbeddingConfig) -> Batch: ...

    def tokenize(self, text: str) -> list[int]:
        """With the special tokens, and uncut."""

    def close(self) -> None: ...
