"""`load` and `convert`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.options import build, derive
from nbkit.decoding.context import Adapter, Context
from nbkit.engines import registry
from nbkit.engines.spec import EngineSpec
from nbkit.models import drafts
from nbkit.models.base import Client, Model, client_of
from nbkit.models.cv import CVModel
from nbkit.models.embedder import Embedder
from nbkit.models.inside.adapters import adapted, support_for
from nbkit.models.inside.inspector import Inspector
from nbkit.models.inside.variants import variant_of
from nbkit.models.llm import LLM
from nbkit.models.origin import Origin, self_contained
from nbkit.models.signatures import takes_fields_of
from nbkit.models.transcriber import Transcriber
from nbkit.models.vlm import language_model
from nbkit.sources import adapter_base
from nbkit.sources.adapters import MERGE, AdapterFiles, find_adapter
from nbkit.sources.source import HoldsAdapterError, Source
from nbkit.sources.task import task_named
from nbkit.tasks.embedding.local import LocalEngine
from nbkit.tasks.speech.runner import SpeechRunner
from nbkit.tasks.vision.runner import VisionRunner
from nbkit.views.live import passing_progress

_DEFAULTS = {
    "generate": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "vlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "transcribe": "openai/whisper-base",
    "classify": "microsoft/resnet-50",
    "detect": "facebook/detr-resnet-50",
    "segment": "facebook/detr-resnet-50-panoptic",
    "embed-image": "facebook/dinov2-small",
}
_OTHER_BASE = "Load the base yourself, and add the adapter: nbkit.load(BASE).with_adapter(ADAPTER)."


def default_model(task: str = "generate") -> str:
    chosen = os.environ.get("NBKIT_DEFAULT_MODEL") if task == "generate" else None
    return chosen or _DEFAULTS[task]


@takes_fields_of(ModelConfig)
def load(source: Any = None, *, tokenizer: Any = None, config: ModelConfig | None = None, **options: Any) -> Any:
    """Load a model, on the engine that suits its files and this machine.

    Files from the hub are downloaded once, and a model that its engine cannot read is converted once. An option
    that the engine cannot honour is an error. Close the model, or use it in a `with` block, to free its memory.

    Args:
        source: A hub id, `"repo:Q4_K_M"`, a folder, a file, a server's URL, a transformers model in memory, or a
            function that takes a PIL image. With none, it is the task's default model. A LoRA adapter's folder or hub
            id gives its base model, with it.
        tokenizer: The tokenizer or processor of a model in memory.
        config: Options to start from. Keywords override it.

    Returns:
        An `LLM`, `VLM`, `Embedder`, `CVModel` or `Transcriber`, as `task` or else the model's files say.

    Examples:
        >>> with nbkit.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", n_ctx=512) as small:
        ...     print(type(small).__name__, small.info.backend, small.info.n_ctx)
        LLM transformers 512
    """
    if isinstance(source, Model):
        again = ", and make the variant from that" * bool(source.info.changes)
        raise InputError(f"{source.info.label} is an nbkit model already. Use it as it is, or load its source{again}.")
    return load_sharing(source, tokenizer, build(ModelConfig, config, options), load_whole)


def load_sharing(source: Any, tokenizer: Any, config: ModelConfig, base_of: Callable[[str, ModelConfig], Any]) -> Any:
    """`load`, where `base_of` gives an adapter's base: a model that is loaded already, or a new one."""
    with passing_progress():
        try:
            return _load(source, tokenizer, config)
        except HoldsAdapterError as error:
            has_model = error.has_model
        files = find_adapter(source, config.revision)
        if config.task is not None and task_named(config.task) not in ("generate", "vlm"):
            raise LoadError(f"{files.name} is an adapter, which only a model that generates can take. {MERGE}")
        config = derive(config, backend=config.backend or ("mlx" if files.format == "mlx" else None))
        if config.backend:  # before the base is fetched or converted
            support_for(registry.named(config.backend), files)
        beside = has_model and adapter_base.whole_model_beside(files, registry.source_for(source, None, None, config))
        base = beside or _base_of(files)
        revision = None if Path(base).is_absolute() else files.settings.get("revision")
        try:
            model = base_of(base, derive(config, revision=revision))
        except LoadError as error:
            raise LoadError(f"The base of the adapter {files.name} did not load. {error} {_OTHER_BASE}") from None
        if not isinstance(model, LLM):
            raise LoadError(f"{files.name} is an adapter of {base}, which generates no text. {MERGE}")
        return adapted(model, files, 1.0, check_base=False)


def _base_of(files: AdapterFiles) -> str:
    if (base := adapter_base.locate(files.base, files)) is None:
        problem = f"was trained on {files.base}, which is not on this machine" if files.base else "names no base model"
        raise LoadError(f"The adapter {files.name} {problem}. {_OTHER_BASE}")
    return base


def load_whole(source: str, config: ModelConfig) -> Any:
    return _load(source, None, config)


def _load(source: Any, tokenizer: Any, config: ModelConfig) -> Any:
    task = None if config.task is None else task_named(config.task)
    if task is None and callable(source) and not hasattr(source, "config"):
        task = "custom"
    if source is None and (task or "generate") in _DEFAULTS:
        source = default_model(task or "generate")
    kept = self_contained(config)  # first, so that a missing template is refused before any download
    found = registry.source_for(source, tokenizer, task, config)
    task = task or registry.task_of(found, config)
    spec = registry.choose(found, task, config)
    if "url" in spec.sources and found.path and found.path.is_dir():  # a server that nbkit starts reads it unseen
        found.refuse_adapter(next(found.listings()))
    origin = Origin(source, found, spec, kept)
    with drafts.opened_draft(spec, task, config, load_in_context) as draft:
        model = _open(spec, task, found, config)
        if draft:
            drafts.attach(model, draft, owned=not isinstance(config.draft_model, Model))
    client_of(model).origin = origin
    if isinstance(source, (str, os.PathLike)) and (again := drafts.for_another_process(config)):
        client_of(model).loaded_as = source, again
    return model


def load_in_context(source: Any, config: ModelConfig, context: Context) -> Any:
    """A model of another process, loaded again in this one. With a `context`, it is that variant."""
    model = load(source, config=config)
    for change in context:
        if isinstance(change, Adapter):
            files = find_adapter(change.files.address, change.files.revision)
            if files.digest != change.digest:
                raise LoadError(
                    f"The files of the adapter {files.name} have changed since it was applied. Apply it again."
                )
            converted = change.path if change.path != change.files.weights and change.path.exists() else None
            model = adapted(model, files, change.scale, check_base=False, converted=converted)
        else:
            Inspector(client_of(model))  # refuses an engine or a model that the change cannot be applied to
            model = variant_of(model, (change,))
    return model


def _open(spec: EngineSpec, task: str, source: Source, config: ModelConfig) -> Model[Any]:
    started = time.perf_counter()
    opened = spec.open(task, source, derive(config, task=task) if task in spec.vision_tasks else config)
    if task in ("generate", "vlm"):
        return language_model(opened, task, config)
    if task == "embed":
        engine = LocalEngine(opened) if callable(opened) else opened
        return Embedder(engine, None if source.url else time.perf_counter() - started)
    if task == "transcribe":
        return Transcriber(Client(SpeechRunner(opened)))
    return CVModel(VisionRunner(opened, own_thread=task != "custom"), task, config)


def convert(
    source: str | os.PathLike[str],
    backend: str,
    quant: str | None = None,
    *,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Convert a safetensors model to an engine's own format, once.

    `load` does this when it has to. Call it yourself to prepare a model, or to get a file for another program.

    Args:
        source: A hub id or a folder.
        backend: `"llama_cpp"`, `"mlx"` or `"onnx"`.
        quant: Such as `"q4_k_m"` for llama.cpp, `"4bit"` for MLX or `"int4"` for ONNX. The defaults are `"q8_0"`,
            `"8bit"` and `"f32"` (`"f16"` for a GPU).
        device: For ONNX, the execution provider to build for.
        revision: A branch, tag or commit of a hub model.
        trust_remote_code: Lets Python code that comes with the model run.

    Returns:
        The converted file or folder, in nbkit's cache. `load` takes it as a source.

    Examples:
        >>> nbkit.convert("HuggingFaceTB/SmolLM2-135M-Instruct", "llama_cpp", "q8_0").suffix
        '.gguf'
    """
    config = ModelConfig(
        backend=backend, quant=quant, device=device, revision=revision, trust_remote_code=trust_remote_code
    )
    with passing_progress():
        return registry.convert(source, config)
