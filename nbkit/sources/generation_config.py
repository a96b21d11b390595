"""The generation settings that a model comes with, under the names of transformers' `GenerationConfig`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbkit.core.config import DRAW_OPTIONS, SEARCH_OPTIONS, GenerationConfig, SamplerConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.options import options_of
from nbkit.sources.weights import read_settings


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


def with_genai_search(declared: Mapping[str, Any], search: object) -> dict[str, Any]:
    """The `search` of a genai_config.json wins if it samples or has beams. Its builder writes a greedy one unasked."""
    if not isinstance(search, dict) or not (search.get("do_sample") or search.get("num_beams") not in (None, 1)):
        return dict(declared)
    unset = dict.fromkeys([*options_of(SamplerConfig), *SEARCH_OPTIONS, "num_beams"])
    given = {name: value for name, value in search.items() if value is not None and (name, value) != ("top_p", 0)}
    return {**declared, **unset, "do_sample": False, "top_k": 50, "early_stopping": True, **given}


def recommended(declared: Mapping[str, Any]) -> SamplerConfig | None:
    """Options that it leaves out are off. `None` if it sets none, or sets an invalid value.

    For a beam search it is a `GenerationConfig`. nbkit does not sample beams, so one that samples loses them.
    """
    options = options_of(SamplerConfig)
    named = {name: declared[name] for name in options if name != "seed" and declared.get(name) is not None}
    samples = declared.get("do_sample")
    if searches := not samples and declared.get("num_beams") not in (None, 1):
        named = {name: value for name, value in named.items() if name not in DRAW_OPTIONS}
        named |= {name: declared[name] for name in SEARCH_OPTIONS if declared.get(name) is not None}
        named["beams"] = declared["num_beams"]
    if not named and not samples:
        return None
    if samples is False or not (samples or named.keys() & DRAW_OPTIONS):
        named["temperature"] = 0
    if named.get("top_k") == -1:  # vLLM's word for off
        del named["top_k"]
    try:
        kind = GenerationConfig if searches else SamplerConfig
        return kind(**{name: options[name].off for name in DRAW_OPTIONS} | named)
    except InputError:
        return None
