"""What a model class talks to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from nbkit.core.config import GenerationConfig
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Prompt
from nbkit.decoding.jobs import GenerationJob, ScoringJob


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a loaded model can do."""

    logprobs: bool = False
    entropy: bool = False
    score: bool = False
    tokenize: bool = False
    seed: bool = False
    accept: bool = False


class Backend(ABC):
    info: ModelInfo
    capabilities: Capabilities

    @abstractmethod
    def start_generating(self, prompt: Prompt, config: GenerationConfig) -> GenerationJob:
        """Check the request, and return at once with a job that fills in."""

    @abstractmethod
    def start_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool) -> ScoringJob: ...

    @abstractmethod
    def tokenize(self, text: str) -> list[int]: ...

    @abstractmethod
    def detokenize(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def close(self) -> None: ...
