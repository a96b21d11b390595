"""The table of what each backend declares, for `%model` and for the manual."""

from __future__ import annotations

from nbkit.core.config import GenerationConfig
from nbkit.engines.backend import OPTIONS, Capabilities
from nbkit.engines.registry import backends

_COLUMNS = {
    "logprobs": "Logprobs",
    "entropy": "Entropy",
    "token_ids": "Token ids",
    "score": "Score",
    "tokenize": "Tokenize",
    "logits": "Branch, KL",
    "inside": "Inside",
    "images": "Images",
}


def capability_table() -> list[list[str]]:
    rows = [
        [label, *(_word(declared, name) for name in _COLUMNS), _options(declared)]
        for entry in backends().values()
        for label, declared in entry.declared().items()
    ]
    return [["Backend", *_COLUMNS.values(), "Options"], *rows]


def _word(declared: Capabilities, name: str) -> str:
    return {True: "yes", False: "no", None: "by model" if name == "images" else "if sent"}[getattr(declared, name)]


def _options(declared: Capabilities) -> str:
    ordered = [name for name in vars(GenerationConfig()) if name in OPTIONS]
    have, lack = ([name for name in ordered if (name in declared.options) is wanted] for wanted in (True, False))
    if len(lack) <= len(have):
        return f"all but {', '.join(lack)}" if lack else "all"
    return ", ".join(have) or "none"
