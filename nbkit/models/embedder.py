"""A text embedding model."""

from __future__ import annotations

from typing import Any

from nbkit.backends.sources import Source
from nbkit.core.config import ModelConfig
from nbkit.models.base import Model


class Embedder(Model[Any]):
    pass


def open_embedder(source: Source, config: ModelConfig) -> Embedder:
    raise NotImplementedError
