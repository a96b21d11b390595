"""A vision model."""

from __future__ import annotations

from typing import Any

from nbkit.backends.sources import Source
from nbkit.core.config import ModelConfig
from nbkit.models.base import Model


class CVModel(Model[Any]):
    pass


def open_cv(task: str, source: Source, config: ModelConfig) -> CVModel:
    raise NotImplementedError


def open_sourceless_cv(task: str, given: Any, config: ModelConfig) -> CVModel:
    raise NotImplementedError
