"""`load` and `convert`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from nbkit.backends import registry
from nbkit.backends.sources import find_source
from nbkit.backends.tasks import task_named, task_of
from nbkit.core.config import ModelConfig, build
from nbkit.core.errors import InputError
from nbkit.models.base import Model
from nbkit.models.cv import open_cv, open_sourceless_cv
from nbkit.models.embedder import open_embedder
from nbkit.models.origin import Origin
from nbkit.models.signatures import takes_fields_of
from nbkit.models.transcriber import open_transcriber
from nbkit.models.vlm import language_model
from nbkit.results.views.live import passing_progress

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
    """Load an `LLM`, `VLM`, `Embedder`, `CVModel` or `Transcriber`, as the model's files or `task` say.

    `source` is a hub id, "repo:Q4_K_M", a folder, a file, a server's URL, or a transformers model with `tokenizer`.
    With none, it is the task's default model. Keywords override `config`.
    """
    settings = build(ModelConfig, config, options)
    task = None if settings.task is None else task_named(settings.task)
    if task is None and callable(source) and not hasattr(source, "config"):
        task = "custom"
    if source is None and task not in ("ocr", "custom"):
        source = default_model(task or "generate")
    origin = Origin(source, tokenizer, settings)
    with passing_progress():
        model = _open(source, tokenizer, task, settings)
    model._origin = origin
    if isinstance(source, (str, os.PathLike)):
        model._loaded_as = source, settings
    return model


def _open(given: Any, tokenizer: Any, task: str | None, config: ModelConfig) -> Model[Any]:
    if task in ("ocr", "custom"):
        return open_sourceless_cv(task, given, config)
    if plugin := registry.plugin_for(config):
        if task not in (None, "generate", "vlm"):
            raise InputError(f"A plugin only generates, so it has no task {task}. Choose a built-in backend.")
        return language_model(plugin.open(str(given), config), task, config)  # only it knows what its sources mean
    source = find_source(given, tokenizer, config)
    task = task or task_of(source, config)
    if task in ("generate", "vlm"):
        return language_model(registry.built_in_for(source, config).open(source, config), task, config)
    if task == "embed":
        return open_embedder(source, config)
    return open_transcriber(source, config) if task == "transcribe" else open_cv(task, source, config)


def convert(
    source: str | os.PathLike[str],
    backend: str,
    quant: str | None = None,
    *,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Convert a safetensors model for an engine, once, and return where it is in the cache."""
    config = ModelConfig(
        backend=backend, quant=quant, device=device, revision=revision, trust_remote_code=trust_remote_code
    )
    with passing_progress():
        return registry.convert(source, config)
