"""Opening a model with transformers."""

from __future__ import annotations

from nbkit.backends.base import Backend
from nbkit.backends.local import LocalBackend, dtype_for
from nbkit.backends.sources import Source
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError
from nbkit.decoding.engine import Engine


def open_backend(source: Source, config: ModelConfig) -> Backend:
    if source.variant:
        raise InputError(f"{source.name} names a GGUF quantization, which needs the llama_cpp backend.")
    dtype = dtype_for(config)
    if config.quant and not dtype:
        raise InputError(f"transformers has no quant {config.quant}. Use dtype, or the llama_cpp backend.")
    folder = source.folder if source.model is None else None

    def open_engine() -> Engine:
        # Imported on the engine's thread: an interrupt in the middle of importing torch would break it for good.
        from nbkit.backends.hf.engine import TransformersEngine
        from nbkit.backends.hf.loading import adopt, load

        parts = adopt(source, config, dtype) if folder is None else load(folder, config, dtype)
        return TransformersEngine(source, *parts, config)

    return LocalBackend(open_engine, config)
