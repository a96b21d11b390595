"""A GGUF file's metadata and its list of tensors. llama.cpp's own calls give neither the names nor the shapes."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nbkit.core.errors import LoadError
from nbkit.sources.tensors import Floats, read_floats
from nbkit.sources.weights import refuse_pointer

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
FLOATS = {0: "F32", 1: "F16", 30: "BF16"}
Q8_0 = 8
_Q8_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])


class Stored(NamedTuple):
    """`shape` is in NumPy's order, and `kind` is ggml's number for its type."""

    shape: tuple[int, ...]
    kind: int
    offset: int


@dataclass(frozen=True)
class Header:
    """In `values`, an array is only its length."""

    path: Path
    values: dict[str, Any]
    tensors: dict[str, Stored]

    def start(self, name: str, count: int) -> Floats | None:
        """At most a tensor's first `count` numbers, if it has floats or is Q8_0."""
        if (stored := self.tensors.get(name)) is None or stored.kind not in (*FLOATS, Q8_0):
            return None
        count = min(count, math.prod(stored.shape))
        if stored.kind != Q8_0:
            return read_floats(self.path, stored.offset, count, FLOATS[stored.kind])
        blocks = np.fromfile(self.path, _Q8_BLOCK, count // 32, offset=stored.offset)
        return np.asarray(blocks["scale"][:, None].astype(np.float32) * blocks["values"]).ravel()


def read_header(path: Path) -> Header:
    refuse_pointer(path)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise LoadError(f"{path} is not a GGUF file. Name a .gguf file, or an adapter's folder.")
        try:
            return _Reader(file, path.stat().st_size).header(path)
        except (struct.error, LookupError, ValueError, TypeError, ArithmeticError, RecursionError):
            raise LoadError(f"{path} is truncated or damaged. Download it again.") from None


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def header(self, path: Path) -> Header:
        _, n_tensors, n_values = self._numbers("IQQ")
        values = {self._text(): self._value(*self._numbers("I")) for _ in range(n_values)}
        listed: list[Any] = [(self._text(), self._shape(), *self._numbers("IQ")) for _ in range(n_tensors)]
        data = self._file.tell() + -self._file.tell() % values.get("general.alignment", 32)
        return Header(path, values, {name: Stored(shape, kind, data + at) for name, shape, kind, at in listed})

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._file.read(self._bounded(struct.calcsize(f"<{layout}"))))

    def _shape(self) -> tuple[int, ...]:
        return self._numbers(f"{self._numbers('I')[0]}Q")[::-1]

    def _text(self) -> str:
        return self._file.read(self._bounded(*self._numbers("Q"))).decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._text() if kind == _STRING else self._numbers(_NUMBERS[kind])[0]
        inner, count = self._numbers("IQ")
        if inner in _NUMBERS:
            self._file.seek(self._bounded(count * struct.calcsize(_NUMBERS[inner])), 1)
        else:
            for _ in range(count):
                self._value(inner)
        return count

    def _bounded(self, size: int) -> int:
        if size > self._size:
            raise ValueError(size)
        return size
