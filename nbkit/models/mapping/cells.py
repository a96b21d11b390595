"""Writing a cell as its author typed it, undoing what pandas did to store it: 1969.0, or a date with 00:00."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.core.errors import InputError
from nbkit.core.placeholders import Placeholder

if TYPE_CHECKING:
    import pandas as pd

_FLOATS = (float, np.floating)
_EXACT, _LARGEST_ID = 2**53, 2**64
_TYPED_DIGITS = 14  # a number with more is taken for the result of rounding


class CellWriter:
    """The whole column decides, so that its rows are written alike."""

    def __init__(self, column: pd.Series[Any], placeholder: Placeholder) -> None:
        self._cells, self._placeholder = column.array, placeholder

    def plain(self, value: object) -> object:
        """A value of the column that is not missing, or what to write in its place."""
        if isinstance(value, _FLOATS):
            return self._number(value)
        if isinstance(value, dt.datetime) and self._only_dates:
            return value.date()
        return _with_lists(value)

    def _number(self, value: Any) -> object:
        """One gap turns a column of integers into floats, and Arrow or arithmetic widens a float32."""
        if not np.isfinite(value):
            return value
        long = len(Decimal(str(value)).normalize().as_tuple().digits) > _TYPED_DIGITS
        if abs(float(value)) < _EXACT and float(value).is_integer():
            return int(Decimal(str(value))) if self._only_whole else value
        with np.errstate(over="ignore"):
            if long and float(np.float32(value)) == float(value):
                return float(str(np.float32(value)))
        if long and _EXACT <= abs(value) < _LARGEST_ID:
            name = self._placeholder.name
            raise InputError(
                f"{name} holds a whole number that is too long for a float, which has lost its last digits. "
                f"Read the column as text: dtype={{{name!r}: str}}."
            )
        return value

    @cached_property
    def _only_whole(self) -> bool:
        return all(float(each).is_integer() for each in self._values(_FLOATS) if np.isfinite(each))

    @cached_property
    def _only_dates(self) -> bool:
        return all(each.time() == dt.time() for each in self._values(dt.datetime) if each == each)  # NaT is not

    def _values(self, kind: Any) -> Iterator[Any]:
        name = self._placeholder.name
        for value in self._cells:
            if self._placeholder.steps:
                cell, value = value, None
                with suppress(InputError):
                    value = self._placeholder.value({name: cell})
            if isinstance(value, kind):
                yield value


def _with_lists(value: Any) -> object:
    """Parquet and Arrow give pandas each list as an array, even inside another or a dict."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f":
        return [float(str(each)) for each in value]  # a float32's own digits
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUiub":
        value = value.tolist()
    if type(value) is list:
        return list(map(_with_lists, value))
    return {key: _with_lists(each) for key, each in value.items()} if type(value) is dict else value
