"""A transformers model that runs outside the decode loop: loading it, running it and freeing it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from nbkit.backends import weights
from nbkit.backends.hf.loading import no_progress_bars, torch_device
from nbkit.backends.settings import dtype_for
from nbkit.backends.sources import Source
from nbkit.backends.vision.runner import require_room
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.identity import ModelInfo


class Network:
    def __init__(self, source: Source, config: ModelConfig, kind: Any, unused: tuple[str, ...] = ()) -> None:
        """`kind` is the class to load. Weights whose names begin with one of `unused` may be missing."""
        self.model = _loaded(source, config, kind, unused) if source.model is None else _adopted(source, config)
        self.device: torch.device = self.model.device
        self._threads = config.n_threads or min(torch.get_num_threads(), machine.cpu_count())
        self.info = ModelInfo(
            source=source.name,
            backend="transformers",
            precision=str(self.model.dtype).removeprefix("torch."),
            device=str(self.device),
            revision=source.revision,
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        """A model in memory may be in training mode, where dropout would make every run differ."""
        training = [module for module in self.model.modules() if module.training]
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(self._threads)
            for module in training:
                module.training = False
            with torch.inference_mode():
                yield
        finally:
            torch.set_num_threads(threads)
            for module in training:
                module.training = True

    def memory_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.memory_reserved(self.device)
        return torch.mps.driver_allocated_memory() if self.device.type == "mps" else machine.resident_memory()

    def close(self) -> None:
        self.model = None
        if self.device.type != "cpu":
            machine.release_memory()
            getattr(torch, self.device.type).empty_cache()


def _loaded(source: Source, config: ModelConfig, kind: Any, unused: tuple[str, ...]) -> Any:
    device, dtype = torch_device(config.device), getattr(torch, dtype_for(config) or "float32")
    settings = weights.read_settings(source.folder / "config.json")
    known = settings.get("model_type") in transformers.CONFIG_MAPPING
    # An embedding model's own code often changes a known architecture, such as to look both ways.
    if not config.trust_remote_code and "AutoModel" in settings.get("auto_map", {}):
        raise weights.refuse_remote_code(source.name)
    if not known and "auto_map" not in settings:
        raise LoadError(f"transformers does not know the model type {settings.get('model_type')}. Upgrade it.")
    if config.check_memory:
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine.available_memory()
        require_room(weights.parameter_count(source.folder) * dtype.itemsize, free)
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # mutes its table of unused weights
    try:
        with no_progress_bars():
            model, report = kind.from_pretrained(
                source.folder, dtype=dtype, trust_remote_code=config.trust_remote_code, output_loading_info=True
            )
    finally:
        logging.set_verbosity(verbosity)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise LoadError(f"The weights lack {missing[0]}, so part of the model would be random. Name another model.")
    return model.to(device).eval()


def _adopted(source: Source, config: ModelConfig) -> Any:
    model, dtype = source.model, dtype_for(config)
    if not isinstance(model, transformers.PreTrainedModel):
        raise InputError(f"A {type(model).__name__} is not a transformers model. Save it, and name the folder.")
    other_dtype = dtype and getattr(torch, dtype) != model.dtype
    if other_dtype or (config.device and torch_device(config.device).type != model.device.type):
        raise InputError("A model in memory is used as it is. Change it with model.to(...), not dtype or device.")
    return model
