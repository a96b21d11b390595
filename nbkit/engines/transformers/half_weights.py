"""Matrices that are stored in a checkpoint's 16 bits and compute in float32, on a CPU.

Decoding is bound by reading the weights, so half the bytes take about half the time. The model's own code sees a
float32 parameter.
"""

from __future__ import annotations

import math
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from nbkit.engines.transformers.packed import Packed, largest_in
from nbkit.engines.transformers.table_file import TableFile


class Matrix:
    """The values: as the checkpoint has them, or packed, or both; or else in float32."""

    def __init__(self, stored: torch.Tensor) -> None:
        self.shape = stored.shape
        self.stored: torch.Tensor | TableFile | None = stored
        self.packed: Packed | None = None
        self.wide: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        held = self.stored, self.packed, self.wide
        return sum(each.nbytes for each in held if isinstance(each, (torch.Tensor, Packed)))

    def pack(self, pool: Executor, *, is_table: bool) -> None:
        """Starts on `packed`. Rows cannot be read from that, so a matrix that is an embedding too goes to a file."""
        assert isinstance(self.stored, torch.Tensor)
        if not math.isfinite(largest := largest_in(self.stored)):
            return
        if is_table:
            with suppress(OSError):
                self.stored = TableFile(self.stored)
        self.packed = Packed(self.stored, largest, pool)
        if not is_table:
            self.stored = None

    def values(self) -> torch.Tensor:
        """In float32. Unpacking is slow."""
        if self.wide is not None:
            return self.wide
        if self.stored is not None:
            return self.stored[:].float()
        assert self.packed
        return self.packed.values()

    def widen(self) -> torch.Tensor:
        """Go over to float32 for good."""
        if self.wide is None:
            with torch.inference_mode(False):
                self.wide, self.stored, self.packed = self.values(), None, None
        return self.wide

    def linear(self, inputs: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if not self.packed:
            return functional.linear(inputs, self.values(), bias)
        if inputs.ndim == 1:
            return self.linear(inputs[None], bias)[0]
        if not inputs.numel():  # an expert that no token chose
            return inputs.new_empty((*inputs.shape[:-1], self.shape[0]))
        outputs = self.packed.linear(inputs)
        return outputs if bias is None else outputs.add_(bias)

    def embedding(self, ids: torch.Tensor) -> torch.Tensor:
        if isinstance(self.stored, TableFile):
            return self.stored.rows(ids).float()
        return functional.embedding(ids, self.widen() if self.stored is None else self.stored).float()


class HalfWeight(torch.Tensor):
    """`linear` and `embedding` use the 16 bits. Any other use of the values, or a change, widens them for good."""

    matrix: Matrix

    def __new__(cls, matrix: Matrix) -> HalfWeight:
        cpu = torch.device("cpu")
        weight = torch.Tensor._make_wrapper_subclass(cls, matrix.shape, dtype=torch.float32, device=cpu)  # noqa: SLF001
        weight.matrix = matrix
        return weight

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copied: torch.Tensor = memo.setdefault(id(self), torch.nn.Parameter(self.matrix.values().clone(), False))
        return copied

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(args[1], cls):
            matrix = args[1].matrix
            if func is functional.linear:
                return matrix.linear(args[0], *args[2:], **kwargs)
            if func is functional.embedding and kwargs.get("max_norm") is None:
                return matrix.embedding(args[0])
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # A view of a parameter may not be an inference tensor.
        with torch.inference_mode(torch.is_inference_mode_enabled() and not func.is_view):
            if func is torch.ops.aten.detach.default:
                return cls(args[0].matrix)
            args, kwargs = tree_map_only(cls, lambda weight: weight.matrix.widen(), (args, kwargs or {}))
            return func(*args, **kwargs)
