"""torch's devices: choosing one, its threads, and its memory."""

from __future__ import annotations

import torch

from nbkit.core import machine
from nbkit.core.errors import InputError

TORCH_THREADS = torch.get_num_threads()
"""torch's thread count before any model changed it."""


def default_threads() -> int:
    return min(TORCH_THREADS, machine.cpu_count())


def torch_device(name: str | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    here = [kind for kind, present in available.items() if present]
    if name is None or name == "auto":
        return torch.device(here[0])
    kind, _, index = name.partition(":")
    is_gpu_number = kind == "cuda" and index.isdigit() and int(index) < torch.cuda.device_count()
    if kind not in here or (index and not is_gpu_number):
        raise InputError(f"torch has no device {name} here. Use {' or '.join(here)}.")
    return torch.device(name)


def used_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return torch.mps.driver_allocated_memory() if device.type == "mps" else machine.resident_memory()


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return machine.available_memory()
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + reusable
