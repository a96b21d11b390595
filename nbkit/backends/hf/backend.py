"""Opening a model with transformers."""

from __future__ import annotations

from nbkit.backends.generation_config import declared_in
from nbkit.backends.local import IN_PROCESS, EngineRunner
from nbkit.backends.runner import Runner
from nbkit.backends.settings import dtype_for
from nbkit.backends.sources import Source
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError
from nbkit.decoding.engine import Engine

DECLARED = {"transformers": IN_PROCESS}


def open_backend(source: Source, config: ModelConfig) -> Runner:
    if source.variant:
        raise InputError(f"{source.name} names a quantization, which transformers cannot load. Leave out backend.")
    dtype = dtype_for(config)
    if config.quant and not dtype:
        raise InputError(f"transformers has no quant {config.quant}. Use dtype, or leave out backend.")
    folder = source.folder if source.model is None else None

    def open_engine() -> Engine:
        # Imported on the engine's thread: an interrupt in the middle of importing torch would break it for good.
        from nbkit.backends.hf.engine import TransformersEngine
        from nbkit.backends.hf.loading import adopt, load

        parts = adopt(source, config, dtype) if folder is None else load(folder, config, dtype)
        return TransformersEngine(source, *parts, config)

    if folder is None:
        own = getattr(source.model, "generation_config", None)
        declared = own.to_diff_dict() if own else {}
    else:
        declared = declared_in(folder)
    # The caller may change a model in memory at any time, with hooks or edits that leave no trace.
    return EngineRunner(open_engine, config, reuse=source.model is None, declared=declared)
