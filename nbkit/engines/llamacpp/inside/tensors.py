"""A ggml tensor. Its description is read in place, and its data through its backend, since that may be on a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llama_cpp as lib
import numpy as np
from numpy.typing import NDArray

from nbkit.core.errors import InputError
from nbkit.engines.llamacpp.native import ggml_function

_ADDRESS, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_DTYPES = {
    lib.GGML_TYPE_F32: np.float32,
    lib.GGML_TYPE_F16: np.float16,
    lib.GGML_TYPE_I32: np.int32,
    lib.GGML_TYPE_I64: np.int64,
}
_COMPUTE = 16  # GGML_TENSOR_FLAG_COMPUTE

Name = ctypes.c_char * 64
_get = ggml_function("ggml_backend_tensor_get", None, _ADDRESS, _ADDRESS, _SIZE, _SIZE)
_set = ggml_function("ggml_backend_tensor_set", None, _ADDRESS, _ADDRESS, _SIZE, _SIZE)
_size = ggml_function("ggml_nbytes", _SIZE, _ADDRESS)
_op_name = ggml_function("ggml_op_name", ctypes.c_char_p, ctypes.c_int)


class Tensor(ctypes.Structure):
    """`struct ggml_tensor`, as far as its name."""

    flags: int
    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", _ADDRESS),
        ("ne", ctypes.c_int64 * 4),
        ("nb", _SIZE * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_float * 16),
        ("flags", ctypes.c_int32),
        ("src", _ADDRESS * 10),
        ("view_src", _ADDRESS),
        ("view_offs", _SIZE),
        ("data", _ADDRESS),
        ("name", Name),
    )

    @property
    def operation(self) -> bytes:
        return bytes(_op_name(self.op))

    @property
    def computed(self) -> bool:
        return bool(self.flags & _COMPUTE)

    def skip(self) -> None:
        """Leave this node uncomputed, for as long as its graph is reused."""
        self.flags &= ~_COMPUTE

    def source(self, index: int) -> Tensor | None:
        return Tensor.from_address(address) if (address := self.src[index]) else None

    def read(self) -> NDArray[Any]:
        """A copy, with four axes in NumPy's order, which is the reverse of ggml's."""
        return self._view(self._bytes())

    @contextmanager
    def changed(self) -> Iterator[NDArray[Any]]:
        """A copy to change, which is then written back."""
        yield self._view(data := self._bytes())
        if data.size:
            _set(ctypes.addressof(self), data.ctypes.data, 0, data.size)

    def _bytes(self) -> NDArray[np.uint8]:
        if (data := np.empty(_size(ctypes.addressof(self)), np.uint8)).size:
            _get(ctypes.addressof(self), data.ctypes.data, 0, data.size)
        return data

    def _view(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        if self.type not in _DTYPES:
            raise InputError(
                f"llama.cpp keeps {self.name.decode()} in a type that nbkit cannot read. Use transformers."
            )
        return np.ndarray(self.ne[::-1], _DTYPES[self.type], data, 0, self.nb[::-1])


def has_known_layout() -> bool:
    """Whether this build's tensors have their name where `Tensor` does, and so all that comes before it."""
    address = ctypes.addressof(tensor := Tensor())
    return bool(ggml_function("ggml_get_name", _ADDRESS, _ADDRESS)(address) == address + type(tensor).name.offset)
