"""Reading labelled questions from a DataFrame. A bad row is refused before the model is run on any."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbkit.core import checks
from nbkit.core.errors import InputError, did_you_mean
from nbkit.metrics._values import texts


class Row(NamedTuple):
    label: Any
    parts: list[Any]
    references: list[str]


def labelled_rows(frame: Any, columns: Sequence[str], parts: Callable[[Any, str], list[Any]]) -> list[Row]:
    """`columns` names the pictures, the questions and the accepted answers."""
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        checks.refuse("frame", "a DataFrame", frame)
    for column in columns:
        if list(frame.columns).count(column) != 1:
            hint = did_you_mean(str(column), map(str, frame.columns)) or " Name it with image=, question= or answers=."
            raise InputError(f"The frame needs one column called {column}.{hint}")
    if len(frame) < 2:
        raise InputError("Tuning needs two rows or more: some to tune on, and some to check on. Add rows.")
    rows = []
    for label, image, question, answers in zip(frame.index, *(frame[column] for column in columns), strict=True):
        try:
            rows.append(Row(label, parts(image, question), texts("", answers)[1]))
        except InputError as error:
            raise InputError(f"Row {label!r} cannot be used. {error}") from None
    return rows
