"""Making transformers use LongRoPE's long factors for the early tokens of a long sequence."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def long_factors(model: Any, short_context: int) -> Iterator[None]:
    """RoPE picks its factors by the largest position in the call, so a far one is appended and its angles dropped."""

    def extended(positions: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(positions, (0, 1), value=short_context)

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if "position_ids" in kwargs:
            return args, {**kwargs, "position_ids": extended(kwargs["position_ids"])}
        return (args[0], extended(args[1]), *args[2:]), kwargs

    def after(_: Any, __: Any, angles: Any) -> Any:
        return tuple(each[:, :-1] for each in angles) if isinstance(angles, tuple) else angles[:, :-1]

    with ExitStack() as hooks:
        for module in model.modules():
            if "longrope" in str(getattr(module, "rope_type", "")):
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
        yield
