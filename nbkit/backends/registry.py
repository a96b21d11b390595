"""Which backends exist, which are installed, and which one suits a source."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import platform
import re
import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from nbkit.backends.base import API_VERSION, Backend, Capabilities
from nbkit.backends.runner import BackendRunner, Runner
from nbkit.backends.sources import Source, find_source
from nbkit.backends.tasks import task_named
from nbkit.core.config import FLOAT_QUANTS, ModelConfig, build
from nbkit.core.errors import InputError, LoadError, NbkitError, detached, did_you_mean

_ALWAYS = {"backend", "task", "check_memory", "trust_remote_code", "max_image_pixels"}
_LOCAL = {"quant", "dtype", "device", "n_ctx", "n_batch", "n_seq_max", "chat_template", "revision"}
_THREADS = {"n_threads", "n_threads_batch"}
_SERVER = {"model", "n_ctx", "n_seq_max", "api_key_env", "timeout", "cert", "cert_key", "ca_cert", "engine_args"}
_VLLM = {"dtype", "quant", "revision", "tensor_parallel_size", "gpu_memory_utilization"}


@dataclass(frozen=True)
class BuiltIn:
    name: str
    module: str
    """Has `open_backend(source, config)` and `DECLARED`, and perhaps `converted`. It imports no engine."""
    options: Collection[str]
    packages: dict[str, str] = field(default_factory=dict)
    """From import names to the packages that provide them; the first is the engine itself."""
    untried: str | None = None
    """What has not run against the real thing."""

    def status(self) -> str:
        if missing := self._missing():
            return f"not installed: %pip install {' '.join(missing)}"
        if status := getattr(self._module(), "status", None):
            return str(status())
        versions = [version for package in self.packages.values() if (version := _version(package))]
        return f"installed {versions[0]}" if versions else "ready"

    def declared(self) -> dict[str, Capabilities]:
        """What it can do; for each kind of server, where it tells them apart."""
        return dict(self._module().DECLARED)

    def open(self, source: Source, config: ModelConfig) -> Runner:
        refuse_other_options(self.name, self.options, config)
        if source.model is not None and self.name != "transformers":
            raise InputError(f"{self.name} cannot run a model in memory. Use save_pretrained, and name the folder.")
        if (source.url is not None) != (self.name in ("openai", "mindie")) and self.name != "vllm":
            wanted = "a model's files, not a URL" if source.url else "a server's URL, such as http://127.0.0.1:8080"
            raise InputError(f"The {self.name} backend takes {wanted}. Change the source or the backend.")
        self.require()
        try:
            runner: Runner = self._module().open_backend(source, config)
        except NbkitError:
            raise
        except Exception as error:
            cure = "Check the source, and that this is the right backend for it."
            raise detached(error, LoadError, f"{self.name} did not load {source.name}", cure) from error
        return runner

    def convert(self, source: Source, config: ModelConfig) -> Path:
        if not hasattr(self._module(), "converted"):
            raise InputError(f"The {self.name} backend has nothing to convert to. Load the model as it is.")
        self.require()
        return Path(self._module().converted(source, config))

    def _module(self) -> Any:
        return importlib.import_module(f"nbkit.backends.{self.module}")

    def _missing(self) -> list[str]:
        return [package for module, package in self.packages.items() if not importlib.util.find_spec(module)]

    def require(self) -> None:
        if missing := self._missing():
            raise LoadError(f"The {self.name} backend is not installed. Run: %pip install {' '.join(missing)}")


@dataclass(frozen=True)
class Plugin:
    point: importlib.metadata.EntryPoint
    untried = None

    def status(self) -> str:
        try:
            self._class()
        except LoadError as error:
            return str(error)
        return f"plugin from {self.point.module}"

    def declared(self) -> dict[str, Capabilities]:
        try:
            capabilities = self._class().capabilities
        except LoadError:
            return {}
        return {self.point.name: capabilities} if isinstance(capabilities, Capabilities) else {}

    def open(self, source: str, config: ModelConfig) -> Runner:
        kind = self._class()
        refuse_other_options(self.point.name, kind.load_options, config)
        started = time.perf_counter()
        try:
            return BackendRunner(kind(source, config), time.perf_counter() - started, patient=True)
        except Exception as error:
            raise detached(error, LoadError, f"{self.point.name} did not load {source}", "Check the source.") from error

    def _class(self) -> type[Backend]:
        name = self.point.name
        try:
            kind = self.point.load()
        except Exception as error:
            raise LoadError(f"The {name} plugin does not import ({error!r}). Reinstall it.") from error
        if not (isinstance(kind, type) and issubclass(kind, Backend)):
            raise LoadError(f"The {name} plugin is not an nbkit.plugin.Backend. Tell its authors.")
        if (version := getattr(kind, "api_version", None)) != API_VERSION:
            raise LoadError(f"The {name} plugin has api_version {version}, and nbkit has {API_VERSION}. Upgrade one.")
        return kind


_MLX = "mlx" if sys.platform == "darwin" else "mlx[cpu]"
_STAND_IN = "not yet run against the real engine"
_BUILT_IN = [
    BuiltIn(
        "transformers",
        "hf.backend",
        _LOCAL | _THREADS,
        {"transformers": "transformers", "torch": "torch"},
        "not yet run on CUDA or MPS",
    ),
    BuiltIn(
        "llama_cpp",
        "llamacpp.backend",
        _LOCAL | _THREADS | {"n_ubatch", "n_gpu_layers", "projector"},
        {"llama_cpp": "llama-cpp-python"},
        "not yet run on CUDA or Metal",
    ),
    BuiltIn("mlx", "mlxlm.backend", _LOCAL, {"mlx_lm": "mlx-lm", "mlx": _MLX}, "not yet run on Metal"),
    BuiltIn(
        "onnx",
        "ortgenai.backend",
        _LOCAL | {"n_threads"},
        {"onnxruntime_genai": "onnxruntime-genai"},
        "run only on the CPU provider",
    ),
    BuiltIn("openai", "servers.openai", _SERVER, untried="not yet run against Lemonade Server or LM Studio"),
    BuiltIn("vllm", "servers.vllm", _SERVER | _VLLM, untried="not yet run on CUDA"),
    BuiltIn("mindie", "servers.mindie", _SERVER, untried=_STAND_IN),
    BuiltIn("gemma_cpp", "gemmacpp.backend", {"n_threads", "engine_args", "revision"}, untried=_STAND_IN),
]


def backends() -> dict[str, BuiltIn | Plugin]:
    """A plugin cannot take a built-in name."""
    found: dict[str, BuiltIn | Plugin] = {entry.name: entry for entry in _BUILT_IN}
    for point in importlib.metadata.entry_points(group="nbkit.backends"):
        found.setdefault(ModelConfig(backend=point.name).backend or "", Plugin(point))
    return found


def plugin_for(config: ModelConfig) -> Plugin | None:
    entry = _named(config.backend) if config.backend else None
    return entry if isinstance(entry, Plugin) else None


def built_in_for(source: Source, config: ModelConfig) -> BuiltIn:
    """The backend that was named, or else the one that suits the source."""
    name = config.backend or _choose(source, config)
    return next(entry for entry in _BUILT_IN if entry.name == name)


def varied(config: ModelConfig, backend: str, changes: Mapping[str, Any]) -> ModelConfig:
    """`config`, which gave a model on `backend`, with `changes`. A quant that the engine lacks changes the engine."""
    kept, asked = dict(vars(config)), build(ModelConfig, None, changes)
    engine = asked.backend or backend
    if asked.quant or asked.dtype:
        kept.update(backend=backend, quant=None, dtype=None)
        if not asked.backend and backend in ("transformers", "llama_cpp", "mlx", "onnx") and _quantizes(asked.quant):
            engine = _engine_with(asked.quant)
            kept["backend"] = config.backend if engine == backend else None
    if engine != backend:
        entry = _named(engine)
        shared = {*_ALWAYS, *(entry.options if isinstance(entry, BuiltIn) else entry._class().load_options)}
        # These mean something else on each engine, but for the one device that all have.
        shared -= {"quant", "dtype", "engine_args"} | (set() if config.device == "cpu" else {"device"})
        kept = {name: value for name, value in kept.items() if name in shared}
    return build(ModelConfig, None, {**kept, **changes})


def convert(given: object, config: ModelConfig) -> Path:
    entry = _named(config.backend or "")
    if isinstance(entry, Plugin):
        raise InputError(f"The {config.backend} backend has nothing to convert to. Load the model as it is.")
    return entry.convert(find_source(given, None, config), config)


def _named(name: str) -> BuiltIn | Plugin:
    known = backends()
    if name not in known:
        raise InputError(f"There is no backend {name}.{did_you_mean(name, known)} Choose from {', '.join(known)}.")
    return known[name]


def _choose(source: Source, config: ModelConfig) -> str:
    if source.url is not None:
        return "openai"
    if source.model is not None:
        if _quantizes(config.quant):
            raise InputError(
                f"A model in memory cannot become {config.quant}. Use save_pretrained, and name the folder."
            )
        return "transformers"
    if backend := source.ready_made_for():
        return backend
    quant = ModelConfig(quant=source.variant).quant or config.quant
    if source.variant or config.projector or _quantizes(quant):
        return _engine_with(quant)
    apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    wants_torch = config.device not in (None, "auto", "gpu", "metal") or config.n_threads or config.n_threads_batch
    wants_torch = wants_torch or (config.task is not None and task_named(config.task) == "vlm")  # it knows more VLMs
    return "mlx" if apple_silicon and not wants_torch and importlib.util.find_spec("mlx_lm") else "transformers"


def _quantizes(quant: str | None) -> bool:
    return quant not in (None, *FLOAT_QUANTS.values())


def _engine_with(quant: str | None) -> str:
    return "onnx" if quant in ("int4", "int8") else "mlx" if re.fullmatch(r"\dbit", quant or "") else "llama_cpp"


def refuse_other_options(name: str, options: Collection[str], config: ModelConfig) -> None:
    for each in fields(config):
        if each.name not in {*options, *_ALWAYS} and getattr(config, each.name) is not None:
            raise InputError(f"The {name} backend has no {each.name}. Leave it out, or choose another backend.")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
