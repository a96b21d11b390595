"""KV caches for captures, sweeps and beams."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx


def in_order(caches: Sequence[Any]) -> list[Any]:
    """These empty caches, with each rotating one replaced by one that keeps its keys in order."""
    return [_unrotated(each) if _kind(each) == "RotatingKVCache" and not each.keep else each for each in caches]


def can_repeat(caches: Sequence[Any]) -> bool:
    return all(_kind(each) in ("KVCache", "WindowCache", "ArraysCache") for each in caches)


def repeated(cache: Any, count: int) -> Any:
    """A batch of `count` sequences that go on from this one, which is not empty, and stays as it is."""
    if _kind(cache) == "ArraysCache":
        return cache.merge([cache] * count)
    batch = copy.copy(cache)
    batch.step = 1  # or each would reserve room for 256 more tokens
    batch.keys, batch.values = (
        mx.broadcast_to(each[..., : cache.offset, :], (count, each.shape[1], cache.offset, each.shape[3]))
        for each in (cache.keys, cache.values)
    )
    return batch


def copy_row(layers: Sequence[Any], source: int, target: int, start: int) -> None:
    """Make one sequence of a batch the same as another, from which it differs only past `start`."""
    for layer in layers:
        for states in (layer.keys, layer.values):
            states[target, :, start:] = mx.contiguous(states[source, :, start:])


def _unrotated(cache: Any) -> Any:
    from nbkit.engines.mlx.window_cache import WindowCache  # imports mlx-lm, which a model of mlx-vlm does without

    return WindowCache(cache.max_size)


def _kind(cache: Any) -> str:
    """mlx-vlm has classes of its own, by the same names."""
    return type(cache).__name__
