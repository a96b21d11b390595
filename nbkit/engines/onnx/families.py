"""What GenAI's model builder gets wrong. It is given a config that it reads rightly, or the model is refused."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbkit.core.errors import LoadError
from nbkit.sources import positions, weights

_BROKEN = {"gemma3": "Gemma 3", "gemma4": "Gemma 4", "smollm3": "SmolLM3"}
_SHORT_CONTEXTS = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}  # of the released 128k models
_ORIGINAL = "original_max_position_embeddings"


def for_builder(settings: Mapping[str, Any]) -> dict[str, Any]:
    if name := _BROKEN.get(settings.get("model_type", "").partition("_")[0]):
        raise _refusal(name)
    if {"mamba", "linear_attention"} & set(settings.get("layer_types") or ()) and "mamba_d_state" in settings:
        raise _refusal("Mamba layers")
    if text := settings.get("text_config"):
        return {**settings, "text_config": for_builder(text)}
    changed = {**settings, **_rope(settings)}
    # It slides only the layers that are named. With those names, transformers wants a Mistral's head_dim.
    if not settings.get("layer_types") and any(windows := positions.windows(settings)):
        changed["layer_types"] = ["sliding_attention" if window else "full_attention" for window in windows]
        changed["head_dim"] = _head_size(settings)
    return changed


def short_context(folder: Path, genai: Mapping[str, Any]) -> int | None:
    """Where LongRoPE changes its factors. GenAI's config does not say, and a ready-made model may have no other."""
    if settings := weights.text_settings(folder):
        return positions.short_context(settings)
    return _SHORT_CONTEXTS.get(genai.get("type", "")) if genai.get("context_length") == 131_072 else None


def _rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    rope = positions.ropes(settings).get(None, {})
    kind, key = rope.get("rope_type"), "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if settings.get("model_type") == "llama" and kind in ("linear", "yarn", "longrope"):
        raise _refusal(f"a Llama with {kind} scaling of positions")
    if "long_factor" in rope:
        return {key: {"type": kind, **rope}} if "type" not in rope else {}
    if kind != "yarn":
        return {}
    if rope.get("attention_factor") or rope.get("partial_rotary_factor", settings.get("partial_rotary_factor", 1)) != 1:
        raise _refusal("this model's kind of YaRN scaling")
    original = settings.get(_ORIGINAL) or rope.get(_ORIGINAL) or settings["max_position_embeddings"]
    betas = {"beta_fast": rope.get("beta_fast") or 32, "beta_slow": rope.get("beta_slow") or 1}
    if rope.get("truncate", True):
        betas = _truncated(betas, original, rope.get("rope_theta") or settings["rope_theta"], _head_size(settings))
    # It does not scale queries by their position, which Ministral 3 does past its original context.
    context = {"max_position_embeddings": original} if rope.get("llama_4_scaling_beta") else {}
    return {key: {**settings[key], **betas}, **context}


def _truncated(betas: Mapping[str, float], length: int, base: float, size: int) -> dict[str, float]:
    """YaRN rounds the ends of its ramp outward, and the builder does not. With these betas they are whole already."""
    moved = {}
    for name, whole in (("beta_fast", math.floor), ("beta_slow", math.ceil)):
        end = size * math.log(length / (2 * math.pi * betas[name])) / (2 * math.log(base))
        moved[name] = length / (2 * math.pi * base ** (2 * max(whole(end), 1e-9) / size))  # it asserts 0 < end
    return moved


def _head_size(settings: Mapping[str, Any]) -> int:
    return int(settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"])


def _refusal(what: str) -> LoadError:
    return LoadError(
        f"ONNX Runtime GenAI's builder does not convert {what} correctly. Use another backend, or a ready-made model."
    )
