"""A transformers model that runs outside the decode loop: loading it, running it and freeing it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers

from nbkit.backends import weights
from nbkit.backends.hf import quantized
from nbkit.backends.hf.loading import require_as_it_is, torch_device
from nbkit.backends.hf.pretrained import muted, pretrained, require_whole
from nbkit.backends.hf.running import free_memory, identity, release, running, used_memory
from nbkit.backends.settings import dtype_for
from nbkit.backends.sources import Source
from nbkit.backends.weights import require_room
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError


class Network:
    def __init__(self, source: Source, config: ModelConfig, kind: Any, unused: tuple[str, ...] = ()) -> None:
        """`kind` is the class to load. Weights whose names begin with one of `unused` may be missing."""
        self.model = _loaded(source, config, kind, unused) if source.model is None else _adopted(source, config)
        self.device: torch.device = self.model.device
        self._threads = config.n_threads or min(torch.get_num_threads(), machine.cpu_count())
        self.info = identity(source, self.model)

    def running(self) -> AbstractContextManager[None]:
        return running(self.model, self._threads)

    def memory_bytes(self) -> int:
        return used_memory(self.device)

    def close(self) -> None:
        self.model = None
        release(self.device)


def _loaded(source: Source, config: ModelConfig, kind: Any, unused: tuple[str, ...]) -> Any:
    device, dtype = torch_device(config.device), getattr(torch, dtype_for(config) or "float32")
    settings = weights.read_settings(source.folder / "config.json")
    known = settings.get("model_type") in transformers.CONFIG_MAPPING
    # An embedding model's own code often changes a known architecture, such as to look both ways.
    if not config.trust_remote_code and "AutoModel" in settings.get("auto_map", {}):
        raise weights.refuse_remote_code(source.name)
    if not known and "auto_map" not in settings:
        raise LoadError(f"transformers does not know the model type {settings.get('model_type')}. Upgrade it.")
    with muted():
        parsed = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=config.trust_remote_code)
        quantized.prepare(parsed, device)
        if config.check_memory:
            require_room(quantized.loaded_bytes(kind, source.folder, parsed, dtype, device), free_memory(device))
        model, missing = pretrained(kind, source.folder, parsed, dtype, device, config)
    require_whole([key for key in missing if not key.startswith(unused)], "Name another model.")
    return model


def _adopted(source: Source, config: ModelConfig) -> Any:
    model, dtype = source.model, dtype_for(config)
    if not isinstance(model, transformers.PreTrainedModel):
        raise InputError(f"A {type(model).__name__} is not a transformers model. Save it, and name the folder.")
    require_as_it_is(model, config, dtype)
    return model
