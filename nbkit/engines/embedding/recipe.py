"""How a model makes one vector of a text, as its sentence-transformers files state it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbkit.core.errors import LoadError
from nbkit.engines.embedding.pooling import MODES
from nbkit.sources import required_files
from nbkit.sources.weights import read_settings

_OLD_NAMES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "weightedmean": "weightedmean_tokens"}


@dataclass(frozen=True)
class Recipe:
    modes: Sequence[str]
    stated: bool = True
    """The model's files name the pooling."""
    layers: Sequence[tuple[str, Path]] = ()
    """The kind and folder of each module after the pooling, but for a final Normalize: the caller chooses that."""
    max_tokens: int | None = None
    lower_case: bool = False
    prefixes: Mapping[str, str] = field(default_factory=dict)
    default_prefix: str = ""
    pools_prefix: bool = True

    @classmethod
    def guessed(cls, *, causal: bool) -> Recipe:
        """In a causal model only the last token has seen the whole text."""
        return cls(("lasttoken" if causal else "mean",), stated=False)


def read_recipe(folder: Path | None, settings: Mapping[str, Any]) -> Recipe:
    """`settings` is the model's config.json."""
    if folder is None or not (folder / "modules.json").is_file():
        heads = settings.get("architectures") or [""]
        return Recipe.guessed(causal=heads[0].endswith(("CausalLM", "LMHeadModel")) and settings.get("is_causal", True))
    modules = required_files.modules(folder)
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize", "Dropout"}:
        raise unsupported(f"This model is made of {', '.join(kinds) or 'nothing'}, which nbkit cannot run")
    if not (pooling := read_settings(modules[1][1] / "config.json")):
        raise LoadError(f"{modules[1][1]} has no config.json, which names the pooling. Download the model again.")
    after = modules[2 : -1 if kinds[-1] == "Normalize" else None]
    reading = read_settings(folder / "sentence_bert_config.json")
    if "message" in (reading.get("modality_config") or {}):
        raise unsupported("This model puts each text into its chat template, which nbkit's embedder does not")
    prompting = read_settings(folder / "config_sentence_transformers.json")
    prefixes = {name: text for name, text in (prompting.get("prompts") or {}).items() if text}
    return Recipe(
        _modes(pooling),
        layers=[(kind, path) for kind, path in after if kind != "Dropout"],
        max_tokens=reading.get("max_seq_length"),
        lower_case=bool(reading.get("do_lower_case")),
        prefixes=prefixes,
        default_prefix=prefixes.get(prompting.get("default_prompt_name"), ""),
        pools_prefix=pooling.get("include_prompt", True),
    )


def _modes(settings: Mapping[str, Any]) -> list[str]:
    flagged = [mode for mode in MODES if settings.get(f"pooling_mode_{_OLD_NAMES.get(mode, mode)}")]
    named = settings.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := set(modes) - set(MODES):
        raise unsupported(f"nbkit does not know the pooling {min(unknown)}")
    return modes


def unsupported(problem: str) -> LoadError:
    return LoadError(f"{problem}. Use the sentence-transformers library for it, or name another model.")
