"""What makes a row the same row in a later run: its prompt, its images, the model and the settings.

These digests are part of the checkpoint format. A change to them makes users do their finished rows again.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from typing import TYPE_CHECKING, Any

from nbkit.core.config import GenerationConfig, changed_options
from nbkit.core.errors import InputError
from nbkit.core.images import image_digest
from nbkit.models.mapping.prompts import ImageFile, Parts

if TYPE_CHECKING:
    from nbkit.models.llm import LLM

# The rest are off by default, and count only when set, so that a new option leaves old keys as they are.
_ALWAYS = {"temperature", "top_k", "top_p", "max_tokens"}


class RowKeys:
    """`config` is as the caller gave it, before any seed is drawn."""

    def __init__(self, llm: LLM, config: GenerationConfig) -> None:
        if config.accept is not None:
            raise InputError("A checkpoint cannot tell whether accept has changed. Leave one of them out.")
        settings = [[name, getattr(config, name)] for name in sorted(_ALWAYS | changed_options(config))]
        self._run = _digest([model_digest(llm), settings])
        self._seen: Counter[str] = Counter()

    def next(self, parts: Parts) -> str:
        """Rows with the same prompt are numbered, since each is a sample of its own."""
        digest = _digest([self._run, [_part(part) for part in parts]])
        self._seen[digest] += 1
        return f"{digest}-{self._seen[digest]}"


def model_digest(llm: LLM) -> str:
    info, origin = llm.info, llm._origin
    weights = [*origin.fingerprint(), origin.config.model] if origin else None
    # Weights on disk are known by their content, wherever they have been moved.
    name = None if origin and origin.on_disk else info.source
    return _digest([name, info.backend, info.precision, info.revision, info.n_ctx, weights])


def _part(part: Any) -> object:
    if isinstance(part, str):
        return part
    if isinstance(part, ImageFile):
        return {"file": hashlib.sha256(part.data).hexdigest()}
    return {"pixels": image_digest(part)}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:32]
