"""What every transformers model needs while it runs, whatever its task."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nbkit.backends import weights
from nbkit.backends.hf.quantized import precision
from nbkit.backends.sources import Source
from nbkit.core import machine
from nbkit.core.identity import ModelInfo


def identity(source: Source, model: Any, n_ctx: int | None = None) -> ModelInfo:
    stored = weights.text_settings(source.folder).get("quantization_config") if source.model is None else None
    return ModelInfo(
        source=source.name,
        backend="transformers",
        precision=precision(model, stored),
        device=str(model.device),
        n_ctx=n_ctx,
        revision=source.revision,
    )


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """A model in memory may be in training mode, where dropout would scramble its numbers."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def running(model: Any, threads: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        with torch.inference_mode(), evaluating(model):
            yield
    finally:
        torch.set_num_threads(usual)


def used_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return torch.mps.driver_allocated_memory() if device.type == "mps" else machine.resident_memory()


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return machine.available_memory()
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + reusable


def release(device: torch.device) -> None:
    """Give back what a model that has been dropped held."""
    if device.type != "cpu":
        machine.release_memory()
        getattr(torch, device.type).empty_cache()
