"""Reading the options of multiple-choice rows, and which of them is right."""

from __future__ import annotations

import ast
import reprlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import takewhile
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbkit.core.errors import InputError, did_you_mean
from nbkit.metrics._values import as_text, is_missing

if TYPE_CHECKING:
    import pandas as pd

_LONGEST_LIST = 100_000


class Question(NamedTuple):
    """`options` are by letter, and `answer` is a letter. With an `error`, the row cannot be scored."""

    options: dict[str, str]
    answer: str = ""
    error: str | None = None


def column(frame: pd.DataFrame, name: object, keyword: str, owner: str = "frame") -> list[Any]:
    """The cells of the one column with this name."""
    names: list[Any] = list(frame.columns)
    if not isinstance(name, (str, int)) or names.count(name) != 1:
        typed = name if isinstance(name, (str, int)) else f"this {type(name).__name__}"
        hint = did_you_mean(str(typed), (str(each) for each in names if each != typed))
        raise InputError(f"The {owner} must have one column called {typed}.{hint} Name the column with {keyword}=.")
    return list(frame[name])


def usual_columns(frame: pd.DataFrame, answers: object) -> list[Any]:
    """The columns that hold a set's options under their usual names, if it has any."""
    names = [name for name in frame.columns if name != answers]
    lettered = list(takewhile(names.__contains__, ascii_uppercase))
    return [name for name in ("choices", "options") if name in names][:1] or (lettered if len(lettered) >= 4 else [])


def read_questions(frame: pd.DataFrame, options: Sequence[Any], answers: object, owner: str) -> list[Question]:
    """`options` names one column of lists, or a column for each option."""
    cells = [column(frame, name, "options", owner) for name in options]
    rows = [_question(row[0] if len(row) == 1 else row) for row in zip(*cells, strict=True)]
    labels = [_label(cell) for cell in column(frame, answers, "answers", owner)]
    known = [(row.options, label) for row, label in zip(rows, labels, strict=True) if label and not row.error]
    indices = _are_indices(known, written=all(isinstance(a, str) for a in column(frame, answers, "answers", owner)))
    return [row if row.error else _answered(row, label, indices) for row, label in zip(rows, labels, strict=True)]


def _question(cell: object) -> Question:
    if isinstance(cell, str) and len(cell) < _LONGEST_LIST:  # a list, as a CSV file gives it back
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip())
    listed = list(cell) if isinstance(cell, (list, tuple)) or (isinstance(cell, np.ndarray) and cell.ndim) else []
    while listed and is_missing(listed[-1]):
        listed.pop()
    if any(map(is_missing, listed)):
        return Question({}, error='An option is missing. If it was "None" or "NA", read with keep_default_na=False.')
    if not 2 <= len(listed) <= len(ascii_uppercase):
        return Question({}, error=f"The options must be a list of 2 to 26, not {reprlib.repr(cell)}.")
    try:
        return Question({key: as_text("An option", each) for key, each in zip(ascii_uppercase, listed, strict=False)})
    except InputError as error:
        return Question({}, error=str(error))


def _label(cell: object) -> str:
    with suppress(InputError):
        return "" if is_missing(cell) else as_text("The answer", cell)
    return reprlib.repr(cell)


def _are_indices(known: Collection[tuple[dict[str, str], str]], *, written: bool) -> bool:
    """Numbers are indices, and so are digits `written` as text, unless each is one of its row's options."""
    numbers = [(options, label) for options, label in known if _is_index(label)]
    if written and all(label in options.values() for options, label in numbers):
        return False
    if all(int(label) for _, label in numbers) and any(int(label) == len(options) for options, label in numbers):
        raise InputError("The answers seem to count from 1, and an index counts from 0. Subtract 1, or give letters.")
    return True


def _is_index(label: str) -> bool:
    return label.isdecimal() and len(label) < 10


def _answered(row: Question, label: str, indices: bool) -> Question:
    letters = list(row.options)
    if indices and _is_index(label):
        found = letters[int(label) : int(label) + 1]
    elif (letter := label.strip("().").upper()) in letters:
        found = [letter]
    else:
        found = [letter for letter, text in row.options.items() if label and text == label]
    if found:
        return row._replace(answer=found[0])
    wanted = f"a letter from A to {letters[-1]}, an index from 0 to {len(letters) - 1}, or an option's text"
    return row._replace(error=f"The answer must be {wanted}, not {reprlib.repr(label) if label else 'missing'}.")
