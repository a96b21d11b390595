"""What an in-process engine implements in order to embed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.identity import ModelInfo
from nbkit.engines.embedding.recipe import Recipe
from nbkit.engines.settings import DEFAULT_N_CTX, context_length

_COUNT_FROM_PADDING = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")


class Encoder(ABC):
    """One library's embedding model. Only the thread that made it may call it."""

    info: ModelInfo
    """Its `n_ctx` is the most tokens that the model is given at once."""
    recipe: Recipe
    vocabulary_size: int

    @abstractmethod
    def pooled(self, texts: Sequence[Sequence[int]], counted: NDArray[np.bool_]) -> NDArray[np.float32]:
        """A vector for each text. `counted` is (texts, tokens), and marks the tokens to pool."""

    @abstractmethod
    def close(self) -> None: ...

    def memory_bytes(self) -> int:
        return machine.resident_memory()

    def tokenize(self, texts: list[str], special: bool) -> list[list[int]]:
        """The ids of each text, with or without the special tokens."""
        only_ids = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        return list(self._tokenizer(texts, add_special_tokens=special, **only_ids)["input_ids"])

    def _use_tokenizer(self, tokenizer: Any, settings: Mapping[str, Any], info: ModelInfo, config: ModelConfig) -> None:
        """Take a transformers tokenizer, and set `info` with the length that the model was tuned for, or `n_ctx`."""
        positions = settings.get("max_position_embeddings") or settings.get("n_positions") or 0
        positions -= 2 * (settings.get("model_type") in _COUNT_FROM_PADDING)
        most = context_length(config, positions if positions > 0 else None)
        usual = min(most, DEFAULT_N_CTX, self.recipe.max_tokens or tokenizer.model_max_length)
        self.info = replace(info, n_ctx=config.n_ctx or int(usual))
        self._tokenizer, self._pad = tokenizer, settings.get("pad_token_id") or 0
