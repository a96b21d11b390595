"""Reading the options of multiple-choice rows."""

from __future__ import annotations

import re
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, NamedTuple

from nbkit.analysis.evaluate.literals import parsed
from nbkit.analysis.evaluate.tables import column, is_blank, row_name
from nbkit.core.errors import InputError
from nbkit.core.matching import words
from nbkit.core.matching.numbers import same_amount
from nbkit.core.tables.headers import normalized
from nbkit.metrics.letters import letter
from nbkit.metrics.values import as_text, is_missing

if TYPE_CHECKING:
    import pandas as pd

LETTER_AND_TEXT = re.compile(r"[(\[]?([A-Za-z])(?:[)\]]\.?\s*|[.:]\s+| - )(\S.*)", re.DOTALL)
_RECORDS = (("label", "text"), ("key", "value"))
YES_OR_NO = {"true": "yes", "false": "no"}


class Question(NamedTuple):
    """`options` are by letter, and `answers` are letters. With an `error`, the row cannot be scored.

    `labels` has the letter for each name that the table itself gives an option.
    """

    options: dict[str, str]
    labels: Mapping[str, str] = {}
    answers: tuple[str, ...] = ()
    error: str | None = None

    def with_text(self, text: str) -> tuple[str, ...]:
        """The options that have this text, or that pandas or a typist would turn into it."""
        for alike in (str.__eq__, _same_but_for_case, same_amount, _same_boolean):
            if found := tuple(key for key, option in self.options.items() if alike(text, option)):
                return found
        return ()

    def meant_by(self, output: str) -> str | None:
        """The option that a model's answer names, by its letter or by its text alone."""
        if (named := letter(output)) in self.options and len(normalized(output)) == 1:
            return named
        if not (found := self.with_text(output.strip())):
            found = tuple(key for key, option in self.options.items() if words.same(output, option))
        if len({self.options[key] for key in found}) == 1:
            return next((key for key in found if key in self.answers), found[0])
        return named


def read_options(frame: pd.DataFrame, names: Sequence[Any], table: str) -> list[Question]:
    """`names` is one column of lists, or a column for each option. An option that is NaN keeps its place."""
    columns = [column(frame, name, "options", table) for name in names]
    if len(names) == 1:
        return _strip_letters([_question(*_listed(cell)) for cell in columns[0]])
    headers = ["" if normalized(name).isdecimal() else name for name in names]
    rows = ([] if all(map(is_blank, row)) else row for row in zip(*columns, strict=True))
    return _strip_letters([_question(["?" if _is_nan(cell) else cell for cell in row], headers) for row in rows])


def refuse_nan_options(frame: pd.DataFrame, names: Sequence[Any], table: str) -> None:
    """pandas reads an empty cell and the word None alike, so NaN may or may not have been an option."""
    rows: list[Any] = list(zip(*(column(frame, name, "options", table) for name in names), strict=True))
    if len(names) == 1:  # lists may have been made from such columns
        rows = [options if isinstance(options := _listed(cell)[0], list) else [] for (cell,) in rows]
    places = [(at, place) for at, row in enumerate(rows) for place, cell in enumerate(row) if _is_nan(cell)]
    if not (lost := [(at, place) for at, place in places if not all(map(is_blank, rows[at]))]):
        return
    option, cure = "An option", "leave NaN out of their lists"
    if len(names) > 1:
        blanks = {names[place]: "" for place in sorted({place for _, place in lost})}
        option, cure = f"Option {names[lost[0][1]]}", f"pass {table}.astype(object).fillna({blanks!r})"
    raise InputError(
        f"{option} is missing in {row_name(frame, lost[0][0])} of the {table}. pandas reads None, NA and null as "
        f"missing: read the file with keep_default_na=False. If some rows have fewer options, {cure}."
    )


def _is_nan(cell: object) -> bool:
    return cell is not None and is_missing(cell)


def _listed(cell: object) -> tuple[Any, Any]:
    """A cell's options and their labels, from a list, or from dicts such as ARC's and MedQA's."""
    value: Any = parsed(cell)
    for label, text in _RECORDS:
        if isinstance(value, Mapping) and text in value:
            return parsed(value[text]), parsed(value.get(label, []))
        if isinstance(value, list) and value and all(isinstance(each, Mapping) and text in each for each in value):
            return [each[text] for each in value], [each.get(label, "") for each in value]
    if isinstance(value, Mapping) and all(len(normalized(key)) == 1 for key in value):
        labels = sorted(value, key=normalized)
        return [value[label] for label in labels], labels
    return value, []


def _question(options: object, labels: object) -> Question:
    listed = list(options) if isinstance(options, list) else []
    while listed and is_blank(listed[-1]):
        listed.pop()
    if not 2 <= len(listed) <= len(ascii_uppercase):
        cure = " Split it first, as with .str.split('|')." if isinstance(options, str) else ""
        return Question({}, error=f"The options must be a list of 2 to 26, not {reprlib.repr(options)}.{cure}")
    if any(map(is_blank, listed)):
        return Question({}, error='An option is missing. If it was "None" or "NA", read with keep_default_na=False.')
    try:
        texts = {key: as_text("An option", each) for key, each in zip(ascii_uppercase, listed, strict=False)}
    except InputError as error:
        return Question({}, error=str(error))
    names = map(normalized, labels if isinstance(labels, list) else [])
    return Question(texts, {name: key for name, key in zip(names, texts, strict=False) if name})


def _strip_letters(questions: list[Question]) -> list[Question]:
    """Remove a leading "A. ", but only if every option of every row has its own letter: `C. elegans` may by chance."""
    bare = []
    for question in questions:
        options = {}
        for key, text in question.options.items():
            if not (found := LETTER_AND_TEXT.fullmatch(text)) or found[1].upper() != key:
                return questions
            options[key] = found[2]
        bare.append(question._replace(options=options))
    return bare


def _same_but_for_case(text: str, option: str) -> bool:
    first, second = (unicodedata.normalize("NFC", each).casefold().removesuffix(".").split() for each in (text, option))
    return first == second


def _same_boolean(text: str, option: str) -> bool:
    return YES_OR_NO.get(text.casefold()) == option.casefold()
