"""The sentence-transformers modules that follow the pooling."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from nbkit.core.embedding import unit
from nbkit.decoding.arrays import Array
from nbkit.engines.embedding.recipe import Recipe, unsupported
from nbkit.sources.weights import read_settings

Layer = Callable[[Array], Array]
_ACTIVATIONS: dict[str, Layer] = {"Identity": np.asarray, "Tanh": np.tanh, "ReLU": lambda x: np.maximum(x, 0)}


def read_layers(recipe: Recipe) -> list[Layer]:
    return [_dense(folder) if kind == "Dense" else unit for kind, folder in recipe.layers]


def _dense(folder: Path) -> Layer:
    from nbkit.engines.transformers.tensor_files import read_arrays

    settings = read_settings(folder / "config.json")
    name = settings.get("activation_function", "Tanh").rpartition(".")[2]
    on_tokens = settings.get("module_input_name", "sentence_embedding") != "sentence_embedding"
    if name not in _ACTIVATIONS or settings.get("use_residual") or on_tokens:
        raise unsupported(f"nbkit cannot run this model's {folder.name} layer")
    arrays = read_arrays(folder)
    return lambda vectors: _ACTIVATIONS[name](vectors @ arrays["linear.weight"].T + arrays.get("linear.bias", 0))
