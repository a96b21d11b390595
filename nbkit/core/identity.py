"""What a loaded model is."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What a loaded model is. Every result carries one.

    Attributes:
        source: The hub id, path or URL that it was loaded from.
        backend: The engine or server that runs it.
        precision: Its dtype or quantization.
        device: Where it runs, such as `cpu`.
        n_ctx: Its context length, in tokens.
        revision: Its hub commit.
        changes: For a variant, what was changed, in words. A direction is named by a digest of its vector.

    Examples:
        >>> llm.info.source, llm.info.backend
        ('HuggingFaceTB/SmolLM2-135M-Instruct', 'transformers')
    """

    source: str
    backend: str
    precision: str | None = None
    device: str | None = None
    n_ctx: int | None = None
    revision: str | None = None
    changes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The source without its owner or folder.

        Examples:
            >>> llm.info.name
            'SmolLM2-135M-Instruct'
        """
        return re.split(r"[/\\]", self.source.rstrip("/\\"))[-1]

    @property
    def label(self) -> str:
        """The name, and a variant's changes.

        Examples:
            >>> llm.without_heads([(9, 6)]).info.label
            'SmolLM2-135M-Instruct, without head 9.6'
        """
        return ", ".join([self.name, *self.changes])

    @property
    def engine(self) -> str:
        """The backend with its precision and device, and a variant's changes, for display.

        Examples:
            >>> nbkit.ModelInfo(source="model.gguf", backend="llama_cpp", precision="q4_0", device="cpu").engine
            'llama_cpp q4_0 cpu'
        """
        parts = (self.backend, self.precision, self.device)
        return ", ".join([" ".join(part for part in parts if part), *self.changes])

    def __str__(self) -> str:
        return f"{self.source} ({self.engine})"


def short_digest(content: bytes) -> str:
    """A name for what is too long to spell out, such as a direction's vector."""
    return hashlib.sha256(content).hexdigest()[:6]
