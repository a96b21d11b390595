"""`load` and `convert`."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError
from nbkit.core.options import build, derive
from nbkit.decoding.context import Context
from nbkit.engines import registry
from nbkit.engines.spec import EngineSpec
from nbkit.models.base import Client, Model, client_of
from nbkit.models.cv import CVModel
from nbkit.models.embedder import Embedder
from nbkit.models.inside.inspector import Inspector
from nbkit.models.inside.variants import variant_of
from nbkit.models.origin import Origin, self_contained
from nbkit.models.signatures import takes_fields_of
from nbkit.models.transcriber import Transcriber
from nbkit.models.vlm import language_model
from nbkit.sources.source import Source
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
            function that takes a PIL image. With none, it is the task's default model.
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
    config = build(ModelConfig, config, options)
    task = None if config.task is None else task_named(config.task)
    if task is None and callable(source) and not hasattr(source, "config"):
        task = "custom"
    if source is None and (task or "generate") in _DEFAULTS:
        source = default_model(task or "generate")
    kept = self_contained(config)  # first, so that a missing template is refused before any download
    with passing_progress():
        found = registry.source_for(source, tokenizer, task, config)
        task = task or registry.task_of(found, config)
        spec = registry.choose(found, task, config)
        origin = Origin(source, found, spec, kept)
        model = _open(spec, task, found, config)
    client_of(model).origin = origin
    if isinstance(source, (str, os.PathLike)):
        client_of(model).loaded_as = source, config
    return model


def load_in_context(source: Any, config: ModelConfig, context: Context) -> Any:
    """A model of another process, loaded again in this one. With a `context`, it is that variant."""
    model = load(source, config=config)
    if not context:
        return model
    Inspector(client_of(model))  # refuses an engine or a model that the context cannot be applied to
    return variant_of(model, context)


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
