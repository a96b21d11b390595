"""A language model that takes images."""

from __future__ import annotations

from nbkit.backends.runner import Runner
from nbkit.core.config import ModelConfig
from nbkit.models.llm import LLM


class VLM(LLM):
    """An `LLM` whose prompts may hold images."""


def language_model(runner: Runner, task: str | None, config: ModelConfig) -> LLM:
    return LLM(runner)
