"""The accepted answers to open questions, as data sets and CSV files hold them."""

from __future__ import annotations

import datetime
import numbers
import re
import reprlib
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit import metrics
from nbkit.analysis.evaluate import keys
from nbkit.analysis.evaluate.grading import Key, Metric, is_built_in
from nbkit.analysis.evaluate.literals import parsed
from nbkit.analysis.evaluate.options import YES_OR_NO
from nbkit.analysis.evaluate.tables import is_blank, row_name
from nbkit.core.errors import InputError
from nbkit.core.matching.numbers import CURRENCY, amount
from nbkit.metrics.values import as_text, listed

if TYPE_CHECKING:
    import pandas as pd

READINGS = ("text", "lists", "decimal_comma")
_PLAIN = (str, numbers.Number, np.bool_, datetime.date)
_FIELDS = (("text",), ("answer",), ("value", "aliases"))  # SQuAD's, VQA's and TriviaQA's
_COMMA_NUMBER = re.compile(rf"[-+−]?[{CURRENCY}]? ?(?:\d{{1,3}}(?:[.\s]\d{{3}})+|\d+)(,\d+)?\s?[%{CURRENCY}]?")
_ACCOUNTING_NEGATIVE = re.compile(r"\((.+)\)|(.*\d)-")
_SHEET_ERRORS = ("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
_GSM8K_RESULT = re.compile(r"#### *(\S.*)\Z")
_MISSING = 'There is no reference to score against. If it was "None" or "NA", read with keep_default_na=False.'


def read_references(
    frame: pd.DataFrame, cells: Sequence[Any], metric: Metric, reading: str | None
) -> tuple[list[Key], str]:
    """Each row's references, and how the column was read, in words. Strings and numbers become text."""
    ways = []
    written: dict[int, str] = {}
    if metric is metrics.multiple_choice:
        cells, way = _as_letters(frame, cells, reading)
        ways.append(way)
    if reading != "text":
        values = _unpacked(frame, cells, metric, reading)
        if written := {at: cell for at, cell in enumerate(cells) if isinstance(cell, str) and values[at] is not cell}:
            ways.append("lists of accepted answers")
        cells = values
    found = [_key(cell, metric, reading) for cell in cells]
    if reading is None and metric is not metrics.multiple_choice:
        found = [key._replace(written=written.get(at, "")) for at, key in enumerate(found)]
    if reading == "decimal_comma" or (reading != "text" and is_built_in(metric)):
        texts = {text: at for at, key in reversed(list(enumerate(found))) for text in key.references}
        spellings, way = _spellings(frame, texts, metric, reading)
        for at, key in enumerate(found):
            if reading is None and len(key.references) == 1 and key.references[0] in spellings:
                found[at] = key._replace(written=key.written or key.references[0])
            key.references[:] = [new for old in key.references for new in spellings.get(old, [old])]
        ways.append(way)
    return found, ", and ".join(filter(None, ways)) or "text"


def _as_letters(frame: pd.DataFrame, cells: Sequence[Any], reading: str | None) -> tuple[list[Any], str]:
    """Without the options, only the caller can say whether numbers count from 0 or from 1."""
    first, lettered = {"from_0": 0, "from_1": 1}.get(reading or ""), list(cells)
    for at, cell in enumerate(cells):
        if isinstance(mark := keys.letter_or_number(keys.key_text(cell)), int):
            if first is None:
                raise InputError(
                    f"The answer in {row_name(frame, at)} is {mark}, and not an option letter. "
                    'Pass answers_as="from_0" or answers_as="from_1", or name the options\' columns with options=.'
                )
            mark = ascii_uppercase[mark - first] if 0 <= mark - first < len(ascii_uppercase) else None
        lettered[at] = mark or cell
    return lettered, keys.READINGS["letters" if first is None else str(reading)]


def _unpacked(frame: pd.DataFrame, cells: Sequence[Any], metric: Metric, reading: str | None) -> list[Any]:
    """A caller's metric gets a dict as it is. A list of numbers may be the answer, and not a list of answers."""
    values = []
    for cell in cells:
        value = _fields(parsed(cell)) if is_built_in(metric) else parsed(cell)
        flat = isinstance(value, list) and all(each is None or isinstance(each, _PLAIN) for each in value)
        values.append(value if flat else cell)
    written = {at: value for at, value in enumerate(values) if isinstance(value, list) and isinstance(cells[at], str)}
    if reading is None and not any(isinstance(each, str) for value in written.values() for each in value):
        for at in (at for at, value in written.items() if len(set(value)) > 1):
            raise InputError(
                f"The answer {reprlib.repr(cells[at])} in {row_name(frame, at)} may be one answer, or a list of "
                'accepted ones. Pass answers_as="text" or answers_as="lists".'
            )
    return values


def _fields(value: object) -> object:
    if isinstance(value, list) and any(isinstance(each, Mapping) for each in value):
        return [one for each in value for one in _as_list(_fields(each))]
    for names in _FIELDS:
        if isinstance(value, Mapping) and all(name in value for name in names):
            return [each for name in names for each in _as_list(value[name])]
    return value


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple, np.ndarray)) else [value]


def _key(cell: object, metric: Metric, reading: str | None) -> Key:
    if is_blank(cell):
        return Key([], _MISSING)
    if isinstance(cell, str) and cell in _SHEET_ERRORS and reading != "text":
        return Key([], f'The reference is a spreadsheet\'s error, {cell}. Correct it, or pass answers_as="text".')
    try:
        references = [as_text("A reference", each) if isinstance(each, _PLAIN) else each for each in listed(cell)]
        if is_built_in(metric):
            metric("", references)
    except InputError as error:
        return Key([], str(error))
    return Key(references)


def _spellings(
    frame: pd.DataFrame, texts: Mapping[str, int], metric: Metric, reading: str | None
) -> tuple[dict[str, list[str]], str]:
    """Replacements for references that the column shows are not meant literally, and a description of that."""
    if reading == "decimal_comma":
        return {text: _with_point(text, metric) for text in texts}, "numbers with decimal commas"
    results = {text: _GSM8K_RESULT.search(text.rpartition("\n")[2]) for text in texts}
    if texts and all(results.values()):
        return {text: [found[1]] for text, found in results.items() if found}, "what follows ####"
    if metric is metrics.exact_match and texts and all(text.casefold() in YES_OR_NO for text in texts):
        return {text: [text, YES_OR_NO[text.casefold()]] for text in texts}, "true or false, which yes and no match"
    if metric not in (metrics.exact_match, metrics.contains, metrics.relaxed_accuracy):
        return {}, ""
    if commas := [(at, text) for text, at in texts.items() if _has_decimal_comma(text)]:
        at, text = min(commas)
        raise InputError(
            f"The comma of the answer {reprlib.repr(text)} in {row_name(frame, at)} may be a decimal comma. "
            'Pass answers_as="decimal_comma" if so, or else answers_as="text".'
        )
    amounts = {text: number for text in texts if (number := amount(text)) and number.unit != "%"}
    accounting = {
        text: amount(f"-{found[1] or found[2]}") for text in texts if (found := _ACCOUNTING_NEGATIVE.fullmatch(text))
    }
    negatives = {text: number for text, number in accounting.items() if number and amounts}
    ways = ["commas that group thousands"] * any("," in text for text in amounts)
    ways += [f"{text} for {number.digits}" for text, number in negatives.items()][:1]
    spellings = {text: [number.digits + "%" * (number.unit == "%")] for text, number in negatives.items()}
    if metric is metrics.relaxed_accuracy:  # which, as published, takes 1,200 for a word
        spellings |= {text: list(dict.fromkeys([text, number.digits])) for text, number in amounts.items()}
    return spellings, f"text and numbers, with {' and '.join(ways)}" if ways else ""


def _has_decimal_comma(text: str) -> bool:
    return "," in text and bool(_COMMA_NUMBER.fullmatch(text)) and not amount(text)


def _with_point(text: str, metric: Metric) -> list[str]:
    """The model may write a comma too, so that spelling stays, unless it would read as thousands."""
    if not _COMMA_NUMBER.fullmatch(text):
        return [text]
    pointed = text.replace(".", "").replace(",", ".")
    if metric is metrics.vqa_accuracy or not (number := amount(pointed)):  # VQA counts its references
        return [pointed]
    shortest = number.digits.replace(".", ",") + "%" * (number.unit == "%")
    return list(dict.fromkeys([pointed, *filter(_has_decimal_comma, (text, shortest))]))
