"""Which models take images on MLX."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

from nbkit.core.errors import LoadError

# Those that only put an image's embeddings in its tokens' place. Others need masks or positions of their own.
_SEEING_FAMILIES = ("idefics3", "smolvlm", "llava")


def sees(settings: Mapping[str, Any]) -> bool:
    """Whether mlx-vlm runs this model. mlx-lm runs the language part of many others."""
    if settings.get("model_type") not in _SEEING_FAMILIES or "vision_config" not in settings:
        return False
    if not importlib.util.find_spec("mlx_vlm") and settings["model_type"] != "llava":
        raise LoadError("On MLX, this model needs mlx-vlm. Run: %pip install mlx-vlm")
    return bool(importlib.util.find_spec("mlx_vlm"))
