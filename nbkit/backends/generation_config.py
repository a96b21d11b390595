"""What a model's makers say about generating with it, under the names of transformers' `GenerationConfig`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbkit.backends.weights import read_settings
from nbkit.core.config import SamplerConfig
from nbkit.core.errors import InputError, LoadError

_DRAWING = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


def declared_in(folder: Path) -> dict[str, Any]:
    """Older models keep these in config.json."""
    path = folder / "generation_config.json"
    declared = read_settings(path if path.exists() else folder / "config.json")
    words = declared.get("bad_words_ids") or []
    lists = [declared.get("suppress_tokens") or [], declared.get("begin_suppress_tokens") or []]
    for ids in [*lists, *(words if isinstance(words, list) else [words])]:
        if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
            raise LoadError(
                f"The tokens that {path} suppresses are not lists of ids. Correct it, or download it again."
            )
    return declared


def recommended(declared: Mapping[str, Any]) -> SamplerConfig | None:
    """What it does not name is off. There is none if it names nothing, or a value that no sampler takes."""
    named = {name: declared[name] for name in (*_DRAWING, *_PENALTIES) if declared.get(name) is not None}
    samples = declared.get("do_sample")
    if not named and not samples:
        return None
    if samples is False or not (samples or named.keys() & _DRAWING):
        named["temperature"] = 0
    if named.get("top_k") == -1:  # vLLM's word for off
        del named["top_k"]
    try:
        return SamplerConfig(**{"temperature": 1, "top_k": 0, "top_p": 1, **named})
    except InputError:
        return None
