"""What a loaded model is."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model's identity. `precision` is its dtype or quantization, and `revision` its hub commit."""

    source: str
    backend: str
    precision: str | None = None
    device: str | None = None
    n_ctx: int | None = None
    revision: str | None = None

    @property
    def name(self) -> str:
        """The source without its owner or folder."""
        return re.split(r"[/\\]", self.source.rstrip("/\\"))[-1]

    @property
    def engine(self) -> str:
        """The backend with its precision and device, for display."""
        return " ".join(part for part in (self.backend, self.precision, self.device) if part)

    def __str__(self) -> str:
        return f"{self.source} ({self.engine})"
