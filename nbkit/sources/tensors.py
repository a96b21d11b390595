"""Reading single tensors of a weights file as float32. Nothing stays mapped, so the file may be rewritten later."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nbkit.core.errors import LoadError
from nbkit.sources.weights import refuse_pointer

Floats: TypeAlias = NDArray[np.float32]
Unpickle: TypeAlias = Callable[[Path], dict[str, Any]]
"""Gives the tensors in one of PyTorch's files."""
_STORED_AS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def read_floats(path: Path, offset: int, count: int, kind: str) -> Floats:
    """`kind` is `F32`, `F16`, `BF16` or `F64`. NumPy lacks bfloat16, which is the upper half of a float32."""
    values = np.fromfile(path, _STORED_AS[kind], count, offset=offset)
    return (
        (values.astype(np.uint32) << 16).view(np.float32) if kind == "BF16" else values.astype(np.float32, copy=False)
    )


class TensorFile:
    """A safetensors file, or one of PyTorch's. `shapes` has its tensors of floats, and `others` names the rest."""

    def __init__(self, path: Path, unpickle: Unpickle | None = None) -> None:
        refuse_pointer(path)
        self._path = path
        self._entries: dict[str, Any] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        try:
            self._unpickle(unpickle) if unpickle and path.suffix == ".bin" else self._read_header()
        except Exception as error:
            reason = str(error).partition("\n")[0][:200]
            raise LoadError(f"{path} is truncated or damaged ({reason}). Save or download it again.") from None
        self.others = [name for name in self._entries if name not in self.shapes]

    def read(self, name: str) -> Floats:
        return self.start(name, math.prod(self.shapes[name])).reshape(self.shapes[name])

    def start(self, name: str, count: int) -> Floats:
        """At most its first `count` numbers."""
        entry, count = self._entries[name], min(count, math.prod(self.shapes[name]))
        if isinstance(entry, dict):
            return read_floats(self._path, self._data + entry["data_offsets"][0], count, entry["dtype"])
        return np.array(entry.detach().flatten()[:count].float().numpy())

    def _read_header(self) -> None:
        from safetensors import safe_open

        with safe_open(self._path, "numpy"), self._path.open("rb") as file:  # the library checks every offset
            self._entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data = file.tell()
        self._entries.pop("__metadata__", None)
        self.shapes = {
            name: tuple(each["shape"]) for name, each in self._entries.items() if each["dtype"] in _STORED_AS
        }

    def _unpickle(self, unpickle: Unpickle) -> None:
        self._entries = unpickle(self._path)
        self.shapes = {name: tuple(each.shape) for name, each in self._entries.items() if each.is_floating_point()}
