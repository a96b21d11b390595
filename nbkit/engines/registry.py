"""Which engines exist, and which one suits a source and a task."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.options import build
from nbkit.engines import plugins
from nbkit.engines.settings import is_quantized
from nbkit.engines.spec import COMMON_OPTIONS, EngineSpec
from nbkit.sources.source import Source, find_source
from nbkit.sources.task import TASKS

_BUILT_IN = (
    "transformers.spec:SPEC",
    "llamacpp.spec:SPEC",
    "mlx.spec:SPEC",
    "onnx.spec:SPEC",
    "servers.spec:OPENAI",
    "servers.spec:VLLM",
    "servers.spec:MINDIE",
    "gemmacpp.spec:SPEC",
    "rapidocr.spec:SPEC",
    "function:SPEC",
)
"""One line an engine. Of those that suit a source equally, the first is chosen."""
ENGINES: list[EngineSpec] = [pkgutil.resolve_name(f"nbkit.engines.{entry}") for entry in _BUILT_IN]
_FALLBACK = "llama_cpp"
"""Gets each lone file and each quant that no engine claims, since GGUF has too many quants to list."""


def backend_names() -> list[str]:
    """What `backend=` chooses among, without importing any plugin. An engine that takes no source is left out."""
    return list(dict.fromkeys([*(spec.name for spec in ENGINES if spec.sources), *plugins.entry_points()]))


def backends() -> dict[str, EngineSpec]:
    return {name: named(name) for name in backend_names()}


def find(name: str) -> EngineSpec | None:
    """The one of `backend_names` that is called so, if any. A plugin cannot take a built-in name."""
    if spec := next((spec for spec in ENGINES if spec.name == name and spec.sources), None):
        return spec
    point = plugins.entry_points().get(name)
    return None if point is None else plugins.plugin_spec(name, point)


def named(name: str) -> EngineSpec:
    """Like `find`, but an unknown name is an error."""
    if spec := find(name):
        return spec
    known = backend_names()
    raise InputError(f"There is no backend {name}.{did_you_mean(name, known)} Choose from {', '.join(known)}.")


def ready_made() -> dict[str, str]:
    """How the names of engines' own model files end, and the engine that reads each."""
    return {ending: spec.name for spec in ENGINES for ending in spec.ready_made}


def source_for(given: object, tokenizer: object, task: str | None, config: ModelConfig) -> Source:
    """Where the model is, unless its engine reads what the user passed for itself."""
    spec = _able(task or "generate")[0]
    if config.backend:
        spec = _for_task(config.backend, task) if task else named(config.backend)
    if not spec.sources:
        return Source(str(given), model=given)
    return find_source(given, tokenizer, config, ready_made())


def task_of(source: Source, config: ModelConfig) -> str:
    """Models that generate are all "generate": whether one takes images shows once it is loaded."""
    if config.backend and (only := _only_task(named(config.backend), source)):
        return only
    if source.kind == "url":
        return "generate"
    if ready := _engine_for_files(source):
        return _only_task(named(ready), source) or named(ready).ready_made_task(source, config)
    return source.task()


def choose(source: Source, task: str, config: ModelConfig) -> EngineSpec:
    """The engine that was named, or else the one that the source's files, the quant or the machine call for."""
    if config.backend:
        return _for_task(config.backend, task)
    suited = [spec for spec in _able(task) if spec.takes(task, source.kind)] or _able(task)
    if source.kind != "files" or len(suited) == 1:
        return suited[0]
    if ready := _engine_for_files(source):
        return _for_task(ready, task)
    quant = ModelConfig(quant=source.variant).quant or config.quant
    if source.variant or config.projector or is_quantized(quant):
        return _for_task(_engine_for_quant(quant), task)
    return next((spec for spec in suited if spec.is_default(source, task, config)), suited[0])


def convert(given: object, config: ModelConfig) -> Path:
    spec = named(config.backend or "")
    if spec.convert is None:
        raise InputError(f"The {spec.name} backend has nothing to convert to. Load the model as it is.")
    source = source_for(given, None, None, config)
    spec.require()
    return spec.convert(source, config)


def varied(config: ModelConfig, backend: str, changes: Mapping[str, Any]) -> ModelConfig:
    """`config`, which gave a model on `backend`, with `changes`. A quant that the engine lacks changes the engine."""
    kept, asked = dict(vars(config)), build(ModelConfig, None, changes)
    engine = asked.backend or backend
    if asked.quant or asked.dtype:
        kept.update(backend=backend, quant=None, dtype=None)
        spec = named(backend)
        runs_weights = "quant" in spec.options and "files" in spec.sources and "url" not in spec.sources
        if not asked.backend and runs_weights and is_quantized(asked.quant):
            engine = _engine_for_quant(asked.quant)
            kept["backend"] = config.backend if engine == backend else None
    if engine != backend:
        shared = {*COMMON_OPTIONS, *named(engine).options}
        # These mean something else on each engine, but for the one device that all have.
        shared -= {"quant", "dtype", "engine_args"} | (set() if config.device == "cpu" else {"device"})
        kept = {name: value for name, value in kept.items() if name in shared}
    return build(ModelConfig, None, {**kept, **changes})


def _able(task: str) -> list[EngineSpec]:
    return [spec for spec in ENGINES if spec.opener(task)]


def _only_task(spec: EngineSpec, source: Source) -> str | None:
    """The task that the engine implies, unless it has several for this kind of source."""
    tasks = [task for task in TASKS if task != "vlm" and spec.takes(task, source.kind)]
    return None if len(tasks) > 1 else next(task for task in (*tasks, *TASKS) if spec.opener(task))


def _for_task(name: str, task: str) -> EngineSpec:
    spec = next((spec for spec in _able(task) if name in (spec.name, *spec.aliases)), None) or named(name)
    if spec.opener(task) is None:
        others = ", ".join(other.name for other in _able(task))
        raise InputError(f"The task {task} runs on {others}, not on {name}. Change the backend or the source.")
    return spec


def _engine_for_files(source: Source) -> str | None:
    """The engine whose own files the source is or holds."""
    return source.ready_made_for() or (_FALLBACK if source.is_file else None)


def _engine_for_quant(quant: str | None) -> str:
    return next((spec.name for spec in ENGINES if spec.quants and re.fullmatch(spec.quants, quant or "")), _FALLBACK)
