"""How a model makes one vector of a text, as its sentence-transformers files state it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.backends import needs
from nbkit.backends.embedding.pooling import MODES
from nbkit.backends.weights import read_settings
from nbkit.core.embedding import unit
from nbkit.core.errors import LoadError
from nbkit.decoding.arrays import Array

Layer = Callable[[Array], Array]
_OLD_NAMES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "weightedmean": "weightedmean_tokens"}
_ACTIVATIONS: dict[str, Layer] = {"Identity": np.asarray, "Tanh": np.tanh, "ReLU": lambda x: np.maximum(x, 0)}
_CURE = "Use the sentence-transformers library for it, or name another model."


@dataclass(frozen=True)
class Recipe:
    modes: Sequence[str]
    stated: bool = True
    """The model's files name the pooling."""
    layers: Sequence[Layer] = ()
    """What follows the pooling, less a final normalisation, which is the caller's choice."""
    max_tokens: int | None = None
    lower_case: bool = False
    prefixes: Mapping[str, str] = field(default_factory=dict)
    default_prefix: str = ""
    pools_prefix: bool = True

    @classmethod
    def guessed(cls, *, causal: bool) -> Recipe:
        """In a causal model only the last token has seen the whole text."""
        return cls(("lasttoken" if causal else "mean",), stated=False)


def read_recipe(folder: Path | None, settings: Mapping[str, Any]) -> Recipe:
    """`settings` is the model's config.json."""
    if folder is None or not (folder / "modules.json").is_file():
        heads = settings.get("architectures") or [""]
        return Recipe.guessed(causal=heads[0].endswith(("CausalLM", "LMHeadModel")) and settings.get("is_causal", True))
    modules = needs.modules(folder)
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize", "Dropout"}:
        raise LoadError(f"This model is made of {', '.join(kinds) or 'nothing'}, which nbkit cannot run. {_CURE}")
    if not (pooling := read_settings(modules[1][1] / "config.json")):
        raise LoadError(f"{modules[1][1]} has no config.json, which names the pooling. Download the model again.")
    after = modules[2 : -1 if kinds[-1] == "Normalize" else None]
    reading = read_settings(folder / "sentence_bert_config.json")
    if "message" in (reading.get("modality_config") or {}):
        raise LoadError(f"This model puts each text into its chat template, which nbkit's embedder does not. {_CURE}")
    prompting = read_settings(folder / "config_sentence_transformers.json")
    prefixes = {name: text for name, text in (prompting.get("prompts") or {}).items() if text}
    return Recipe(
        _modes(pooling),
        layers=[_dense(path) if kind == "Dense" else unit for kind, path in after if kind != "Dropout"],
        max_tokens=reading.get("max_seq_length"),
        lower_case=bool(reading.get("do_lower_case")),
        prefixes=prefixes,
        default_prefix=prefixes.get(prompting.get("default_prompt_name"), ""),
        pools_prefix=pooling.get("include_prompt", True),
    )


def _modes(settings: Mapping[str, Any]) -> list[str]:
    flagged = [mode for mode in MODES if settings.get(f"pooling_mode_{_OLD_NAMES.get(mode, mode)}")]
    named = settings.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := set(modes) - set(MODES):
        raise LoadError(f"nbkit does not know the pooling {min(unknown)}. {_CURE}")
    return modes


def _dense(folder: Path) -> Layer:
    import torch
    from safetensors.torch import load_file

    settings = read_settings(folder / "config.json")
    name = settings.get("activation_function", "Tanh").rpartition(".")[2]
    on_tokens = settings.get("module_input_name", "sentence_embedding") != "sentence_embedding"
    if name not in _ACTIVATIONS or settings.get("use_residual") or on_tokens:
        raise LoadError(f"nbkit cannot run this model's {folder.name} layer. {_CURE}")
    safe = folder / "model.safetensors"
    tensors = load_file(safe) if safe.exists() else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
    arrays = {key: tensor.float().numpy().copy() for key, tensor in tensors.items()}  # or they stay mapped
    return lambda vectors: _ACTIVATIONS[name](vectors @ arrays["linear.weight"].T + arrays.get("linear.bias", 0))
