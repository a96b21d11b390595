"""torch's devices: choosing one or several, their threads, and their memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from nbkit.core import machine
from nbkit.core.errors import InputError, LoadError

TORCH_THREADS = torch.get_num_threads()
"""torch's thread count before any model changed it."""
_USABLE = 0.9  # of several GPUs' memory, since blocks are not split


def default_threads() -> int:
    return min(TORCH_THREADS, machine.cpu_count())


def named_devices(name: str | None) -> list[torch.device]:
    """One device, or the GPUs of a list such as `cuda:0,1`."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    here = [kind for kind, present in available.items() if present]
    if name is None or name == "auto":
        return [torch.device(here[0])]
    kind, _, listed = name.replace(" ", "").partition(":")
    numbers = {each.removeprefix("cuda:") for each in listed.split(",")} if listed else set()
    gpus = [str(number) for number in range(torch.cuda.device_count())] if kind == "cuda" else []
    if kind not in here or not numbers <= set(gpus):
        among = f" Its GPUs are cuda:{','.join(gpus)}." if gpus else ""
        raise InputError(f"torch has no device {name} here. Use {' or '.join(here)}.{among}")
    return [torch.device(kind, int(number)) for number in gpus if number in numbers] or [torch.device(kind)]


def with_room(named: list[torch.device], needed: int) -> list[torch.device]:
    """If any GPU will do and the current one lacks the room, the fewest that have it, or else all."""
    if named != [torch.device("cuda")] or needed <= free_memory(named):
        return named
    every = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    chosen: list[torch.device] = []
    for gpu in sorted(every, key=lambda each: -free_memory([each])):
        chosen.append(gpu)
        if needed <= free_memory(chosen) * (1 if len(chosen) == 1 else _USABLE):
            break
    return [gpu for gpu in every if gpu in chosen]


def devices_of(model: Any) -> list[torch.device]:
    gpus = {parameter.device for parameter in model.parameters() if parameter.device.type == "cuda"}
    return sorted(gpus, key=lambda gpu: gpu.index) or [model.device]


def label(devices: Sequence[torch.device]) -> str:
    return ",".join([str(devices[0]), *(str(other.index) for other in devices[1:])])


def used_memory(devices: Sequence[torch.device]) -> int:
    if devices[0].type == "cuda":
        return sum(map(torch.cuda.memory_reserved, devices))
    return torch.mps.driver_allocated_memory() if devices[0].type == "mps" else machine.resident_memory()


def free_memory(devices: Sequence[torch.device]) -> int:
    if devices[0].type != "cuda":
        return machine.available_memory()
    cuda = torch.cuda
    return sum(cuda.mem_get_info(gpu)[0] + cuda.memory_reserved(gpu) - cuda.memory_allocated(gpu) for gpu in devices)


def placement(devices: Sequence[torch.device], weights: int, cache: int) -> dict[str, Any]:
    """The keywords of `from_pretrained` that send each tensor straight to its device, with no whole copy on the host.

    Several GPUs get whole blocks. Each keeps room for the KV cache of its own.
    """
    if len(devices) == 1:
        return {"device_map": {"": devices[0]}}
    share = weights / (weights + cache)
    return {"device_map": "balanced", "max_memory": {gpu.index: int(free_memory([gpu]) * share) for gpu in devices}}


def require_placed(model: Any, devices: Sequence[torch.device]) -> None:
    """transformers leaves on the disk what finds no room, and reads it again for each token."""
    if "disk" in getattr(model, "hf_device_map", {}).values():
        raise LoadError(
            f"This model's blocks cannot be divided so that they fit on {label(devices)}. "
            "Name more GPUs, unload another model, lower n_ctx, or use a quant such as q4_k_m."
        )
