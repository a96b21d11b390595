"""Which backends exist, which are installed, and which one suits a source."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
from dataclasses import dataclass, fields
from pathlib import Path

from nbkit.backends.base import Backend
from nbkit.backends.sources import Source
from nbkit.core.config import FLOAT_QUANTS, ModelConfig
from nbkit.core.errors import InputError, LoadError, did_you_mean

_COMMON_OPTIONS = {"backend", "task", "check_memory", "trust_remote_code"}
_LOCAL_OPTIONS = {"quant", "dtype", "device", "n_ctx", "n_batch", "n_seq_max", "chat_template", "revision"}
_THREAD_OPTIONS = {"n_threads", "n_threads_batch"}


@dataclass(frozen=True)
class BackendEntry:
    name: str
    module: str
    """Has `open_backend(source, config)`, and perhaps `converted`. It is imported only when it is used."""
    packages: dict[str, str]
    """From import names to the packages that provide them; the first is the engine itself."""
    options: set[str]

    def missing(self) -> list[str]:
        return [package for module, package in self.packages.items() if not importlib.util.find_spec(module)]

    def version(self) -> str | None:
        try:
            return importlib.metadata.version(next(iter(self.packages.values())))
        except importlib.metadata.PackageNotFoundError:
            return None

    def require(self) -> None:
        if missing := self.missing():
            raise LoadError(f"The {self.name} backend is not installed. Run: %pip install {' '.join(missing)}")


_ENTRIES = [
    BackendEntry(
        "transformers",
        "nbkit.backends.hf.backend",
        {"transformers": "transformers", "torch": "torch"},
        _LOCAL_OPTIONS | _THREAD_OPTIONS,
    ),
    BackendEntry(
        "llama_cpp",
        "nbkit.backends.llamacpp.backend",
        {"llama_cpp": "llama-cpp-python"},
        _LOCAL_OPTIONS | _THREAD_OPTIONS | {"n_ubatch", "n_gpu_layers"},
    ),
]
BACKENDS = {entry.name: entry for entry in _ENTRIES}


def entry_named(name: str) -> BackendEntry:
    if name not in BACKENDS:
        raise InputError(
            f"There is no backend called {name}.{did_you_mean(name, BACKENDS)} Choose from {', '.join(BACKENDS)}."
        )
    return BACKENDS[name]


def open_backend(source: Source, config: ModelConfig) -> Backend:
    entry = entry_named(config.backend or _choose(source, config))
    for field in fields(config):
        if field.name not in entry.options | _COMMON_OPTIONS and getattr(config, field.name) is not None:
            raise InputError(f"The {entry.name} backend has no {field.name}. Leave it out, or choose another backend.")
    entry.require()
    backend: Backend = importlib.import_module(entry.module).open_backend(source, config)
    return backend


def convert(source: Source, config: ModelConfig) -> Path:
    entry = entry_named(config.backend or "")
    entry.require()
    module = importlib.import_module(entry.module)
    if not hasattr(module, "converted"):
        raise InputError(f"The {entry.name} backend needs no conversion. Load the model as it is.")
    path: Path = module.converted(source, config)
    return path


def _choose(source: Source, config: ModelConfig) -> str:
    quantized = config.quant is not None and config.quant not in FLOAT_QUANTS.values()
    if source.model is None and (source.variant or quantized or source.holds_only_gguf()):
        return "llama_cpp"
    return "transformers"
