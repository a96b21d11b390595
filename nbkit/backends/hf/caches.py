"""The key-value caches of transformers: cutting one, and joining several into a padded batch."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers import DynamicCache


def is_attention_only(cache: Any) -> bool:
    kinds = {type(layer).__name__ for layer in getattr(cache, "layers", [None])}
    return kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}


def is_whole(cache: Any, length: int) -> bool:
    """Whether it holds every token, at that length. Recurrent state does not, nor a window that has begun to slide."""
    return is_attention_only(cache) and not any(
        layer.is_sliding and length >= layer.sliding_window for layer in cache.layers
    )


def sharing(cache: Any) -> Any:
    """Another cache over the same tensors. That is safe, since a dynamic layer never writes into them."""
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


class Batch:
    """Several sequences' caches as one, padded on the left. It takes over their tensors until `split`."""

    def __init__(self, caches: Mapping[int, Any]) -> None:
        self.sequences = list(caches)
        self._caches = list(caches.values())
        lengths = [cache.get_seq_length() for cache in self._caches]
        self._padding = [max(lengths) - length for length in lengths]
        self.cache: Any = DynamicCache()
        for index, layers in enumerate(zip(*(cache.layers for cache in self._caches), strict=True)):
            self.cache.update(self._stacked(layers, "keys"), self._stacked(layers, "values"), index)

    def mask(self, device: torch.device) -> torch.Tensor:
        """For one more token each."""
        places = torch.arange(self.cache.get_seq_length() + 1, device=device)
        return (places >= torch.tensor(self._padding, device=device)[:, None]).long()

    def split(self) -> None:
        for index, joined in enumerate(self.cache.layers):
            for row, (cache, padding) in enumerate(zip(self._caches, self._padding, strict=True)):
                layer = cache.layers[index]
                for name in ("keys", "values"):
                    setattr(layer, name, getattr(joined, name)[row : row + 1, :, padding:].clone())
                if layer.is_sliding:
                    layer.cumulative_length = layer.keys.shape[-2]
            joined.keys = joined.values = None

    def _stacked(self, layers: tuple[Any, ...], name: str) -> torch.Tensor:
        pairs = zip(layers, self._padding, strict=True)
        stacked = torch.cat([torch.nn.functional.pad(getattr(layer, name), (0, 0, n, 0)) for layer, n in pairs])
        for layer in layers:
            setattr(layer, name, None)
        return stacked
