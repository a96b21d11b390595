"""The KV caches of transformers: preallocating, sharing a prefix, and joining several into a padded batch."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from nbkit.sources.weights import cache_values_per_token

_SPARE = 64  # tokens to preallocate, or an eighth of the length if that is more


def token_bytes(settings: Any, dtype: torch.dtype) -> int:
    """What one token adds to the cache."""
    return cache_values_per_token(settings.get_text_config().to_dict()) * dtype.itemsize


class PreallocatedLayer(DynamicLayer):
    """Writes new tokens into a preallocated buffer. transformers' own layer copies all that it holds at every step."""

    _storage: tuple[torch.Tensor, torch.Tensor] | None = None

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.keys is not None
        assert self.values is not None
        buffers, start = self._storage, self.keys.shape[-2]
        count = key_states.shape[-2]
        if buffers is None or start + count > buffers[0].shape[-2] or buffers[0].data_ptr() != self.keys.data_ptr():
            buffers = self._storage = _grown(self.keys, count), _grown(self.values, count)
        buffers[0].narrow(-2, start, count).copy_(key_states)
        buffers[1].narrow(-2, start, count).copy_(value_states)
        self.keys, self.values = buffers[0].narrow(-2, 0, start + count), buffers[1].narrow(-2, 0, start + count)
        return self.keys, self.values


def _grown(states: torch.Tensor, count: int) -> torch.Tensor:
    *outer, length, width = states.shape
    larger = states.new_empty((*outer, length + count + max(_SPARE, length // 8), width))
    larger.narrow(-2, 0, length).copy_(states)
    return larger


def preallocated(cache: Any) -> Any:
    """Switches the layers of a cache that a first forward pass has filled to `PreallocatedLayer`."""
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = PreallocatedLayer
    return cache


def _drop_buffers(layer: Any) -> None:
    vars(layer).pop("_storage", None)


def _is_placeholder(layer: Any) -> bool:
    """A layer that holds nothing, such as one of Gemma 4's that read an earlier layer's keys."""
    return type(layer).__name__ == "DummyLayer"


def is_attention_only(cache: Any) -> bool:
    if type(cache) is not DynamicCache:  # a subclass may keep recurrent state beside its layers, as MiniMax's does
        return False
    kinds = {type(layer).__name__ for layer in cache.layers if not _is_placeholder(layer)}
    return kinds <= {"PreallocatedLayer", "DynamicLayer", "DynamicSlidingWindowLayer"}


def holds_every_token(cache: Any, length: int) -> bool:
    """Whether it would at that length. Recurrent state does not, nor a window that has begun to slide."""
    return is_attention_only(cache) and not any(
        getattr(layer, "is_sliding", False) and length >= layer.sliding_window for layer in cache.layers
    )


def shared_copy(cache: Any) -> Any:
    """Another cache over the same tensors. Neither writes into them again."""
    for layer in cache.layers:
        _drop_buffers(layer)
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    return other


def own_copy(cache: Any) -> Any:
    """For recurrent state or a sliding window, which change in place. `None` if this cache cannot be copied."""
    try:
        with torch.inference_mode():
            return copy.deepcopy(cache)
    except (RuntimeError, TypeError):
        return None


def repeated(cache: Any, count: int) -> Any:
    """Another cache, with `count` rows that each hold this one's sequence."""
    other = shared_copy(cache)
    for layer in other.layers:
        if not _is_placeholder(layer) and layer.get_seq_length():
            layer.keys, layer.values = (each.expand(count, *each.shape[1:]) for each in (layer.keys, layer.values))
    return other


class BatchedCache:
    """Several sequences' caches as one, padded on the left. It takes over their tensors until `split`."""

    def __init__(self, caches: Mapping[int, Any]) -> None:
        self.sequences = list(caches)
        self._caches = list(caches.values())
        lengths = [cache.get_seq_length() for cache in self._caches]
        self._padding = [max(lengths) - length for length in lengths]
        self.cache: Any = DynamicCache()
        for index, layers in enumerate(zip(*(cache.layers for cache in self._caches), strict=True)):
            if _is_placeholder(layers[0]):
                self.cache.layers.append(layers[0])
            else:
                self.cache.update(self._stacked(layers, "keys"), self._stacked(layers, "values"), index)
        preallocated(self.cache)

    def mask(self, device: torch.device) -> torch.Tensor:
        """The attention mask for one more token in each sequence."""
        places = torch.arange(self.cache.get_seq_length() + 1, device=device)
        return (places >= torch.tensor(self._padding, device=device)[:, None]).long()

    def copy_row(self, source: int, target: int, shared: int) -> None:
        """Make one sequence the same as another that is as long. Their first `shared` tokens are the same already."""
        origin, row = self.sequences.index(source), self.sequences.index(target)
        start = self._padding[row] + shared
        for layer in self.cache.layers:
            for states in () if _is_placeholder(layer) else (layer.keys, layer.values):
                states[row, :, start:] = states[origin, :, start:]

    def split(self) -> None:
        for index, joined in enumerate(self.cache.layers):
            if _is_placeholder(joined):
                continue
            for row, (cache, padding) in enumerate(zip(self._caches, self._padding, strict=True)):
                layer = cache.layers[index]
                for name in ("keys", "values"):
                    setattr(layer, name, getattr(joined, name)[row : row + 1, :, padding:].clone())
                if layer.is_sliding:
                    layer.cumulative_length = layer.keys.shape[-2]
            joined.keys = joined.values = None
            _drop_buffers(joined)

    def _stacked(self, layers: tuple[Any, ...], name: str) -> torch.Tensor:
        pairs = zip(layers, self._padding, strict=True)
        stacked = torch.cat([torch.nn.functional.pad(getattr(layer, name), (0, 0, n, 0)) for layer, n in pairs])
        for layer in layers:
            setattr(layer, name, None)
            _drop_buffers(layer)
        return stacked
