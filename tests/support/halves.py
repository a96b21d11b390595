"""Checkpoints in 16 bits, and the engine that holds them."""

import safetensors.torch
import torch

from nbkit.models.base import client_of


def narrowed(folder, dtype=torch.bfloat16, change=lambda tensors: None):
    path = folder / "model.safetensors"
    tensors = {name: tensor.to(dtype) for name, tensor in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return folder


def engine_of(llm):
    return client_of(llm).engine_runner()._owner.call(lambda scheduler: scheduler.engine)
