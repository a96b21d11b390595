"""Engines from other packages: an entry point that names a `Backend` becomes an `EngineSpec`."""

from __future__ import annotations

import importlib.metadata
import time
from dataclasses import fields

from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError
from nbkit.engines.backend import API_VERSION, Backend, Capabilities
from nbkit.engines.runner import BackendRunner, Runner
from nbkit.engines.spec import EngineSpec, Opener
from nbkit.sources.source import Source


def entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    """By the name that `backend=` takes. Nothing is imported."""
    found: dict[str, importlib.metadata.EntryPoint] = {}
    for point in importlib.metadata.entry_points(group="nbkit.backends"):
        found.setdefault(ModelConfig(backend=point.name).backend or "", point)
    return found


def plugin_spec(name: str, point: importlib.metadata.EntryPoint) -> EngineSpec:
    """Imports the plugin. A broken one says why in its status, and when it is opened."""

    def generate(source: Source, config: ModelConfig) -> Runner:
        kind, started = _backend_class(point), time.perf_counter()
        return BackendRunner(kind(source.name, config), time.perf_counter() - started, patient=True)

    try:
        kind = _backend_class(point)
        status, options, declared = f"plugin from {point.module}", kind.load_options, kind.capabilities
    except LoadError as error:
        status, options, declared = str(error), [option.name for option in fields(ModelConfig)], None
    return EngineSpec(
        name=name,
        options=options,
        sources=(),  # only it knows what its sources mean
        capabilities=lambda: {point.name: declared} if isinstance(declared, Capabilities) else {},
        check_installed=lambda: status,
        generate=Opener(generate),
    )


def _backend_class(point: importlib.metadata.EntryPoint) -> type[Backend]:
    name = point.name
    try:
        kind = point.load()
    except Exception as error:
        raise LoadError(f"The {name} plugin does not import ({error!r}). Reinstall it.") from error
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise LoadError(f"The {name} plugin is not an nbkit.plugin.Backend. Tell its authors.")
    if (version := getattr(kind, "api_version", None)) != API_VERSION:
        raise LoadError(f"The {name} plugin has api_version {version}, and nbkit has {API_VERSION}. Upgrade one.")
    return kind
