"""Embedding with mlx-embeddings' networks. Its pooling is the same for every model of a family, so it is not used."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from numpy.typing import NDArray

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError
from nbkit.engines.embedding.encoder import Encoder
from nbkit.engines.embedding.pooling import padded, pool
from nbkit.engines.embedding.recipe import read_recipe
from nbkit.engines.mlx.models import keeping_verbosity, load_failure, uses_gpu
from nbkit.engines.mlx.ops import MlxOps
from nbkit.engines.settings import dtype_for
from nbkit.engines.transformers.tokenizer import load_tokenizer
from nbkit.sources import weights
from nbkit.sources.positions import ropes
from nbkit.sources.source import Source
from nbkit.sources.weights import require_room

FAMILIES = ("bert", "xlm-roberta", "qwen3")
"""Those whose vectors are tested to equal transformers'."""


class MlxEncoder(Encoder):
    def __init__(self, source: Source, config: ModelConfig) -> None:
        settings = source.settings()
        if (family := settings.get("model_type")) not in FAMILIES:
            raise LoadError(f"MLX embeds with {', '.join(FAMILIES)} models, not {family}. Use transformers.")
        on_gpu = uses_gpu(config.device)
        self._device = mx.Device(mx.gpu if on_gpu else mx.cpu)
        if config.check_memory:
            require_room(weights.weight_bytes(source.folder), machine.available_memory())
        self.recipe = read_recipe(source.folder, settings)
        with mx.stream(self._device):
            self._model = _load(source.folder, family, _rope(settings))
            if dtype := dtype_for(config) or (None if on_gpu else "float32"):
                self._model.set_dtype(getattr(mx, dtype))
            mx.eval(self._model.parameters())
        bits = settings.get("quantization", {}).get("bits")
        parameters: Any = tree_flatten(self._model.parameters())
        precision = f"{bits}bit" if bits else str(parameters[0][1].dtype).rpartition(".")[2]
        info = source.info("mlx", precision, "gpu" if on_gpu else "cpu")
        tokenizer = load_tokenizer(source.folder, config.trust_remote_code)
        self._use_tokenizer(tokenizer, settings, info, config)
        self.vocabulary_size = settings["vocab_size"]

    def pooled(self, texts: Sequence[Sequence[int]], counted: NDArray[np.bool_]) -> NDArray[np.float32]:
        with mx.stream(self._device):
            ids, mask = map(mx.array, padded(texts, self._pad))
            states = self._model(ids, attention_mask=mask).last_hidden_state
            return pool(states.astype(mx.float32), counted, self.recipe.modes, MlxOps())

    def memory_bytes(self) -> int:
        return machine.resident_memory() if self.info.device == "cpu" else mx.get_active_memory()

    def close(self) -> None:
        self._model = None
        mx.clear_cache()
        mx.clear_streams()  # left to the thread's end, this needs the GIL, and aborts a process that is exiting


def _rope(settings: dict[str, Any]) -> dict[str, Any]:
    """mlx-embeddings does not look where transformers 5 saves these, and would use its own default."""
    rope = ropes(settings)[None]
    if (kind := rope["rope_type"]) != "default":
        raise LoadError(f"mlx-embeddings has no {kind} scaling of positions. Use the transformers backend.")
    return {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}


def _load(folder: Path, family: str, overrides: dict[str, Any]) -> Any:
    with keeping_verbosity():
        from mlx_embeddings.utils import load_model
    library = importlib.import_module(f"mlx_embeddings.models.{family.replace('-', '_')}")

    def sanitize(model: Any, tensors: dict[str, Any]) -> Any:
        """It also reads the weights of modules like 2_Dense, which are the recipe's."""
        return library.Model.sanitize(model, {name: each for name, each in tensors.items() if not name[0].isdigit()})

    classes = type("Model", (library.Model,), {"sanitize": sanitize}), library.ModelArgs, None, None
    try:
        return load_model(folder, lazy=True, model_config=overrides, get_model_classes=lambda config: classes)
    except (ValueError, FileNotFoundError) as error:
        raise load_failure("mlx-embeddings", error) from None
