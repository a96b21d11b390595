"""Reading a model's config.json for MLX."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

from nbkit.core.errors import LoadError
from nbkit.sources.config_override import with_older_layer_types
from nbkit.sources.positions import ropes

# These only replace image tokens' embeddings. Others need masks or positions of their own.
_VISION_FAMILIES = ("idefics3", "smolvlm", "llava")


def uses_mlx_vlm(settings: Mapping[str, Any]) -> bool:
    """Whether mlx-vlm runs this model. mlx-lm runs the language part of many others."""
    if settings.get("model_type") not in _VISION_FAMILIES or "vision_config" not in settings:
        return False
    if not importlib.util.find_spec("mlx_vlm") and settings["model_type"] != "llava":
        raise LoadError("On MLX, this model needs mlx-vlm. Run: %pip install mlx-vlm")
    return bool(importlib.util.find_spec("mlx_vlm"))


def with_older_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config from transformers 5, with the older keys that MLX's models read. They ignore the new ones."""
    older = {**with_older_layer_types(settings), **_rope(settings), **_family(settings)}
    if text := settings.get("text_config"):
        older["text_config"] = with_older_keys(text)
        if "vocab_size" in text:
            older.setdefault("vocab_size", text["vocab_size"])
    return older


def _rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    by_layer = ropes(settings)
    rope = by_layer.get("full_attention") or by_layer.get(None, {})
    older: dict[str, Any] = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if local := by_layer.get("sliding_attention", {}).get("rope_theta"):
        older["rope_local_base_freq"] = local
    kind = rope.get("rope_type", "default")
    # Dynamic scaling begins past the trained context, which is never reached, and MLX's cannot run a batch.
    if kind == "dynamic" and "alpha" not in rope:
        older["rope_scaling"] = None
    elif older and not settings.get("rope_scaling"):
        older["rope_scaling"] = None if kind == "default" else {"type": kind, **rope}
    return older


def _family(settings: Mapping[str, Any]) -> dict[str, Any]:
    family = settings.get("model_type", "")
    if family == "gemma3_text" and "layer_types" in settings:
        return {"sliding_window_pattern": _period(settings["layer_types"])}
    if family.startswith("gemma4") and (own := next(iter((settings.get("per_layer_config") or {}).values()), None)):
        heads = own.get("num_key_value_heads")
        return {"global_head_dim": own.get("head_dim", settings["head_dim"]), "num_global_key_value_heads": heads}
    if family.startswith("qwen3_5") and "layer_types" in settings:
        return {"model_type": family.removesuffix("_text"), "full_attention_interval": _period(settings["layer_types"])}
    if family == "qwen3_moe" and "num_local_experts" in settings:
        return {"num_experts": settings["num_local_experts"]}
    if family == "lfm2" and "block_dim" not in settings:
        return {"block_dim": settings["hidden_size"]}
    return {}


def _period(layer_types: list[str]) -> int:
    """Every how many layers one has full attention."""
    full = [number for number, kind in enumerate(layer_types, 1) if kind == "full_attention"]
    if not full or full != list(range(full[0], len(layer_types) + 1, full[0])):
        raise LoadError(
            "MLX runs this family only with full attention at regular intervals, which this model's layer_types lack. "
            "Use the transformers backend."
        )
    return full[0]
