"""Options whose values come from the notebook's variables."""

from __future__ import annotations

import enum
import json
import numbers
import os
import re
import typing
from collections.abc import Collection, Mapping
from typing import Any

from nbkit.core import checks, constraints, placeholders
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.placeholders import Placeholder
from nbkit.magics.arguments import Bare


def resolve(options: dict[str, Any], variables: Mapping[str, Any]) -> None:
    """In place. `--system` and `--prompt` are only checked, since they are filled with the body."""
    reader = _Reader(variables, literal=bool(options.get("literal")))
    for name, value in options.items():
        if name == "choices":
            options[name] = reader.choices(value)
        elif name == "stop":
            options[name] = [stop for word in value for stop in reader.stops(word)]
        elif name == "regex":
            options[name] = reader.pattern(value)
        elif name in ("schema", "grammar"):
            options[name] = reader.constraint(name, value)
        elif name in ("system", "prompt"):
            options[name] = reader.text(f"--{name}", value)
        elif name == "imagine_with":
            options[name] = reader.value(value)
        elif name in ("template_args", "engine_args"):
            options[name] = {key: reader.value(each) if isinstance(each, str) else each for key, each in value.items()}


class _Reader:
    def __init__(self, variables: Mapping[str, Any], *, literal: bool) -> None:
        self._variables, self._literal = variables, literal

    def value(self, word: str) -> Any:
        """What a word that is one placeholder holds; or else the word, filled in."""
        if self._literal:
            return str(word)
        whole = _placeholder(word)
        return self._held(whole) if whole else str(placeholders.fill(word, self._variables))

    def text(self, flag: str, word: str) -> str:
        if isinstance(word, Bare) and not self._literal and _is_text(self._variables.get(word)):
            raise InputError(
                f"In {flag} {word}, {word} is also a variable. "
                f'Write {flag} {{{{{word}}}}} for what it holds, or {flag} "{word}" for the word.'
            )
        return str(word)

    def choices(self, words: list[str]) -> list[str]:
        named = self._named(words[0]) if len(words) == 1 else None
        choices: list[str] = []
        for word in words:
            value = self._held(named) if named else self.value(word)
            choices += dict.fromkeys(_label(word, item) for item in _items("--choices", word, value))
        if len(choices) < 2:
            lists = [name for name, value in self._variables.items() if isinstance(value, (list, tuple))]
            raise InputError(
                f"--choices needs two or more, and got {f'only {choices[0][:40]!r}' if choices else 'none'}."
                f"{'' if named else did_you_mean(words[0][:40], lists)} "
                "Write them out, as in --choices yes no, or name a variable that holds a list."
            )
        return choices

    def stops(self, word: str) -> list[Any]:
        return _items("--stop", word, self.value(self.text("--stop", word)))

    def pattern(self, word: str) -> object:
        if (named := self._named(word)) and isinstance(value := self._held(named), (str, re.Pattern)):
            return value
        if not self._literal and not _placeholder(word) and placeholders.split(word) not in ([], [word]):
            raise InputError("--regex takes a whole pattern from a variable, not a part. Build it in Python first.")
        return self.value(word)

    def constraint(self, name: str, word: str) -> object:
        """A name, a path or a text, as if it had been typed; or a class."""
        if not self._literal and (whole := _placeholder(word)):
            if name == "grammar":
                return constraints.grammar(name, self._held(whole))
            schema = constraints.schema(name, self._held(whole))
            return schema.model or json.dumps(schema)
        if word.isidentifier() and word not in self._variables and not os.path.exists(word):  # noqa: PTH110
            hint = did_you_mean(word, self._variables) or " Check the spelling."
            raise InputError(f"--{name} {word} is neither a variable nor a file.{hint}")
        return word

    def _named(self, word: str) -> Placeholder | None:
        """The variable, or the part of one, that a word names without quotes or braces."""
        named = _placeholder(f"{{{{{word}}}}}") if isinstance(word, Bare) else None
        return named if named and named.name in self._variables else None

    def _held(self, placeholder: Placeholder) -> Any:
        """Unlike a prompt, an option may take a class."""
        if not placeholder.steps and placeholder.name in self._variables:
            return self._variables[placeholder.name]
        return placeholder.value(self._variables)


def _placeholder(word: str) -> Placeholder | None:
    pieces = placeholders.split(word)
    return pieces[0] if len(pieces) == 1 and isinstance(pieces[0], Placeholder) else None


def _is_text(value: object) -> bool:
    texts = value if isinstance(value, (list, tuple, set)) else [value]
    return bool(texts) and all(isinstance(text, str) for text in texts)


def _items(flag: str, word: str, value: Any) -> list[Any]:
    """The items of a collection, or a single value alone."""
    if typing.get_origin(value) is typing.Literal:
        return list(typing.get_args(value))
    if getattr(value, "ndim", 1) > 1:
        raise InputError(f"In {flag}, {word} is a table. Name one of its columns.")
    if isinstance(value, Mapping):
        raise InputError(f"In {flag}, {word} is a dict. Put its keys or its values in a list first.")
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=str)
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, Collection) and not isinstance(value, (str, bytes)) else [value]


def _label(word: str, item: object) -> str:
    if isinstance(item, enum.Enum):
        return item.value if isinstance(item.value, str) else item.name
    if not isinstance(item, (str, numbers.Real)) or item != item:  # NaN is a missing value
        checks.refuse(f"In --choices, each item of {word}", "a text or a number", item)
    return str(item)
