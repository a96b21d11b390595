"""`load` and `convert`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from nbkit.backends import registry
from nbkit.core import checks
from nbkit.core.config import ModelConfig, build
from nbkit.models.llm import LLM
from nbkit.models.signatures import takes_fields_of
from nbkit.results.views.live import passing_progress


def default_model() -> str:
    return os.environ.get("NBKIT_DEFAULT_MODEL") or "HuggingFaceTB/SmolLM2-360M-Instruct"


@takes_fields_of(ModelConfig)
def load(source: Any = None, *, tokenizer: Any = None, config: ModelConfig | None = None, **options: Any) -> LLM:
    """Load a model; with no source, the default one. Keywords override `config`.

    `source` is a hub id, "repo:Q4_K_M", a folder, a file, a server's URL, or a transformers model with `tokenizer`.
    """
    settings = build(ModelConfig, config, options)
    if settings.task not in (None, "generate", "text-generation"):
        checks.refuse("task", "generate", settings.task)
    with passing_progress():
        return LLM(registry.open_backend(default_model() if source is None else source, tokenizer, settings))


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
