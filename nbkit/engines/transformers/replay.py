"""Decoding a token without the Python of the model's blocks, which takes a third of a small model's time on a CPU.

A block's own code runs twice: it is recorded, and at the next token the recording must give the same bits. From then
on the recording runs in its place. A block that cannot be recorded, or has hooks in it, runs as it is.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from nbkit.engines.transformers.fingerprint import has_global_hooks
from nbkit.engines.transformers.recording import Recording
from nbkit.engines.transformers.watched_cache import WatchedCache

_CONSTANTS = (type(None), bool, int, float, str)


class Replays:
    """For a float32 model on a CPU that nobody else holds, since a change to its attributes would go unnoticed.

    Each set of adapters needs one of these, with its `matrices`.
    """

    def __init__(self, model: Any, matrices: list[torch.Tensor]) -> None:
        self.blocks = [
            _Block(module, matrices)
            for module in model.get_decoder().modules()
            if isinstance(module, GradientCheckpointingLayer) and type(module).__module__.startswith("transformers.")
        ]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one token of one sequence, whose cache holds keys and values alone."""
        blocks = [] if has_global_hooks() else [block for block in self.blocks if block.can_replay()]
        try:
            for block in blocks:
                vars(block.module)["forward"] = block.forward
            with np.errstate(all="ignore"):
                yield
        finally:
            for block in blocks:
                vars(block.module).pop("forward", None)


class _Block:
    def __init__(self, module: torch.nn.Module, matrices: list[torch.Tensor]) -> None:
        self.module, self._matrices = module, matrices
        self.checked = self._failed = False
        self._own = partial(type(module).forward, module)
        inner = map(vars, list(module.modules())[1:])  # hooks on the block itself run around its forward
        self._hooks = [each[name] for each in inner for name in ("_forward_hooks", "_forward_pre_hooks")]
        self._recording: Recording | None = None
        self._form: list[object] = []
        self._inputs: list[torch.Tensor] = []
        self._output = torch.empty(0)

    def can_replay(self) -> bool:
        return not (self._failed or any(self._hooks) or "forward" in vars(self.module))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = _Call(args, kwargs)
        if not call.is_plain or (self._recording is not None and call.form != self._form):
            return self._own(*args, **kwargs)
        if self._recording is None:
            return self._record(call)
        if not self.checked:
            return self._check(call)
        return self._repeat(call, call.cache).clone()

    def _record(self, call: _Call) -> Any:
        self._form, self._inputs = call.form, [tensor.clone() for tensor in call.tensors]
        known = [*self._inputs, *self.module.parameters(), *self.module.buffers(), *self._matrices]
        recording = Recording(known, call.cache)
        args, kwargs = call.having(self._inputs, recording.cache)
        before = self._attributes()
        with recording:
            output = self._own(*args, **kwargs)
        recording.finish(output)
        if not (recording.repeatable and _same(before, self._attributes())):
            self._failed = True
            return output
        self._recording, self._output = recording, output
        return output.clone()

    def _check(self, call: _Call) -> Any:
        updates = _Updates(call.cache)
        args, kwargs = call.having(call.tensors, watched := WatchedCache(call.cache, updates.make))
        output = self._own(*args, **kwargs)
        repeated = self._repeat(call, updates)
        self.checked = torch.equal(repeated, output) and updates.agree and not watched.used_otherwise
        self._failed = not self.checked
        return output

    def _attributes(self) -> list[object]:
        """A block that changes these keeps a state, which a recording would not."""
        held = [each for module in self.module.modules() for each in (vars(module), vars(module)["_buffers"])]
        return [value for each in held for value in each.values()]

    def _repeat(self, call: _Call, cache: Any) -> torch.Tensor:
        assert self._recording is not None
        for kept, given in zip(self._inputs, call.tensors, strict=True):
            kept.copy_(given)
        self._recording.repeat(cache)
        return self._output


class _Call:
    """A block's arguments, taken apart. Calls of one `form` differ only in their tensors' values and their cache."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self.form: list[object] = [*kwargs]
        self.tensors: list[torch.Tensor] = []
        self.cache: Any = None
        self.is_plain = True
        self._take((*args, *kwargs.values()))

    def _take(self, values: tuple[Any, ...]) -> None:
        for value in values:
            if (kind := type(value)) is torch.Tensor and value.ndim < 4:  # a mask has 4, and grows
                self.tensors.append(value)
                self.form += (value.shape, value.dtype)
            elif kind in _CONSTANTS:
                self.form.append(value)
            elif kind is tuple:
                self.form.append((tuple, len(value)))
                self._take(value)
            elif isinstance(value, Cache) and self.cache is None:
                self.cache = value
                self.form.append(Cache)
            else:
                self.is_plain = False

    def having(self, tensors: list[torch.Tensor], cache: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with these in the place of its own."""
        remaining = iter(tensors)

        def swapped(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(swapped, value))
            return next(remaining) if type(value) is torch.Tensor else cache if isinstance(value, Cache) else value

        return swapped(self._args), {name: swapped(value) for name, value in self._kwargs.items()}


class _Updates:
    """Stands in for the cache while a recording repeats the updates that its block has just made, and compares them."""

    def __init__(self, cache: Any) -> None:
        self.agree = True
        self._cache = cache
        self._made: list[tuple[torch.Tensor, torch.Tensor, Any]] = []

    def make(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._made.append((keys, values, self._cache.update(keys, values, *args, **kwargs)))
        return self._made[-1][2]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        own_keys, own_values, cached = self._made.pop(0)
        self.agree &= torch.equal(keys, own_keys) and torch.equal(values, own_values)
        return cached


def _same(before: list[object], after: list[object]) -> bool:
    return list(map(id, before)) == list(map(id, after))
