"""What a model's config says of positions: their rotation (RoPE), and sliding windows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

_ALWAYS_SLIDING = ("mistral", "mixtral", "ministral3", "phi3", "phimoe", "starcoder2")


def ropes(settings: Mapping[str, Any]) -> dict[str | None, dict[str, Any]]:
    """The RoPE parameters of each type of layer, or under `None` of all. Each has its `rope_type`."""
    stated = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    nested = {layer: rope for layer, rope in stated.items() if isinstance(rope, dict)}
    return {
        layer: {**rope, "rope_type": rope.get("rope_type") or rope.get("type") or "default"}
        for layer, rope in (nested or {None: stated}).items()
    }


def short_context(settings: Mapping[str, Any]) -> int | None:
    """The length past which LongRoPE changes its factors, if the model has it."""
    name = "original_max_position_embeddings"
    for rope in ropes(settings).values():
        if "long_factor" in rope:
            return settings.get(name) or rope.get(name)
    return None


def has_own_yarn_gain(settings: Mapping[str, Any]) -> bool:
    """Whether YaRN scales attention otherwise than its factor implies."""
    stated = (rope for rope in ropes(settings).values() if rope["rope_type"] == "yarn" and rope.get("attention_factor"))
    return any(abs(rope["attention_factor"] - 1 - 0.1 * math.log(rope.get("factor") or 1)) > 1e-3 for rope in stated)


def windows(settings: Mapping[str, Any]) -> list[int | None]:
    """Each layer's sliding window. A family may have more in its code, which engines apply themselves."""
    family, layers = settings.get("model_type"), range(settings.get("num_hidden_layers") or 0)
    window = None if settings.get("use_sliding_window") is False else settings.get("sliding_window")
    if window and window >= (settings.get("max_position_embeddings") or math.inf):
        window = None
    if kinds := settings.get("layer_types"):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    if family == "gemma2":
        return [None if layer % 2 else window for layer in layers]
    if family in ("qwen2", "qwen3") and settings.get("use_sliding_window"):
        return [window if layer >= settings.get("max_window_layers", 28) else None for layer in layers]
    return [window if family in _ALWAYS_SLIDING else None for _ in layers]
