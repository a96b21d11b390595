"""Options whose values come from the notebook's variables."""

from __future__ import annotations

import enum
import numbers
import os
import re
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any

from nbkit.core import checks, placeholders
from nbkit.core.embedding import columns_of
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.placeholders import Placeholder
from nbkit.core.tables.reading import column_cells
from nbkit.magics.arguments import Bare
from nbkit.results.direction import Direction


def resolve(options: dict[str, Any], variables: Mapping[str, Any]) -> None:
    """Replace names by what they hold, in place. `--system` and `--prompt` are filled in later, with the body."""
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
        elif name == "tools":
            options[name] = [tool for word in value for tool in reader.tools(word)]
        elif name == "tool_choice":
            options[name] = reader.value(value)
        elif name in ("system", "prompt"):
            options[name] = reader.text(f"--{name}", value)
        elif name == "imagine_with":
            options[name] = reader.value(value)
        elif name == "steer":
            options[name] = reader.direction(value)
        elif name in ("track", "why") and placeholders.whole(value):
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
        whole = placeholders.whole(word)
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
        if not self._literal and not placeholders.whole(word) and placeholders.split(word) not in ([], [word]):
            raise InputError("--regex takes a whole pattern from a variable, not a part. Build it in Python first.")
        return self.value(word)

    def constraint(self, name: str, word: str) -> object:
        """What a variable holds, with or without braces; or else the path or the text that was typed."""
        if self._literal or not (whole := placeholders.whole(word)):
            _require_known(f"--{name}", word, self._variables)
            return self._variables.get(word, word)
        if (value := self._held(whole)) is None:
            checks.refuse(f"--{name} {word}", f"a {name}", value)
        return value

    def tools(self, word: str) -> list[Any]:
        """What a variable, or a part of one, holds; or else the path or the JSON that was typed."""
        named = placeholders.whole(word) or (None if os.path.isfile(word) else self._named(word))  # noqa: PTH113
        value = named.reach(self._variables) if named else self.constraint("tools", word)
        return list(value) if isinstance(value, (list, tuple)) else [value]

    def direction(self, words: list[str]) -> Direction:
        if len(words) > 1:
            raise InputError("--steer takes one direction. For more, name a variant: llm.with_steering(a) makes one.")
        named = placeholders.whole(word := words[0]) or placeholders.whole(f"{{{{{word}}}}}")
        if named is None:
            raise InputError(f"--steer takes a variable, and nothing is evaluated. Put {word[:40]} in one first.")
        make = f"{named.name} = llm.direction(toward, away)"
        if named.name not in self._variables:
            hint = did_you_mean(named.name, directions_in(self._variables)) or f" Make one first: {make}"
            raise InputError(f"--steer {named.name} names no variable.{hint}")
        if not isinstance(value := self._held(named), Direction):
            cure = "Make one with llm.direction(toward, away), or nbkit.Direction(vector=..., layer=...)."
            raise InputError(f"--steer needs a Direction, and {word} is of the kind {type(value).__name__}. {cure}")
        return value

    def _named(self, word: str) -> Placeholder | None:
        """The variable, or the part of one, that a word names without quotes or braces."""
        named = placeholders.whole(f"{{{{{word}}}}}") if isinstance(word, Bare) else None
        return named if named and named.name in self._variables else None

    def _held(self, placeholder: Placeholder) -> Any:
        """Unlike a prompt, an option may take a class."""
        if not placeholder.steps and placeholder.name in self._variables:
            return self._variables[placeholder.name]
        return placeholder.value(self._variables)


def directions_in(variables: Mapping[str, Any]) -> list[str]:
    return [name for name, value in variables.items() if isinstance(value, Direction) and not name.startswith("_")]


def tools_in(variables: Mapping[str, Any]) -> list[str]:
    """The notebook's own functions and classes, the dicts that look like tools, and lists of these."""

    def is_tool(value: object) -> bool:
        if isinstance(value, dict):
            return "name" in value or "function" in value
        return isinstance(value, (type, types.FunctionType)) and value.__module__ == "__main__"

    firsts = {name: value[0] if type(value) in (list, tuple) and value else value for name, value in variables.items()}
    return [name for name, first in firsts.items() if is_tool(first) and not name.startswith("_")]


def _is_text(value: object) -> bool:
    texts = value if isinstance(value, (list, tuple, set)) else [value]
    return bool(texts) and all(isinstance(text, str) for text in texts)


def _items(flag: str, word: str, value: Any) -> list[Any]:
    """The items of a collection, or a single value alone."""
    if typing.get_origin(value) is typing.Literal:
        return list(typing.get_args(value))
    if (cells := column_cells(value)) is not None:
        return cells
    if getattr(value, "ndim", 1) > 1 or columns_of(value) is not None:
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


def value_named(flag: str, typed: str, variables: Mapping[str, Any]) -> Any:
    """What the variable, or the part of one, that follows a flag holds. It may have braces."""
    if not (named := placeholders.whole(typed if typed.startswith("{{") else f"{{{{{typed}}}}}")):
        raise InputError(f"{flag} takes a variable, and nothing is evaluated. Put {typed} in one first.")
    if (name := named.name) not in variables:
        raise InputError(f"{flag} {name} names no variable.{did_you_mean(name, variables) or ' Define it first.'}")
    return named.reach(variables)


def images_named(word: str, variables: Mapping[str, Any]) -> list[Any]:
    """What one `--image` means: a variable, with or without braces; or else a path or a URL."""
    if whole := placeholders.whole(word):
        value = whole.value(variables)
    else:
        _require_known("--image", word, variables)
        value = variables[word] if word in variables else placeholders.fill(word, variables)
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _require_known(flag: str, word: str, variables: Mapping[str, Any]) -> None:
    if word.isidentifier() and word not in variables and not os.path.exists(word):  # noqa: PTH110
        hint = did_you_mean(word, variables) or " Check the spelling."
        raise InputError(f"{flag} {word} is neither a variable nor a file.{hint}")
