"""How float32 weights lie in a CPU's memory. No value changes."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch

from nbkit.core import machine

_TRIM_EVERY = 32 << 20


def arrange(model: Any, stored: torch.dtype) -> None:
    """`stored` is the checkpoint's type."""
    if stored.itemsize == 2 and (eyes := model.get_encoder("image")) is not model:
        _keep_narrow(eyes, stored)
    if torch.backends.mkl.is_available():
        _store_by_column(model)
    machine.trim_heap()


def weight_bytes(model: Any) -> int:
    narrow = [module.narrow for module in model.modules() if isinstance(module, _NarrowLinear)]
    return sum(tensor.nbytes for tensor in [*model.parameters(), *narrow])


class _NarrowLinear(torch.nn.Module):
    """Its 16-bit weight is a buffer, since transformers takes a model's type from its parameters."""

    def __init__(self, narrow: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.narrow, self.bias = torch.nn.Buffer(narrow), bias
        self.out_features, self.in_features = narrow.shape

    @property
    def weight(self) -> torch.Tensor:
        return self.narrow.float()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(inputs, self.weight, self.bias)


def _keep_narrow(module: torch.nn.Module, stored: torch.dtype) -> None:
    """An image encoder multiplies hundreds of rows at once, so widening its weights at each use costs little."""
    for name, child in module.named_children():
        if not _is_plain(child):
            _keep_narrow(child, stored)
        elif torch.equal((narrow := child.weight.data.to(stored)).float(), child.weight):
            setattr(module, name, _NarrowLinear(narrow, child.bias))
    machine.trim_heap()


def _store_by_column(model: Any) -> None:
    """The order in which MKL multiplies a few rows fastest."""
    freed = 0
    for module in filter(_is_plain, model.modules()):
        module.weight.data = module.weight.data.t().contiguous().t()
        freed += module.weight.nbytes
        if freed > _TRIM_EVERY:  # the loader's threads made the old copies, so this one cannot reuse their room
            machine.trim_heap()
            freed = 0


def _is_plain(module: torch.nn.Module) -> TypeGuard[torch.nn.Linear]:
    return type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter
