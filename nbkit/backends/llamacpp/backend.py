"""Opening a model with llama.cpp: a GGUF file as it is, anything else after converting it."""

from __future__ import annotations

import importlib.util
import itertools
import warnings
from pathlib import Path

from nbkit.backends import weights
from nbkit.backends.llamacpp import files, inspection
from nbkit.backends.llamacpp.convert import DEFAULT_QUANT, convert, convert_projector
from nbkit.backends.local import IN_PROCESS, EngineRunner
from nbkit.backends.runner import Runner
from nbkit.backends.settings import dtype_for, with_variant
from nbkit.backends.sources import Source
from nbkit.backends.tasks import task_named
from nbkit.core.config import FLOAT_QUANTS, ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.files import user_path
from nbkit.decoding.engine import Engine

DECLARED = {"llama_cpp": IN_PROCESS}


def open_backend(source: Source, config: ModelConfig) -> Runner:
    quant = wanted_quant(source, config)
    path = ready_file(source, quant, sees=_task(config) != "generate")
    # A GGUF file has room for one end token, and a generation config may name several.
    end_ids = frozenset[int]() if path else weights.folder_end_ids(source.folder)
    ready, path = path, path or convert(source, quant)
    projector = _projector(source, ready, quant, config)

    def open_engine() -> Engine:
        facts = inspection.inspect(path)
        if not facts.generates:
            raise LoadError(f"{path} is not a causal language model. Choose one that continues text.")
        if source.path == path and quant not in (None, facts.quant):
            raise InputError(f"{source.name} is {facts.quant}, not {quant}. Leave out quant and dtype.")
        usable = projector if projector and _fits(projector, path, config) else None

        from nbkit.backends.llamacpp.engine import LlamaEngine

        return LlamaEngine(source, path, usable, facts, end_ids, config)

    return EngineRunner(open_engine, config)


def converted(source: Source, config: ModelConfig) -> Path:
    path = convert(source, quant := wanted_quant(source, config))
    _projector(source, None, quant, config)
    return path


def only_embeds(source: Source, config: ModelConfig) -> bool:
    """Whether a ready-made GGUF file is an embedding model."""
    if not importlib.util.find_spec("llama_cpp"):
        return False
    path = ready_file(source, wanted_quant(source, config))
    return path is not None and not inspection.inspect(path).generates


def wanted_quant(source: Source, config: ModelConfig) -> str | None:
    config = with_variant(source, config)
    dtype = dtype_for(config)
    return FLOAT_QUANTS[dtype] if dtype else config.quant


def _task(config: ModelConfig) -> str | None:
    return config.task and task_named(config.task)


def _fits(projector: Path, model: Path, config: ModelConfig) -> bool:
    """One that nobody asked for is left out if it is unusable."""
    try:
        inspection.check_projector(model, projector)
    except LoadError as error:
        if config.projector is not None or config.task is not None:
            raise
        warnings.warn(f"The model is loaded for text alone. {error}", stacklevel=1)
        return False
    return True


def _projector(source: Source, ready: Path | None, quant: str | None, config: ModelConfig) -> Path | None:
    if config.projector is not None:
        return user_path(config.projector)
    if _task(config) == "generate":
        return None
    insists = _task(config) == "vlm"
    if ready is None:
        try:
            return convert_projector(source, quant)
        except LoadError:
            if insists:
                raise
            return None  # llama.cpp knows the language part of more models than it has projectors for
    if source.path == ready:
        found = files.projector_for(ready.name, [entry.name for entry in ready.parent.iterdir()])
        return ready.parent / found if found else None
    for names in itertools.islice(source.listings(), None if insists else 1):
        if found := files.projector_for(ready.name, names):
            return source.fetch([found]) / found
    return None


def ready_file(source: Source, quant: str | None, *, sees: bool = True) -> Path | None:
    """The GGUF file that the source is or holds, downloading only that one; `None` if it must be converted."""
    if source.path is not None and source.path.is_file():
        return source.path
    offered: list[str] = []
    for names in source.listings():
        offered = files.model_files(names)
        wanted = [quant] if quant else [DEFAULT_QUANT, "q4_k_m", *(offered if len(offered) == 1 else [])]
        shards = next((shards for each in wanted if (shards := files.pick(names, each))), None)
        if shards and set(shards) <= set(names):
            projector = files.projector_for(shards[0], names) if sees else None
            return source.fetch([*filter(None, [projector]), *shards]) / shards[0]
        if weights.has_weights(names):
            return None
    if not offered:
        return None
    choices = ", ".join(sorted({(files.quant_of(name) or name) for name in offered}))
    problem = f"has no whole {quant} file" if quant else "has several files"
    raise LoadError(f"{source.name} {problem}. After a colon, name one of: {choices}.")
