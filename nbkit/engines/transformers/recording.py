"""The tensor operations of one call of a block, to be repeated on the same memory without the block's Python.

Every tensor of the call is kept, so its views need not be made again. Only the cached keys and values change shape.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nbkit.engines.transformers.half_weights import HalfWeight
from nbkit.engines.transformers.watched_cache import WatchedCache

Step = Callable[[], object]

# It alone may ask how long the cache is, since with one query and no mask it makes nothing of that.
_ATTENTION = "transformers.integrations.sdpa_attention"
_METADATA = {"__get__", "dim", "is_contiguous", "numel", "size"}
# These give a view where they can.
_VIEWS = {"__get__", "__getitem__", "chunk", "contiguous", "dropout", "expand", "flatten", "float", "permute"}
_VIEWS |= {"reshape", "split", "squeeze", "to", "transpose", "type_as", "unbind", "unsqueeze", "view"}
# Those of these names in `torch` take `out`.
_WRITING = {"add", "addmm", "cat", "div", "mean", "mul", "neg", "pow", "rsqrt", "sigmoid", "stack", "sub", "tanh"}
_OTHERS = {"gelu", "layer_norm", "linear", "matmul", "relu", "repeat_interleave", "rms_norm", "silu", "square"}
# NumPy rounds these as torch does, and a call takes a third of the time.
_UFUNCS = {"add": np.add, "mul": np.multiply, "neg": np.negative, "sub": np.subtract}


class Recording(TorchFunctionMode):
    """Records while it is entered. The block is given `self.cache`, and may read the `known` tensors.

    Whatever could go otherwise in another call, such as reading a value in Python, clears `repeatable`.
    """

    def __init__(self, known: Iterable[torch.Tensor], cache: Any) -> None:
        super().__init__()
        self.repeatable = True
        self.cache = WatchedCache(cache, self._update_cache)
        self._known = {id(tensor): tensor for tensor in known}
        self._steps: list[Step] = []
        self._real_cache = cache
        self._cached: tuple[Any, ...] = ()  # the keys and values, from the update until attention has used them
        self._updating = False

    def finish(self, output: torch.Tensor) -> None:
        self.repeatable &= id(output) in self._known and not self._cached and not self.cache.used_otherwise
        self._real_cache, self._cached = None, ()
        del self.cache

    def repeat(self, cache: Any) -> None:
        self._real_cache = cache
        try:
            with torch._C.DisableTorchFunction():  # noqa: SLF001 (looking for overrides costs more than a small product)
                for step in self._steps:
                    step()
        finally:
            self._real_cache, self._cached = None, ()

    def _update_cache(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        def step() -> None:
            self._cached = self._real_cache.update(*args, **kwargs)

        self.repeatable &= self._knows(args, kwargs)
        self._updating = True
        step()
        self._updating = False
        self._steps.append(step)
        return self._cached

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if self.repeatable and not self._updating:
            in_attention = sys._getframe(1).f_globals.get("__name__") == _ATTENTION  # noqa: SLF001
            self.repeatable = (in_attention or self._knows(args, kwargs)) and self._add(func, args, kwargs, result)
            self._known |= {id(tensor): tensor for tensor in _tensors(result)}
        return result

    def _add(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        name, made = getattr(func, "__name__", ""), list(_tensors(result))
        if not made:
            return name in _METADATA
        if func is functional.scaled_dot_product_attention:
            return self._add_attention(args, kwargs, result)
        if not self._knows(args, kwargs) or "out" in kwargs or kwargs.get("inplace"):
            return False
        if name in _VIEWS - {"to", "type_as"} and any(True for _ in _tensors((args[1:], kwargs))):
            return False  # values choose the elements
        if name in _VIEWS and all(_shares_memory(each, args[0]) for each in made):
            return True
        if func is functional.linear and isinstance(args[1], HalfWeight) and not kwargs and not _has_half(args[2:]):
            self._steps += _product(args[1], result, args[0], *args[2:])
            return True
        if name == "dropout" or result is not made[0] or name not in _VIEWS | _WRITING | _OTHERS or _has_half(args):
            return False
        self._steps += _in_numpy(name, args, kwargs, result) or [_in_torch(func, args, kwargs, result)]
        return True

    def _add_attention(self, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> bool:
        if list(map(id, args[1:])) != list(map(id, self._cached)) or not self._knows(args[0], kwargs):
            return False
        attend = partial(functional.scaled_dot_product_attention, args[0], **kwargs)
        self._steps.append(lambda: result.copy_(attend(*self._cached)))
        self._cached = ()
        return not kwargs.get("dropout_p")

    def _knows(self, *values: Any) -> bool:
        return all(id(tensor) in self._known for tensor in _tensors(values))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, slice):
        yield from _tensors((value.start, value.stop, value.step))
    elif isinstance(value, (tuple, list, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def _has_half(value: Any) -> bool:
    return any(isinstance(each, HalfWeight) for each in _tensors(value))


def _shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return not _has_half((one, other)) and one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _product(weight: HalfWeight, result: torch.Tensor, inputs: torch.Tensor, bias: Any = None) -> list[Step]:
    if not (packed := weight.matrix.packed) or inputs.ndim < 2:
        return [lambda: result.copy_(weight.matrix.linear(inputs, bias))]
    out = result.numpy()
    return packed.steps(inputs, out) + ([] if bias is None else [partial(np.add, out, _array(bias), out)])


def _in_torch(func: Any, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> Step:
    if func.__name__ in _WRITING:
        return partial(getattr(torch, func.__name__), *args, **kwargs, out=result)
    compute = partial(func, *args, **kwargs)
    return lambda: result.copy_(compute())


def _in_numpy(name: str, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> list[Step]:
    """No steps, if NumPy has none that give the same bits."""
    if any(each.dtype != torch.float32 for each in _tensors((args, result))):
        return []
    out = result.numpy()
    if name == "cat" and kwargs.keys() <= {"dim"} and all(each.ndim == result.ndim for each in args[0]):
        axis = args[1] if args[1:] else kwargs.get("dim", 0)
        return [partial(np.concatenate, list(map(_array, args[0])), axis, out)]
    if kwargs:
        return []
    if name == "pow" and isinstance(args[1], (int, float)) and args[1] == 2:
        return [partial(np.square, _array(args[0]), out)]
    if name in _UFUNCS and len(args) == _UFUNCS[name].nin:
        return [partial(_UFUNCS[name], *map(_array, args), out)]
    return []


def _array(value: Any) -> Any:
    return value.detach().numpy() if isinstance(value, torch.Tensor) else np.array(value, np.float32)
