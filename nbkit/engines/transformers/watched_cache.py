"""A stand-in for a KV cache that tells whether a block did anything with it but `update`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class WatchedCache:
    """`update` is called in the place of the cache's own. All else goes to the cache, and sets `used_otherwise`."""

    used_otherwise: bool
    _cache: Any

    def __init__(self, cache: Any, update: Callable[..., Any]) -> None:
        vars(self).update(_cache=cache, update=update, used_otherwise=False)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._cache)  # for isinstance

    def __getattr__(self, name: str) -> Any:
        return getattr(self._used(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._used(), name, value)

    def __getitem__(self, index: int) -> Any:
        return self._used()[index]

    def __len__(self) -> int:
        return len(self._used())

    def _used(self) -> Any:
        vars(self)["used_otherwise"] = True
        return self._cache
