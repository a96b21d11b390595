"""Reading labelled questions from a table. A bad row is refused before the model is run on any."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbkit.analysis.evaluate.grading import Key, Metric
from nbkit.analysis.evaluate.references import READINGS, read_references
from nbkit.core import checks
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.tables.kinds import as_frame
from nbkit.core.tables.reading import file_in


class Row(NamedTuple):
    label: Any
    parts: list[Any]
    key: Key


def labelled_rows(
    frame: Any, columns: Sequence[str], parts: Callable[[Any, str], list[Any]], metric: Metric, reading: str | None
) -> list[Row]:
    """`columns` names the pictures, the questions and the accepted answers."""
    frame = as_frame(frame)
    for column in columns:
        if list(frame.columns).count(column) != 1:
            hint = did_you_mean(str(column), map(str, frame.columns)) or " Name it with image=, question= or answers=."
            raise InputError(f"The frame needs one column called {column}.{hint}")
    if len(frame) < 2:
        raise InputError("Tuning needs two rows or more: some to tune on, and some to check on. Add rows.")
    if reading not in (None, *READINGS, "from_0", "from_1"):
        checks.refuse("answers_as", f"one of {', '.join(READINGS)}, from_0 and from_1", reading)
    images, questions, answers = (list(frame[column]) for column in columns)
    rows, (keys, _) = [], read_references(frame, answers, metric, reading)
    for label, image, question, key in zip(frame.index, images, questions, keys, strict=True):
        try:
            if key.error:
                raise InputError(key.error)
            rows.append(Row(label, parts(file_in(image), question), key))
        except InputError as error:
            raise InputError(f"Row {label!r} cannot be used. {error}") from None
    return rows
