"""Predictions and references as text, from whatever a table's cell may hold."""

from __future__ import annotations

import datetime
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from nbkit.core import checks
from nbkit.core.errors import InputError

Answer: TypeAlias = str | float
References: TypeAlias = Answer | Iterable[Answer]


def texts(prediction: object, references: object) -> tuple[str, list[str]]:
    """Both as stripped text. Missing references, such as the NaN that pads a row, are left out."""
    accepted = [as_text("A reference", each) for each in listed(references)]
    return as_text("The prediction", prediction), accepted


def listed(references: Any) -> list[Any]:
    several = isinstance(references, Iterable) and not isinstance(references, (str, bytes, Mapping))
    if not (accepted := [each for each in (references if several else [references]) if not is_missing(each)]):
        raise InputError("There is no reference to score against. Give at least one accepted answer.")
    return accepted


def is_missing(value: object) -> bool:
    missing = value is None or type(value).__name__ in ("NAType", "NaTType")
    return missing or (isinstance(value, numbers.Real) and value != value)


def as_text(name: str, value: object) -> str:
    if isinstance(value, (float, np.floating)):  # a column of whole numbers turns to floats once one is missing
        return np.format_float_positional(value, trim="-")
    if isinstance(value, (numbers.Number, np.bool_)):
        return str(value)
    if isinstance(value, datetime.date):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, str):
        checks.refuse(name, "a string or a number", value)
    return checks.text(name, value).strip()
