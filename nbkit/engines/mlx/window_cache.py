"""The cache of a sliding-window layer whose attention is read."""

from __future__ import annotations

from typing import Any

from mlx_lm.models.cache import KVCache


class WindowCache(KVCache):
    """A sliding window by its mask alone. Unlike a rotating cache, it keeps every key, in order, and can be rewound."""

    def __init__(self, window: int) -> None:
        KVCache.__init__(self)
        self._window = window

    def make_mask(self, count: int, window_size: int | None = None, return_array: bool = False) -> Any:
        return KVCache.make_mask(self, count, window_size=window_size or self._window, return_array=return_array)
