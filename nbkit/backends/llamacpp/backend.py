"""Opening a model with llama.cpp: a GGUF file as it is, anything else after converting it."""

from __future__ import annotations

from pathlib import Path

from nbkit.backends import weights
from nbkit.backends.base import Backend
from nbkit.backends.llamacpp import files
from nbkit.backends.llamacpp.convert import DEFAULT_QUANT, convert
from nbkit.backends.local import LocalBackend, dtype_for
from nbkit.backends.sources import Source
from nbkit.core.config import FLOAT_QUANTS, ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.decoding.engine import Engine


def open_backend(source: Source, config: ModelConfig) -> Backend:
    if source.model is not None:
        raise InputError("llama.cpp cannot run a model in memory. Save it with save_pretrained, and name the folder.")
    quant = _wanted_quant(source, config)
    path = _ready_file(source, quant)
    # A GGUF file has room for one end token, and a generation config may name several.
    end_ids = frozenset[int]() if path else weights.folder_end_ids(source.folder)
    path = path or convert(source, quant)

    def open_engine() -> Engine:
        facts = files.inspect(path)
        if source.path == path and quant not in (None, facts.quant):
            raise InputError(f"{source.name} is {facts.quant}, not {quant}. Leave out quant and dtype.")

        from nbkit.backends.llamacpp.engine import LlamaEngine

        return LlamaEngine(source, path, facts, end_ids, config)

    return LocalBackend(open_engine, config)


def converted(source: Source, config: ModelConfig) -> Path:
    return convert(source, _wanted_quant(source, config))


def _wanted_quant(source: Source, config: ModelConfig) -> str | None:
    dtype = dtype_for(config)
    quant = FLOAT_QUANTS[dtype] if dtype else config.quant
    variant = ModelConfig(quant=source.variant).quant
    if variant and quant not in (None, variant):
        raise InputError(f"{source.name} already names a quantization. Leave out quant and dtype.")
    return variant or quant


def _ready_file(source: Source, quant: str | None) -> Path | None:
    """The GGUF file that the source is or holds, downloading only that one; `None` if it must be converted."""
    if source.path is not None and source.path.is_file():
        return source.path
    offered: list[str] = []
    for names in source.listings():
        offered = files.model_files(names)
        wanted = [quant] if quant else [DEFAULT_QUANT, "q4_k_m", *(offered if len(offered) == 1 else [])]
        shards = next((shards for each in wanted if (shards := files.pick(names, each))), None)
        if shards and set(shards) <= set(names):
            return source.fetch(shards) / shards[0]
        if weights.has_weights(names):
            return None
    if not offered:
        return None
    choices = ", ".join(sorted({(files.quant_of(name) or name) for name in offered}))
    problem = f"has no whole {quant} file" if quant else "has several files"
    raise LoadError(f"{source.name} {problem}. After a colon, name one of: {choices}.")
