"""The one loader of transformers models, whatever their task: check, load, label, run and free."""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers
from transformers.utils.generic import is_timm_config_dict

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.engines.settings import dtype_for
from nbkit.engines.transformers import devices, quantization, quark
from nbkit.engines.transformers.checkpoint import read_checkpoint
from nbkit.engines.transformers.kv_cache import token_bytes
from nbkit.engines.transformers.weight_layout import Halves, arrange, expected_bytes, stored_halves
from nbkit.sources import weights
from nbkit.sources.source import Source

_OPTIONAL_PACKAGES = ("timm", "torchvision", "scipy")
# transformers patches itself and torch while it builds a model, and a load goes on after its cell is interrupted.
_loading = threading.Lock()


def read_config(source: Source, config: ModelConfig) -> Any:
    """The model's `PreTrainedConfig`, which this package calls `settings` to tell it from nbkit's own config."""
    if source.model is not None:
        return source.model.config
    raw = source.settings()
    if raw.get("model_type") not in transformers.CONFIG_MAPPING and not is_timm_config_dict(raw):
        if "auto_map" not in raw:
            raise LoadError(f"transformers does not know the model type {raw.get('model_type')}. Upgrade transformers.")
        if not config.trust_remote_code:
            raise weights.refuse_remote_code(source.name)
    with explained(source), muted():  # some releases warn needlessly about SmolVLM's token ids
        return transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=config.trust_remote_code)


class LoadedModel:
    """A model on its device. One that the caller passed in memory is used as it is.

    Args:
        source: Where the model is.
        config: The options of `load`.
        settings: What `read_config` gave.
        auto_class: The class that loads it, such as `AutoModel`.
        n_ctx: The context of a language model, whose KV cache must fit in memory too.
        optional: Prefixes of the weights that the checkpoint may lack. Those that it does lack are in `missing`.
        cure: What to tell the user if it lacks any other.
    """

    def __init__(
        self,
        source: Source,
        config: ModelConfig,
        settings: Any,
        auto_class: Any,
        *,
        n_ctx: int | None = None,
        optional: tuple[str, ...] = (),
        cure: str = "Name another model.",
    ) -> None:
        self.model: Any = source.model
        self.missing: list[str] = []
        if source.model is None:
            with _loading:
                self.model, self.missing = _load(source, config, settings, auto_class, n_ctx)
        else:
            _require_as_it_is(source.model, config)
        if needed := [name for name in self.missing if not name.startswith(optional)]:
            raise LoadError(f"The weights lack {needed[0]}, so part of the model would be random. {cure}")
        self.device: torch.device = self.model.device
        self._devices = devices.devices_of(self.model)
        self.threads = config.n_threads or devices.default_threads()
        stored = weights.text_settings(source.folder).get("quantization_config") if source.model is None else None
        precision = quantization.precision(self.model, stored)
        self.info = source.info("transformers", precision, devices.label(self._devices), n_ctx)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inference mode, eval mode and the model's thread count, all undone afterwards."""
        previous = torch.get_num_threads()
        try:
            torch.set_num_threads(self.threads)
            with torch.inference_mode(), self.eval_mode():
                yield
        finally:
            torch.set_num_threads(previous)

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """A model in memory may be in training mode, where dropout would scramble its numbers."""
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True

    def memory_bytes(self) -> int:
        return devices.used_memory(self._devices)

    def close(self) -> None:
        self.model = None
        if self.device.type != "cpu":
            machine.release_memory()
            getattr(torch, self.device.type).empty_cache()


def load_unwrapped(source: Source, config: ModelConfig, auto_class: Any, optional: tuple[str, ...] = ()) -> LoadedModel:
    """For engines that call a model's parts, such as its encoder, and so need the very class that its authors use."""
    if source.model is None:
        # An embedding model's own code often changes a known architecture, such as to make its attention bidirectional.
        if "AutoModel" in source.settings().get("auto_map", {}) and not config.trust_remote_code:
            raise weights.refuse_remote_code(source.name)
    elif not isinstance(source.model, transformers.PreTrainedModel):
        raise InputError(f"A {type(source.model).__name__} is not a transformers model. Save it, and name the folder.")
    return LoadedModel(source, config, read_config(source, config), auto_class, optional=optional)


def stored_dtype(settings: Any) -> torch.dtype:
    return settings.dtype if isinstance(settings.dtype, torch.dtype) else torch.float32


@contextmanager
def explained(source: Source) -> Iterator[None]:
    """Restates transformers' demands for `trust_remote_code` or for another package."""
    try:
        yield
    except (ImportError, ValueError) as error:
        if "trust_remote_code" in str(error) and not source.trust_remote_code:
            raise weights.refuse_remote_code(source.name) from None
        for name in _OPTIONAL_PACKAGES:
            if name in str(error).lower() and not importlib.util.find_spec(name):
                raise LoadError(f"This model needs {name}. Run: %pip install {name}, and restart the kernel.") from None
        raise


@contextmanager
def muted() -> Iterator[None]:
    """Silences transformers' warnings."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _load(source: Source, config: ModelConfig, settings: Any, auto_class: Any, n_ctx: int | None) -> tuple[Any, Any]:
    placed = devices.named_devices(config.device)
    device = placed[0]
    if len(placed) > 1 and not n_ctx:
        raise InputError(f"Only a model that generates text can be spread over several GPUs. Use device={device}.")
    # 16-bit arithmetic is slow on most CPUs, and moves logprobs by tenths.
    default = stored_dtype(settings) if n_ctx and device.type != "cpu" else torch.float32
    dtype = getattr(torch, name) if (name := dtype_for(config)) else default
    if getattr(settings.get_text_config(), "attn_logit_softcapping", None):
        settings._attn_implementation = "eager"  # noqa: SLF001 (the default leaves out the cap)
    quark.require_loadable(stored := quantization.declared(settings))
    # The other tasks often load a model without its head, and transformers would list the head's weights as unused.
    with explained(source), quark.quietly(stored), nullcontext() if n_ctx else muted():
        quantization.prepare(settings, device)
        counted = config.check_memory or device.type == "cuda"
        size = quantization.loaded_bytes(auto_class, source.folder, settings, dtype, device) if counted else 0
        cache = n_ctx * (config.n_seq_max or 1) * token_bytes(settings, dtype) if n_ctx and counted else 0
        halves = _halves(source, config, settings) if n_ctx and device.type == "cpu" else {}
        in_16_bits = size * 2 // dtype.itemsize
        if halves and counted and size + cache > machine.left_by_drafts(devices.free_memory(placed)):  # it takes time
            size = expected_bytes(quantization.empty_model(auto_class, settings, dtype), halves)
        placed = devices.with_room(placed, size + cache) if n_ctx else placed
        if config.check_memory and n_ctx:
            smaller = f"use {'dtype bfloat16 or ' * (in_16_bits < 0.8 * size)}a quant such as q4_k_m"
            machine.require_memory(size, cache, devices.free_memory(placed), smaller)
        elif config.check_memory:
            weights.require_room(size, devices.free_memory(placed))
        where = devices.placement(placed, size, cache) if device.type != "cpu" or stored else {}
        model, missing = read_checkpoint(auto_class, source.folder, settings, dtype, device, config, where, halves)
    devices.require_placed(model, placed)
    quark.finish(model)
    if n_ctx and device.type == "cpu" and dtype == torch.float32 and not getattr(model, "is_quantized", False):
        arrange(model, stored_dtype(settings), config.n_threads or devices.default_threads())
    return model, missing


def _halves(source: Source, config: ModelConfig, settings: Any) -> Halves:
    """What stays in 16 bits on a CPU. A model's own code might hand its weights' memory to a kernel."""
    own_code = config.trust_remote_code and hasattr(settings, "auto_map")
    return {} if dtype_for(config) or own_code or quantization.declared(settings) else stored_halves(source.folder)


def _require_as_it_is(model: Any, config: ModelConfig) -> None:
    other_dtype = (name := dtype_for(config)) and getattr(torch, name) != model.dtype
    if other_dtype or (config.device and devices.named_devices(config.device)[0].type != model.device.type):
        raise InputError("A model in memory is used as it is. Change it with model.to(...), not dtype or device.")
