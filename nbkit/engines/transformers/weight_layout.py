"""Laying out the weights of a float32 model in CPU memory, for speed and size."""

from __future__ import annotations

from collections import defaultdict
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

import torch
from safetensors import safe_open

from nbkit.core import machine
from nbkit.engines.transformers.half_weights import HalfWeight, Matrix
from nbkit.engines.transformers.packed import can_pack, packed_bytes, saves_memory
from nbkit.sources import weights

Halves: TypeAlias = dict[tuple[int, ...], torch.dtype]
_HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_TRIM_EVERY = 32 << 20
_MOST_THREADS = 8  # each holds a slice in float32


def stored_halves(folder: Path) -> Halves:
    """The shapes whose matrices can stay in the one 16-bit type that the files have for them.

    A config may misstate the type, and names get converted.
    """
    paths = weights.weight_paths(folder)
    if any(path.suffix != ".safetensors" for path in paths):
        return {}
    kinds: dict[tuple[int, ...], set[str]] = defaultdict(set)
    for path in paths:
        with safe_open(path, "numpy") as tensors:
            for tensor in map(tensors.get_slice, tensors.keys()):
                kinds[tuple(tensor.get_shape())].add(tensor.get_dtype())
    halves: Halves = {
        shape: _HALF_TYPES[kind]
        for shape, (kind, *others) in kinds.items()
        if len(shape) == 2 and kind in _HALF_TYPES and not others and saves_memory(torch.Size(shape))
    }
    return halves if halves and can_pack() else {}


def expect_halves(model: Any, halves: Halves) -> None:
    """Give an empty model's matrices the checkpoint's type, in which transformers then loads them."""
    for module in filter(_may_stay_half, model.modules()):
        if dtype := halves.get(tuple(module.weight.shape)):
            module.weight.data = module.weight.data.to(dtype)


def expected_bytes(empty: Any, halves: Halves) -> int:
    """What `weight_bytes` will be, for a model on the meta device."""
    expect_halves(empty, halves)
    multiplied = _multiplied(empty)
    return sum(packed_bytes(each.shape) if id(each) in multiplied else each.nbytes for each in empty.parameters())


def arrange(model: Any, stored: torch.dtype, threads: int) -> None:
    """Hold 16-bit matrices as `HalfWeight`, and store the others by column. `stored` is the checkpoint's dtype."""
    if stored.itemsize == 2:
        for module in filter(_is_plain, _image_modules(model)):
            if torch.equal((narrow := module.weight.data.to(stored)).to(module.weight.dtype), module.weight):
                module.weight.data = narrow
    with ThreadPoolExecutor(min(threads, _MOST_THREADS)) as pool:
        _hold_halves(model, pool)
    if torch.backends.mkl.is_available():
        _store_by_column(model)
    machine.trim_heap()


def weight_bytes(model: Any) -> int:
    return sum((each.matrix if isinstance(each, HalfWeight) else each).nbytes for each in model.parameters())


def _hold_halves(model: Any, pool: Executor) -> None:
    """A few matrices at a time, so that the weights are never held twice."""
    multiplied, waiting = _multiplied(model), list[Matrix]()
    for key, places in _places_of_halves(model).items():
        matrix = Matrix(getattr(*places[0]).data)
        weight = torch.nn.Parameter(HalfWeight(matrix), requires_grad=False)
        for module, name in places:
            setattr(module, name, weight)
        if key in multiplied:
            matrix.pack(pool, is_table=not all(isinstance(module, torch.nn.Linear) for module, _ in places))
            waiting.append(matrix)
        if sum(each.nbytes for each in waiting) > _TRIM_EVERY:
            _finish(waiting)
    _finish(waiting)


def _finish(waiting: list[Matrix]) -> None:
    while waiting:
        if packed := waiting.pop().packed:
            packed.finish()
    machine.trim_heap()


def _store_by_column(model: Any) -> None:
    """Column-major order, in which MKL multiplies a few rows fastest."""
    freed = 0
    for module in filter(_is_plain, model.modules()):
        module.weight.data = module.weight.data.t().contiguous().t()
        freed += module.weight.nbytes
        if freed > _TRIM_EVERY:  # the loader's threads made the old copies, so this one cannot reuse their memory
            machine.trim_heap()
            freed = 0


def _places_of_halves(model: Any) -> dict[int, list[tuple[Any, str]]]:
    """By each 16-bit matrix's id, its modules and its names in them, which are several if it is tied."""
    places = defaultdict(list)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if _is_half(weight):
                places[id(weight)].append((module, name))
    return places


def _multiplied(model: Any) -> set[int]:
    """The ids of the matrices to pack. An image encoder takes hundreds of rows at once, so it widens at each use."""
    for_images = set(_image_modules(model))
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear) and module not in for_images]
    return {id(layer.weight) for layer in layers if _is_half(layer.weight)}


def _image_modules(model: Any) -> list[Any]:
    encoder = model.get_encoder("image")
    return [] if encoder in (None, model) else list(encoder.modules())


def _may_stay_half(module: torch.nn.Module) -> TypeGuard[torch.nn.Linear | torch.nn.Embedding]:
    """A table that is not trained is computed, not loaded."""
    return (_is_plain(module) or isinstance(module, torch.nn.Embedding)) and module.weight.requires_grad


def _is_half(weight: torch.Tensor) -> bool:
    return weight.ndim == 2 and weight.dtype in _HALF_TYPES.values()


def _is_plain(module: torch.nn.Module) -> TypeGuard[torch.nn.Linear]:
    return type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter
