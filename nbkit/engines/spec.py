"""`EngineSpec`: all that the rest of nbkit knows about an engine, and the checks made before it opens a model."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError, NbkitError, detached
from nbkit.engines.adapters import AdapterSupport
from nbkit.engines.backend import Backend, Capabilities
from nbkit.engines.embedding.encoder import Encoder
from nbkit.engines.embedding.engine import EmbeddingEngine
from nbkit.engines.runner import BackendRunner, Runner
from nbkit.engines.settings import dtype_for, is_quantized
from nbkit.engines.speech import SpeechEngine
from nbkit.engines.vision import VisionEngine
from nbkit.sources.source import Source, SourceKind

COMMON_OPTIONS = frozenset({"backend", "task", "check_memory", "trust_remote_code", "max_image_pixels"})
"""The keywords of `load` that every engine accepts."""
WEIGHT_OPTIONS = frozenset({"quant", "dtype", "device", "revision"})
"""Those of an in-process engine, for any task."""
GENERATE_OPTIONS = WEIGHT_OPTIONS | {"n_ctx", "n_batch", "n_seq_max", "chat_template"}
"""Those of an in-process engine that generates."""
_TEXT_TASKS = ("generate", "vlm", "embed")  # no engine quantizes a model for another task
Opened = TypeVar("Opened", covariant=True)


class InMemory(Protocol):
    """What the answers of a model in memory depend on, as it is now. Both give `None` once it is freed."""

    def weights(self) -> str | None: ...

    def settings(self) -> dict[str, object] | None: ...


@dataclass(frozen=True)
class Opener(Generic[Opened]):
    """How an engine opens a model for one kind of task.

    Attributes:
        open: Runs on the caller's thread, where downloads show progress, once the checks have passed.
        options: The keywords of `load` that it honours, if they differ from the engine's.
        sources: The kinds of source that it takes, if they differ from the engine's.
        packages: What it needs besides the engine's packages.
        quantized: Whether it can load a quant other than a float type.
    """

    open: Callable[[Source, ModelConfig], Opened]
    options: Collection[str] | None = None
    sources: tuple[SourceKind, ...] | None = None
    packages: Mapping[str, str] = field(default_factory=dict)
    quantized: bool = True


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """One engine. The module that declares it imports the engine's library only inside these callables.

    An opener that returns a function has it called on the model's own thread, so the library is imported there.

    Attributes:
        name: What `backend=` and `info.backend` call it.
        aliases: Other values of `backend=` that mean it, for its own tasks.
        packages: Import names, and the packages that provide them. The first is the engine itself.
        install_note: What else to say when the engine itself is missing.
        options: The keywords of `load` that it honours, besides `COMMON_OPTIONS`.
        sources: The kinds of source that it takes. With none, it gets what the user passed, as `source.model`.
        quants: A regular expression for the quants that choose it.
        ready_made: How the names of its own model files end. A source that has only such weights chooses it.
        ready_made_task: The task of such a source, if the engine has several.
        files_beside: The other files that it reads when the source is one file, which also identify the model.
        is_default: Whether it should run this source and task, when neither files nor a quant choose an engine.
        capabilities: What its language models can do, or a function that gives this for each kind of server.
        untried: What has not run against the real thing.
        check_installed: Gives its status, where `packages` cannot tell.
        default_threads: The CPU threads that it uses if `n_threads` is honoured and not given.
        global_state: Names whatever in this process, outside the model, changes its answers.
        in_memory: Identifies a model that was passed in memory.
        generate: Opens a language model: an `EngineRunner` over the decode loop, or a `Backend` that streams tokens.
        embed: Opens a text embedding model.
        vision: Opens a vision model for `config.task`, which is one of `vision_tasks`.
        vision_tasks: The tasks of `vision`.
        transcribe: Opens a speech model.
        convert: Converts a model to its format, once, and returns the path in the cache.
        adapters: How it takes LoRA adapters, if it does.
    """

    name: str
    aliases: Collection[str] = ()
    packages: Mapping[str, str] = field(default_factory=dict)
    install_note: str = ""
    options: Collection[str] = ()
    sources: tuple[SourceKind, ...] = ("files",)
    quants: str | None = None
    ready_made: tuple[str, ...] = ()
    ready_made_task: Callable[[Source, ModelConfig], str] = lambda source, config: "generate"
    files_beside: Callable[[Path], list[Path]] = lambda file: []
    is_default: Callable[[Source, str, ModelConfig], bool] = lambda source, task, config: False
    capabilities: Capabilities | Callable[[], Mapping[str, Capabilities]] = dict
    untried: str | None = None
    check_installed: Callable[[], str] | None = None
    default_threads: Callable[[], int] = machine.cpu_count
    global_state: Callable[[], list[Any]] = list
    in_memory: Callable[[Source], InMemory] | None = None
    generate: Opener[Runner | Backend] | None = None
    embed: Opener[EmbeddingEngine | Callable[[], Encoder]] | None = None
    vision: Opener[Callable[[], VisionEngine]] | None = None
    vision_tasks: Collection[str] = ("classify", "detect", "segment", "embed-image")
    transcribe: Opener[Callable[[], SpeechEngine]] | None = None
    convert: Callable[[Source, ModelConfig], Path] | None = None
    adapters: AdapterSupport | None = None

    def opener(self, task: str) -> Opener[Any] | None:
        if task in self.vision_tasks:
            return self.vision
        others = {"embed": self.embed, "transcribe": self.transcribe}
        return self.generate if task in ("generate", "vlm") else others.get(task)

    def takes(self, task: str, kind: SourceKind) -> bool:
        """Whether it does `task` with this kind of source."""
        return (opener := self.opener(task)) is not None and kind in (opener.sources or self.sources)

    def declared(self) -> Mapping[str, Capabilities]:
        """Its rows in the table of capabilities."""
        return {self.name: self.capabilities} if isinstance(self.capabilities, Capabilities) else self.capabilities()

    def versions(self) -> dict[str, str]:
        """Of those of its packages that are installed."""
        found = {}
        for package in (requirement.partition("[")[0] for requirement in self.packages.values()):
            with suppress(importlib.metadata.PackageNotFoundError):
                found[package] = importlib.metadata.version(package)
        return found

    def status(self) -> str:
        if missing := _missing(self.packages):
            return f"not installed: %pip install {missing}"
        if self.check_installed:
            return self.check_installed()
        return next((f"installed {version}" for version in self.versions().values()), "ready")

    def open(self, task: str, source: Source, config: ModelConfig) -> Any:
        """What the opener for `task` returns, after refusing whatever it cannot honour."""
        opener = self.opener(task)
        assert opener is not None
        honoured = {*COMMON_OPTIONS, *(self.options if opener.options is None else opener.options)}
        for option in fields(config):
            if option.name not in honoured and getattr(config, option.name) != option.default:
                raise InputError(
                    f"The {self.name} backend has no {option.name} for the task {task}. "
                    "Leave it out, or choose another backend."
                )
        if self.sources:
            self._check_source(task, source, config)
        if not opener.quantized and (source.variant or (not dtype_for(config) and config.quant)):
            other = ", or a backend and a quant that go together, such as llama_cpp and q8_0"
            cure = f"Use dtype instead{other if task in _TEXT_TASKS else ''}."
            raise InputError(f"{self.name} has no quant {source.variant or config.quant} for the task {task}. {cure}")
        self.require(opener.packages)
        started = time.perf_counter()
        try:
            if isinstance(opened := opener.open(source, config), Backend):
                return BackendRunner(opened, None if source.url else time.perf_counter() - started)
            return opened
        except NbkitError:
            raise
        except Exception as error:
            cure = "Check the source, and that this is the right backend for it."
            raise detached(error, LoadError, f"{self.name} did not load {source.name}", cure) from error

    def require(self, more: Mapping[str, str] | None = None) -> None:
        """Raise unless its packages, and these, are installed."""
        if missing := _missing({**self.packages, **(more or {})}):
            note = f"\n{self.install_note}" if self.install_note and _missing(self.packages) else ""
            raise LoadError(f"The {self.name} backend is not fully installed. Run: %pip install {missing}{note}")

    def _check_source(self, task: str, source: Source, config: ModelConfig) -> None:
        quantizes = task in _TEXT_TASKS and is_quantized(config.quant)
        if source.kind == "memory" and (quantizes or not self.takes(task, "memory")):
            problem = f"become {config.quant}" if self.takes(task, "memory") else f"run on {self.name}"
            raise InputError(f"A model in memory cannot {problem}. Use save_pretrained, and name the folder.")
        if not self.takes(task, source.kind):
            url = "the URL of a running server, such as http://127.0.0.1:8080"
            raise InputError(
                f"For the task {task}, the {self.name} backend takes "
                f"{'a hub id or a folder, not a URL' if source.url else url}. Change the source or the backend."
            )


def on_model_thread(
    build: Callable[[Source, ModelConfig], Opened],
) -> Callable[[Source, ModelConfig], Callable[[], Opened]]:
    """An opener that downloads the model on the caller's thread, and leaves `build` to the model's own."""

    def download(source: Source, config: ModelConfig) -> Callable[[], Opened]:
        if source.model is None:
            source.folder  # noqa: B018
        return partial(build, source, config)

    return download


def _missing(packages: Mapping[str, str]) -> str:
    return " ".join(package for module, package in packages.items() if not importlib.util.find_spec(module))
