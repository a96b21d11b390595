"""Reading JSON with each value's place in the text, as far as it is valid."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

MAX_DEPTH = 100
_SPACE = re.compile(r"[ \t\n\r]*")
_MORE_OF_A_NUMBER = re.compile(r"[-+.eE]*")
_CLOSING = {"{": "}", "[": "]"}
_DECODER = json.JSONDecoder()


@dataclass(eq=False)
class JsonValue:
    """`text[start:end]`. An object or array that is not `whole` has the members that were read, and ends after them."""

    start: int
    end: int
    value: Any
    whole: bool = True
    members: list[tuple[str | int, JsonValue]] = field(default_factory=list)
    """Each with its key or index, as they were written, so a key may repeat."""


def read_json(text: str, start: int = 0, end: int | None = None, *, cut_off: bool = False) -> JsonValue | None:
    """The value at `start`, after any white space, or `None` if there is none. What follows it is not looked at.

    If the text was `cut_off`, a number at its very end might have gone on, and is left out.
    """
    return _read(text[:end], start, cut_off, 0)


def leaves(value: JsonValue, path: str = "") -> Iterator[tuple[str, JsonValue]]:
    """The whole values that have no members, each with its path."""
    if value.whole and not value.members:
        yield path, value
    for key, member in dict(value.members).items():
        yield from leaves(member, path_to(path, key))


def path_to(parent: str, key: str | int) -> str:
    """As in `pets[0].kind`. A key that could be misread is quoted: `files["a.txt"]`."""
    if isinstance(key, int) or not key or re.search(r"[.\[\]]", key):
        return f"{parent}[{json.dumps(key, ensure_ascii=False)}]"
    return f"{parent}.{key}" if parent else key


def _read(text: str, at: int, cut_off: bool, depth: int) -> JsonValue | None:
    at = _after_space(text, at)
    if not (closing := _CLOSING.get(text[at : at + 1])):
        return _scalar(text, at, cut_off)
    if depth == MAX_DEPTH:
        return None
    found = JsonValue(at, at + 1, {} if closing == "}" else [], whole=False)
    while not text.startswith(closing, at := _after_space(text, found.end)):
        if found.members and not text.startswith(",", at):
            return found
        at += bool(found.members)
        key: str | int = len(found.members)
        if closing == "}":
            name = _scalar(text, _after_space(text, at), cut_off)
            if not (name and isinstance(name.value, str) and text.startswith(":", at := _after_space(text, name.end))):
                return found
            key, at = name.value, at + 1
        if not (member := _read(text, at, cut_off, depth + 1)):
            return found
        found.members.append((key, member))
        found.end = member.end
        if closing == "}":
            found.value[key] = member.value
        else:
            found.value.append(member.value)
        if not member.whole:
            return found
    found.end, found.whole = at + 1, True
    return found


def _scalar(text: str, at: int, cut_off: bool) -> JsonValue | None:
    if text[at : at + 1] in _CLOSING:
        return None
    try:
        value, end = _DECODER.raw_decode(text, at)
    except ValueError:
        return None
    unfinished = cut_off and type(value) in (int, float) and _MORE_OF_A_NUMBER.fullmatch(text, end)
    return None if unfinished else JsonValue(at, end, value)


def _after_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at
