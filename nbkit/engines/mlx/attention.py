"""Attention weights. MLX's fused kernel returns none, so they are computed again from its arguments."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import mlx.core as mx

from nbkit.decoding.arrays import Array
from nbkit.engines.mlx.hooks import Hook

_FUSED = "scaled_dot_product_attention"
_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense", "wo")


def attention_modules(block: Any) -> list[Any]:
    """The modules of a block that call the fused kernel, or take a softmax over their cache."""

    def attends(module: Any) -> bool:
        call = type(module).__call__
        names = set(call.__code__.co_names) if isinstance(call, FunctionType) else set()
        return _FUSED in names or {"softmax", "update_and_fetch"} <= names

    return [module for module in block.modules() if module is not block and attends(module)]


def output_projection(attention: Any) -> Any:
    """`None` if it has none of the usual names."""
    return next((attention[name] for name in _PROJECTIONS if name in attention), None)


def reporting_weights(attention: Any, report: Callable[[Array], object]) -> Hook:
    """A hook that runs the module as ever, and reports its weights: lazy, and (sequences, heads, queries, keys).

    It runs a copy of the module's code that has an `mx` of its own. To patch the real one would reach every model.
    """

    def fused(queries: Array, keys: Array, values: Array, **options: Any) -> Array:
        if options.keys() <= {"scale", "mask", "sinks"}:
            report(_weights(queries, keys, **options))
        return mx.fast.scaled_dot_product_attention(queries, keys, values, **options)

    def softmax(*args: Any, **kwargs: Any) -> Array:
        weights = mx.softmax(*args, **kwargs)
        if weights.ndim >= 4:
            report(weights.flatten(1, -3))
        return weights

    call = _with_mx(type(attention).__call__, _Overlay(mx, softmax=softmax, fast=_Overlay(mx.fast, **{_FUSED: fused})))
    return lambda _, *args, **kwargs: call(attention, *args, **kwargs)


def _weights(queries: Array, keys: Array, scale: float, mask: Any = None, sinks: Array | None = None) -> Array:
    count, total = queries.shape[2], keys.shape[2]
    grouped = mx.unflatten(queries.astype(mx.float32) * scale, 1, (keys.shape[1], -1))
    scores = (grouped @ keys.astype(mx.float32)[:, :, None].swapaxes(-1, -2)).flatten(1, 2)
    if isinstance(mask, str):  # "causal"
        mask = mx.arange(total - count, total)[:, None] >= mx.arange(total)
    if mask is not None:
        scores = mx.where(mask, scores, -mx.inf) if mask.dtype == mx.bool_ else scores + mask
    if sinks is not None:
        scores = mx.concatenate([scores, mx.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))], axis=-1)
    return mx.softmax(scores, axis=-1)[..., :total]


class _Overlay:
    """A Python module, with some of its names replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _with_mx(function: Any, overlay: _Overlay) -> FunctionType:
    """mlx-lm and mlx-vlm reach the kernel through a function of the same name, which is copied too."""
    names = {**function.__globals__, "mx": overlay}
    if isinstance(helper := names.get(_FUSED), FunctionType) and helper is not function:
        names[_FUSED] = _with_mx(helper, overlay)
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
