"""Forward hooks, which MLX's modules lack."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeAlias

Hook: TypeAlias = Callable[..., Any]
"""Runs in a module's place. It gets the module's own call, and then that call's arguments."""

_CALL = "hooked_call"


@contextmanager
def hooked(module: Any, hook: Hook) -> Iterator[None]:
    """Only this one object changes. A second hook on it goes around the first."""
    kind, attributes = module.__class__, vars(module)
    inner = attributes.get(_CALL)
    try:
        attributes[_CALL] = partial(hook, inner or module.__call__)
        module.__class__ = kind if inner else _hookable(kind)
        yield
    finally:
        module.__class__ = kind
        attributes[_CALL] = inner
        if not inner:
            del attributes[_CALL]


@cache
def _hookable(kind: type) -> type:
    """Python looks for `__call__` on the class, so a hooked module belongs to a subclass for the while."""
    return type(kind.__name__, (kind,), {"__call__": lambda self, *args, **kwargs: vars(self)[_CALL](*args, **kwargs)})
