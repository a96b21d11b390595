"""A speech recognition model."""

from __future__ import annotations

from typing import Any

from nbkit.backends.sources import Source
from nbkit.core.config import ModelConfig
from nbkit.models.base import Model


class Transcriber(Model[Any]):
    pass


def open_transcriber(source: Source, config: ModelConfig) -> Transcriber:
    raise NotImplementedError
