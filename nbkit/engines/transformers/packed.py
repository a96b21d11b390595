"""A matrix in the form that FBGEMM multiplies: float16 weights, with float32 inputs, sums and outputs."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nbkit.core import machine
from nbkit.engines.transformers.table_file import TableFile

_SLICE = 1 << 22  # weights that are packed at once, which takes a float32 copy of them
_ROW_BLOCK = 64  # a multiple of the kernels' widths
COLUMN_BLOCK = 512  # FBGEMM allocates each row in whole blocks
_scratch = threading.local()  # of the pool's threads


class Packed:
    """float16 holds a bfloat16 exactly only from 2⁻¹⁷ to 2¹⁶, so a power of two moves the largest weight to the top.

    Weights down to 2⁻³¹ of that one are then exact, and smaller ones are within 2⁻³⁹ of it.
    """

    def __init__(self, stored: torch.Tensor | TableFile, largest: float, pool: Executor) -> None:
        """Starts on the work, which `finish` waits for."""
        self.nbytes = packed_bytes(stored.shape)
        self.scale = 2.0 ** max(math.frexp(largest)[1] - 15, -60)
        self.product = torch.ops.quantized.linear_dynamic_fp16.default._op  # noqa: SLF001 (less Python in each call)
        self.slices: list[Any] = []
        self._rows = max(_SLICE // stored.shape[1] // _ROW_BLOCK, 1) * _ROW_BLOCK
        self._coming = pool.map(partial(self._packed, stored), range(0, stored.shape[0], self._rows))

    def finish(self) -> Packed:
        for each in self._coming:
            self.slices.append(each)
            if len(self.slices) % 2 == 0:
                machine.trim_heap()  # the copies leave holes in it
        return self

    def linear(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch._C.DisableTorchFunction():  # noqa: SLF001 (looking for overrides costs more than a small product)
            parts = [self.product(inputs, each) for each in self.slices]
        outputs: torch.Tensor = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        return outputs.mul_(self.scale)

    def steps(self, inputs: torch.Tensor, out: NDArray[np.float32]) -> list[Callable[[], object]]:
        """Calls that write what `linear` gives into `out`, with the least Python."""
        product, scale = self.product, np.array(self.scale, np.float32)

        def step(rows: Any, target: NDArray[np.float32]) -> Callable[[], object]:
            return lambda: np.multiply(product(inputs, rows).numpy(), scale, target)

        return [step(each, out[..., at * self._rows : (at + 1) * self._rows]) for at, each in enumerate(self.slices)]

    def values(self) -> torch.Tensor:
        return torch.cat([torch.ops.quantized.linear_unpack_fp16(each)[0] for each in self.slices]).mul_(self.scale)

    def _packed(self, stored: torch.Tensor | TableFile, start: int) -> Any:
        rows = stored[start : start + self._rows]
        if not hasattr(_scratch, "values"):
            _scratch.values = torch.empty(0, dtype=torch.float32, device="cpu")
        wide = _scratch.values.resize_(rows.shape).copy_(rows).div_(self.scale)
        return torch.ops.quantized.linear_prepack_fp16(wide, None)


def packed_bytes(shape: torch.Size) -> int:
    return shape[0] * math.ceil(shape[1] / COLUMN_BLOCK) * COLUMN_BLOCK * 2


def saves_memory(shape: torch.Size) -> bool:
    return packed_bytes(shape) < shape.numel() * 4


def largest_in(stored: torch.Tensor) -> float:
    """Not finite if any value is not. Packing would hide that."""
    return float(torch.stack(stored.aminmax()).abs().max())


def can_pack() -> bool:
    """Whether this torch has the kernels, and they give float32's numbers.

    On Arm, a torch that has FBGEMM at all may have only its reference code, which is far slower than float32.
    """
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    values = torch.arange(40 * 72, dtype=torch.float32, device="cpu").sin()
    stored, inputs = values.view(40, 72).bfloat16(), values[: 3 * 72].view(3, 72)
    try:
        with warnings.catch_warnings(), ThreadPoolExecutor(1) as pool:
            warnings.simplefilter("ignore")  # torch says only once that something is deprecated
            packed = Packed(stored, 1.0, pool).finish()
            found, unpacked = packed.linear(inputs), packed.values()
    except (AttributeError, RuntimeError):
        return False
    expected = inputs.double() @ stored.double().T
    return torch.equal(unpacked, stored.float()) and torch.allclose(found.double(), expected, rtol=0, atol=1e-4)
