"""Tab completion of options, their values, and models."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from nbkit.backends.hub import cached_repos
from nbkit.backends.llamacpp.convert import QUANTS
from nbkit.backends.registry import BACKENDS
from nbkit.magics.arguments import Command
from nbkit.magics.commands import UNLOAD
from nbkit.magics.shelf import Shelf
from nbkit.models.llm import open_models
from nbkit.models.loading import default_model

_VALUES: dict[str, Iterable[str]] = {
    "backend": BACKENDS,
    "quant": QUANTS,
    "dtype": ("float32", "bfloat16", "float16"),
    "device": ("cpu", "cuda", "mps"),
}


def completer(command: Command, shelf: Shelf) -> Callable[[Any, Any], list[str]]:
    def complete(_: Any, event: Any) -> list[str]:
        *before, word = event.text_until_cursor.split(" ")
        if not before:
            return []
        option = command.flags.get(before[-1])
        if option and option.metavar:
            return list(option.choices or _VALUES.get(option.name, ()))
        flags = [flag for flag in command.flags if flag.startswith("--")]
        if word.startswith("-") or len(before) > command.most_positionals:
            return flags
        loaded = [name for model in open_models() for name in (*shelf.names_of(model), model.info.source)]
        return loaded if command is UNLOAD else list(dict.fromkeys([*loaded, *cached_repos(), default_model()]))

    return complete
