"""Finding the columns and rows of a table, whatever the case, spaces and punctuation of its headers."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable
from itertools import takewhile
from string import ascii_lowercase
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.tables.headers import matching, normalized
from nbkit.core.tables.kinds import as_frame
from nbkit.core.tables.reading import class_names
from nbkit.metrics.values import is_missing
from nbkit.models.mapping.template import Template, TemplateLike

if TYPE_CHECKING:
    import pandas as pd

_NUMBER = (numbers.Real, np.bool_)
_LISTS = ("choices", "options", "endings", "answerchoices", "answeroptions")
_STEMS = ("", "option", "choice", "opt", "ending", "alternative", "op", "sol", "answer")
_VAGUE_STEMS = ("", "op", "sol", "answer")
_NUMBERINGS = (ascii_lowercase, range(26), range(1, 27))


def is_blank(cell: object) -> bool:
    return is_missing(cell) or (isinstance(cell, str) and not cell.strip())


def tidied(given: Any, template: TemplateLike | None, table: str) -> pd.DataFrame:
    """The frame without its empty rows, and with its headers spelt as in the template."""
    frame = as_frame(given, table)
    filled = [not all(map(is_blank, row)) for row in frame.itertuples(index=False, name=None)]
    if not any(filled):
        raise InputError(f"The {table} has no rows. Give some.")
    if len(frame.columns) == 1 and (separator := re.search(r"[;\t]", str(frame.columns[0]))):
        raise InputError(
            f"The {table} has only one column. Read its file with sep={separator[0]!r} (in Polars, separator=)."
        )
    used = [] if template is None else template_columns(template, frame)
    matches = {name: _columns_named(frame, name) for name in used}
    spelt = {found[0]: name for name, found in matches.items() if len(found) == 1 and str(found[0]) not in used}
    return frame.loc[filled].rename(columns=spelt)


def template_columns(template: TemplateLike, frame: pd.DataFrame) -> list[str]:
    return Template.of(template).columns(frame.columns)


def column(frame: pd.DataFrame, name: object, keyword: str, table: str = "frame") -> list[Any]:
    """The cells of the one column with this name."""
    cells = frame[column_name(frame, name, keyword, table)]
    if keyword == "answers" and class_names(cells) and cells.isna().all():
        raise InputError(
            f"No row of the {table} has a label in {name}. A test split often hides them as -1: use another split."
        )
    return list(cells.array)


def predictions(frame: pd.DataFrame, name: object, answers: object) -> list[Any]:
    """The cells of a column of them, as the answers spell them: a `ClassLabel`'s name for its number, 1 for True."""
    labels, cells = frame[column_name(frame, answers, "answers")], column(frame, name, "predictions")
    spelt: dict[object, Any] = dict(enumerate(class_names(labels) or ()))
    if not spelt and _are_binary(labels) and _are_binary(cells):
        kind = bool if all(isinstance(each, (bool, np.bool_)) for each in labels.dropna()) else int
        spelt = {0: kind(0), 1: kind(1)}
    return [spelt.get(cell, cell) if isinstance(cell, _NUMBER) else cell for cell in cells]


def _are_binary(cells: Iterable[object]) -> bool:
    return all(is_missing(cell) or (isinstance(cell, _NUMBER) and cell in (0, 1)) for cell in cells)


def column_name(frame: pd.DataFrame, name: object, keyword: str, table: str = "frame") -> Any:
    """As the frame spells it."""
    if len(found := _columns_named(frame, name)) != 1:
        typed = name if isinstance(name, (str, int)) else f"this {type(name).__name__}"
        others = [str(each) for each in frame.columns if each != typed]
        hint = did_you_mean(str(typed), others) or f" Its columns are {', '.join(others[:20])[:400]}."
        raise InputError(f"The {table} must have one column called {typed}.{hint} Name the column with {keyword}=.")
    return found[0]


def option_columns(frame: pd.DataFrame, answers: object) -> tuple[list[Any], bool]:
    """The columns that hold a set's options under their usual names, and whether those are vague, as a and b are."""
    taken = _columns_named(frame, answers)
    headers = [name for name in frame.columns if isinstance(name, str) and name not in taken]
    names = {normalized(name): name for name in sorted(headers, reverse=True)}  # so that A comes before a
    if lists := [names[name] for name in _LISTS if name in names]:
        return lists[:1], False
    found: list[tuple[list[Any], bool]] = [([], False)]
    for stem in _STEMS:
        # answer1 and answer2 are more often references, and 0, 1, 2 the headers of a file that had none.
        for marks in _NUMBERINGS[:1] if stem in ("", "answer") else _NUMBERINGS:
            if len(run := list(takewhile(names.__contains__, (f"{stem}{mark}" for mark in marks)))) > 1:
                found.append(([names[name] for name in run], stem in _VAGUE_STEMS and len(run) < 4))
    return max(found, key=lambda each: len(each[0]))


def row_name(frame: pd.DataFrame, at: int) -> str:
    return f"row {frame.index[at : at + 1].tolist()[0]!r}"


def _columns_named(frame: pd.DataFrame, name: object) -> list[Any]:
    return matching(list(frame.columns), name) if isinstance(name, (str, int)) else []
