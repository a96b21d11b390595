"""Checks on single values, which return the value as a plain Python type."""

from __future__ import annotations

import json
import numbers
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NoReturn

from nbkit.core.errors import InputError

MAX_TEXT_CHARS = 4_000_000
MAX_DEPTH = 64


def refuse(name: str, wanted: str, value: object) -> NoReturn:
    raise InputError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def whole(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
    span = f"of {low} or more" if high is None else f"from {low} to {high:,}"
    refuse(name, f"a whole number {span}", value)


def real(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if low <= float(value) <= high:
                return float(value)
    refuse(name, f"a number from {low:g} to {high:g}", value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(name, "True or False", value)
    return value


def json_object(name: str, value: object) -> dict[str, Any]:
    """A copy of a dict that holds only what JSON can."""
    json_size(name, value, MAX_TEXT_CHARS)
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return dict(json.loads(json.dumps(dict(value), allow_nan=False)))
    refuse(name, "a dict of names and plain values, as in JSON", value)


def json_size(name: str, value: object, limit: int) -> None:
    """Refuse what would be too long or too deep as JSON, without writing it: one dict may be in it many times."""
    size, level = 0, [([value], 1)]
    for _ in range(MAX_DEPTH + 1):
        inner: dict[int, Any] = {}
        for container, times in level:
            for item in chain(container, container.values()) if isinstance(container, Mapping) else container:
                if isinstance(item, (Mapping, list, tuple)):
                    inner[id(item)] = item, times + inner.get(id(item), (None, 0))[1]
                length = len(item) if isinstance(item, str) else item.bit_length() // 4 if isinstance(item, int) else 0
                if (size := size + times * (length + 2)) > limit:
                    raise InputError(
                        f"{name} is too large: written out as JSON, it is over the limit of {limit:,} characters. "
                        "Make it smaller."
                    )
        level = list(inner.values())
    if level:
        raise too_deep(name)


def too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it.")


def text(name: str, value: object) -> str:
    """A string that a tokenizer can take: within the size limit, and valid Unicode."""
    if not isinstance(value, str):
        refuse(name, "a string", value)
    if len(value) > MAX_TEXT_CHARS:
        raise InputError(
            f"{name} has {len(value):,} characters, and the limit is {MAX_TEXT_CHARS:,}. Split it into parts."
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} has half a character (a lone surrogate) at position {error.start}. "
            "Remove it, or read the text again in its real encoding."
        ) from None
    return str(value)
