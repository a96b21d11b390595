"""Embedding with transformers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from nbkit.backends.embedding.local import tokenizing, with_limit
from nbkit.backends.embedding.pooling import padded, pool
from nbkit.backends.embedding.recipe import read_recipe
from nbkit.backends.hf.network import Network
from nbkit.backends.hf.ops import TorchOps
from nbkit.backends.sources import Source
from nbkit.backends.tokenizer import load_tokenizer
from nbkit.backends.weights import read_settings
from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError

_ONLY_ENCODERS = ("t5", "mt5", "umt5")


class TransformersEncoder:
    def __init__(self, source: Source, config: ModelConfig) -> None:
        if source.model is None:
            folder: Path | None = source.folder
            settings = read_settings(source.folder / "config.json")
        else:
            folder = Path(source.name) if source.model.name_or_path else None
            settings = {**source.model.config.to_dict(), "architectures": [type(source.model).__name__]}
        if "vocab_size" not in settings or settings.get("model_type") == "whisper":
            raise LoadError(f"{source.name} is not a model of text alone. Leave out task, or name another model.")
        self.recipe = read_recipe(folder, settings)
        tokenizer = source.tokenizer or load_tokenizer(source.folder, config.trust_remote_code)
        halved = settings.get("model_type") in _ONLY_ENCODERS
        kind = transformers.AutoModelForTextEncoding if halved else transformers.AutoModel
        self._network = Network(source, config, kind, unused=("pooler.",))
        self.info = with_limit(self._network.info, config, self.recipe, settings, tokenizer)
        self.tokenize = tokenizing(tokenizer)
        self.vocabulary_size: int = settings["vocab_size"]
        self._pad = settings.get("pad_token_id") or 0
        self._ops = TorchOps(self._network.device)

    def pooled(self, texts: Sequence[Sequence[int]], counted: NDArray[np.bool_]) -> NDArray[np.float32]:
        model = self._network.model
        body = model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model.base_model
        ids, mask = (torch.from_numpy(array).to(self._network.device) for array in padded(texts, self._pad))
        with self._network.running():
            return pool(body(input_ids=ids, attention_mask=mask)[0].float(), counted, self.recipe.modes, self._ops)

    def memory_bytes(self) -> int:
        return self._network.memory_bytes()

    def close(self) -> None:
        self._network.close()
