"""What an `Embedder` talks to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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


class EmbeddingEngine(Protocol):
    """Any thread may call it. `info.n_ctx` is where it cuts a text."""

    info: ModelInfo
    dim: int
    prefixes: Mapping[str, str]
    notes: Sequence[str]

    def embed(self, items: Sequence[Item], config: EmbeddingConfig) -> Batch: ...

    def tokenize(self, text: str) -> list[int]:
        """With the special tokens, and uncut."""

    def close(self) -> None: ...


class Cutter:
    """Shortens token ids as a tokenizer would: the special tokens that end a text stay."""

    def __init__(self, limit: int, encode: Callable[[str, bool], list[int]]) -> None:
        self.limit = limit
        framed, bare = encode("a", True), encode("a", False)
        end = len(framed) - framed[::-1].index(bare[-1]) if bare and bare[-1] in framed else len(framed)
        self.closing = framed[end:]

    def cut(self, ids: Sequence[int]) -> list[int]:
        ids = list(ids)
        if len(ids) <= self.limit:
            return ids
        closing = self.closing if ids[len(ids) - len(self.closing) :] == self.closing else []
        return ids[: self.limit - len(closing)] + closing
