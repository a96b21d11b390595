"""Laying out float32 weights in CPU memory for speed and size. No value changes."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch

from nbkit.core import machine

_TRIM_EVERY = 32 << 20


def arrange(model: Any, stored: torch.dtype) -> None:
    """`stored` is the checkpoint's dtype."""
    if stored.itemsize == 2 and (image_encoder := model.get_encoder("image")) is not model:
        _store_in_16_bits(image_encoder, stored)
    if torch.backends.mkl.is_available():
        _store_by_column(model)
    machine.trim_heap()


def weight_bytes(model: Any) -> int:
    halves = [module.half_weight for module in model.modules() if isinstance(module, HalfLinear)]
    return sum(tensor.nbytes for tensor in [*model.parameters(), *halves])


class HalfLinear(torch.nn.Module):
    """Stores 16 bits and computes in 32. The weight is a buffer, since transformers reads dtype from parameters."""

    def __init__(self, half_weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.half_weight, self.bias = torch.nn.Buffer(half_weight), bias
        self.out_features, self.in_features = half_weight.shape

    @property
    def weight(self) -> torch.Tensor:
        return self.half_weight.float()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(inputs, self.weight, self.bias)


def _store_in_16_bits(module: torch.nn.Module, stored: torch.dtype) -> None:
    """An image encoder multiplies hundreds of rows at once, so upcasting its weights at each use costs little."""
    for name, child in module.named_children():
        if not _is_plain(child):
            _store_in_16_bits(child, stored)
        elif torch.equal((half_weight := child.weight.data.to(stored)).float(), child.weight):
            setattr(module, name, HalfLinear(half_weight, child.bias))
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


def _is_plain(module: torch.nn.Module) -> TypeGuard[torch.nn.Linear]:
    return type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter
