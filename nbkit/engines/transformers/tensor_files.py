"""Reading a small file of PyTorch weights as NumPy arrays."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file


def unpickle(path: Path) -> dict[str, Any]:
    return dict(torch.load(path, "cpu", weights_only=True))


def read_arrays(folder: Path) -> dict[str, NDArray[np.float32]]:
    safe = folder / "model.safetensors"
    tensors = load_file(safe) if safe.exists() else unpickle(folder / "pytorch_model.bin")
    return {key: tensor.float().numpy().copy() for key, tensor in tensors.items()}  # copied, or they stay mapped
