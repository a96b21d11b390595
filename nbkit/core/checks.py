"""Checks on single values, which return the value as a plain Python type."""

from __future__ import annotations

import json
import numbers
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

from nbkit.core.errors import InputError

MAX_TEXT_CHARS = 4_000_000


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
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return dict(json.loads(json.dumps(dict(value), allow_nan=False)))
    refuse(name, "a dict of names and plain values, as in JSON", value)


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
