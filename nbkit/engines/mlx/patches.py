"""Changing a loaded MLX model where it computes something other than transformers does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from nbkit.decoding.arrays import Array
from nbkit.sources import positions


class Rope(Module):
    """RoPE with transformers' own frequencies. LongRoPE has two sets, and `long` picks the second."""

    def __init__(self, short: tuple[Array, float], long: tuple[Array, float], traditional: bool) -> None:
        Module.__init__(self)
        self._sets, self._traditional = (short, long), traditional
        self.long = False

    def __call__(self, x: Array, offset: Any = 0) -> Array:
        periods, gain = self._sets[self.long]
        dims = 2 * len(periods)
        x = x if gain == 1 else x.at[..., :dims].multiply(gain)
        return mx.fast.rope(x, dims, traditional=self._traditional, base=None, scale=1.0, offset=offset, freqs=periods)


class _Masked(Module):
    """Attention with its sliding window. With `grouped`, its scores have one more axis, for each key's heads."""

    def __init__(self, attention: Any, window: int | None, grouped: bool) -> None:
        Module.__init__(self)
        self.attention, self._window, self._grouped = attention, window, grouped

    def __call__(self, x: Array, mask: Any, cache: Any) -> Array:
        if self._window:
            mask = cache.make_mask(x.shape[1], window_size=self._window, return_array=True)
        if self._grouped and mask is not None and mask.ndim == 4:
            mask = mask[:, None]
        return self.attention(x, mask, cache)


class _Rescaled(Module):
    """Gemma 3's first block. mlx-lm rounds the embeddings' scale to bfloat16, whatever their type."""

    def __init__(self, block: Any, scale: float) -> None:
        Module.__init__(self)
        self.block, self._correction = block, scale / mx.array(scale, mx.bfloat16).item()

    def __call__(self, x: Array, *rest: Any) -> Array:
        return self.block(x if x.dtype == mx.bfloat16 else x * self._correction, *rest)


def repair(layers: list[Any], cache: Sequence[Any], folder: Path, settings: Mapping[str, Any]) -> list[Rope]:
    """`settings` are those of the language model. Return the rotations that were put in."""
    ropes = _replace_ropes(layers, folder, settings)
    family = settings.get("model_type")
    if all(type(each).__name__ == "KVCache" for each in cache):  # so it knows of no window
        for layer, window in zip(layers, positions.windows(settings), strict=False):
            grouped = family == "gemma2" and layer.self_attn.repeats > 1
            if window or grouped:
                layer.self_attn = _Masked(layer.self_attn, window, grouped)
    if family == "gemma3_text":
        layers[0] = _Rescaled(layers[0], layers[0].hidden_size ** 0.5)
    return ropes


def with_dense_experts(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """gpt-oss's weights, where the experts that a fine-tune leaves unquantized are laid out as mlx-lm's are."""
    dense = [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    turned = {f"{name}.weight": tensors[name].swapaxes(-1, -2) for name in dense}
    return {name: tensor for name, tensor in tensors.items() if name not in dense} | turned


def _replace_ropes(layers: Sequence[Any], folder: Path, settings: Mapping[str, Any]) -> list[Rope]:
    """MLX's LongRoPE has only the long factors, its YaRN lacks two options, and some families ignore any scaling."""
    stated = positions.ropes(settings)
    if not any(rope["rope_type"] in ("linear", "llama3", "yarn", "longrope", "su") for rope in stated.values()):
        return []
    import transformers

    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        return []
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    stated = positions.ropes(config.to_dict())
    owners = [getattr(layer, "self_attn", None) for layer in layers]
    kinds = [type(getattr(owner, "rope", None)).__name__ for owner in owners]
    ignored = not any(kind.endswith("RoPE") and kind != "RoPE" for kind in kinds)
    made: dict[str | None, Rope] = {}
    for index, (owner, kind) in enumerate(zip(owners, kinds, strict=True)):
        layer_type = None if None in stated else config.layer_types[index]
        rope = stated.get(layer_type, {})
        lacking = kind == "YarnRoPE" and (rope.get("attention_factor") or not rope.get("truncate", True))
        unscaled = kind == "RoPE" and ignored and rope.get("rope_type", "default") != "default"
        if owner is not None and (lacking or unscaled or kind == "SuScaledRoPE"):
            if layer_type not in made:
                short, long = (_frequencies(config, rope, layer_type, size) for size in ("short", "long"))
                made[layer_type] = Rope(short, long, getattr(owner.rope, "traditional", False))
            owner.rope = made[layer_type]
    return list(made.values())


def _frequencies(config: Any, rope: Mapping[str, Any], layer_type: str | None, size: str) -> tuple[Array, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    length = config.max_position_embeddings if size == "long" else None
    inverse, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length, layer_type=layer_type)
    return mx.array((1 / inverse).numpy()), rope.get(f"{size}_mscale") or gain
