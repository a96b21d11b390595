"""Embedding with transformers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError
from nbkit.engines.embedding.encoder import Encoder
from nbkit.engines.embedding.pooling import padded, pool
from nbkit.engines.embedding.recipe import read_recipe
from nbkit.engines.transformers.loader import load_unwrapped
from nbkit.engines.transformers.ops import TorchOps
from nbkit.engines.transformers.tokenizer import load_tokenizer
from nbkit.sources.source import Source

_ONLY_ENCODERS = ("t5", "mt5", "umt5")


class TransformersEncoder(Encoder):
    def __init__(self, source: Source, config: ModelConfig) -> None:
        settings = source.settings()
        if "vocab_size" not in settings or settings.get("model_type") == "whisper":
            raise LoadError(f"{source.name} is not a model of text alone. Leave out task, or name another model.")
        loaded_from = Path(source.name) if getattr(source.model, "name_or_path", None) else None
        self.recipe = read_recipe(source.folder if source.model is None else loaded_from, settings)
        tokenizer = source.tokenizer or load_tokenizer(source.folder, config.trust_remote_code)
        encoder_only = settings.get("model_type") in _ONLY_ENCODERS
        kind = transformers.AutoModelForTextEncoding if encoder_only else transformers.AutoModel
        self._loaded = load_unwrapped(source, config, kind, optional=("pooler.",))
        self._use_tokenizer(tokenizer, settings, self._loaded.info, config)
        self.vocabulary_size = settings["vocab_size"]
        self._ops = TorchOps(self._loaded.device)

    def pooled(self, texts: Sequence[Sequence[int]], counted: NDArray[np.bool_]) -> NDArray[np.float32]:
        model = self._loaded.model
        body = model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model.base_model
        ids, mask = (torch.from_numpy(array).to(self._loaded.device) for array in padded(texts, self._pad))
        with self._loaded.running():
            return pool(body(input_ids=ids, attention_mask=mask)[0].float(), counted, self.recipe.modes, self._ops)

    def memory_bytes(self) -> int:
        return self._loaded.memory_bytes()

    def close(self) -> None:
        self._loaded.close()
