"""The answer key of a multiple-choice set: letters, numbers from 0 or 1, or the options' text.

Which of these readings applies is decided from the whole column, never row by row.
"""

from __future__ import annotations

import re
import reprlib
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nbkit.analysis.evaluate.literals import parsed
from nbkit.analysis.evaluate.options import LETTER_AND_TEXT, Question
from nbkit.analysis.evaluate.tables import is_blank, row_name
from nbkit.core.errors import InputError
from nbkit.core.tables.headers import normalized
from nbkit.metrics.values import as_text

if TYPE_CHECKING:
    import pandas as pd

READINGS = {
    "letters": "option letters",
    "from_0": "numbers from 0",
    "from_1": "numbers from 1",
    "text": "the options' text",
}
_LETTER_OR_NUMBER = re.compile(
    r"(?i:(?:option|choice|answer)[\s_:]*)?[(\[]?\s*(?:([A-Za-z])|(\d{1,2})(?:\.0+)?)\s*[)\].:]{0,2}"
)


def key_text(cell: object) -> str:
    with suppress(InputError):
        return "" if is_blank(cell) else as_text("The answer", cell)
    return str(parsed(cell))


def letter_or_number(key: str) -> str | int | None:
    """The letter or number in a key such as `(b)`, `Option B`, `2.0` or `['B']`."""
    if isinstance(listed := parsed(key), list) and len(listed) == 1:
        key = key_text(listed[0])
    if not (found := _LETTER_OR_NUMBER.fullmatch(unicodedata.normalize("NFKC", key))):
        return None
    return found[1].upper() if found[1] else int(found[2])


class KeyColumn:
    """The option that each key names under each reading. A key that fits none is its row's error, and has no vote."""

    def __init__(self, frame: pd.DataFrame, questions: Sequence[Question], cells: Sequence[Any], table: str) -> None:
        self._frame, self._questions, self._owner = frame, questions, table
        self._keys = list(map(key_text, cells))
        rows = list(zip(questions, self._keys, strict=True))
        self._read = [_readings(question, key) for question, key in rows]
        self._given = [at for at, (question, key) in enumerate(rows) if key and question.options]
        self.fitting = [name for name in READINGS if all(each[name] for each in self._read if any(each.values()))]

    def mostly(self, *readings: str) -> bool:
        """Whether most keys name an option under one of these readings."""
        return 2 * sum(any(each[name] for name in readings) for each in self._read) > len(self._given)

    def unmatched(self) -> dict[int, str]:
        """The keys that name no option, by position."""
        return {at: self._keys[at] for at in self._given if not any(self._read[at].values())}

    def reading(self, other: KeyColumn | None = None) -> str:
        """The one reading that fits every key. Where several do, the keys of an `other` table may settle it."""
        if not self.fitting:
            raise self._mixed()
        unmatched = list(self.unmatched())
        if 2 * len(unmatched) > len(self._given) > len(unmatched):
            raise InputError(
                f"Most answers of the {self._owner} name none of their options, such as {self._example(unmatched[0])}. "
                "Give an option's letter, number or text, or name the right columns with answers= and options=."
            )
        shown = ["letters"] if other and "letters" in other.fitting else other.fitting if other else []
        fitting = [name for name in self.fitting if name in shown] or self.fitting
        for at, each in enumerate(self._read):
            if any(not set(each[fitting[0]]) <= set(each[name]) for name in fitting):
                raise self._ambiguous(at, fitting)
        return fitting[0]

    def description(self, reading: str) -> str:
        used = [(key, each) for key, each in zip(self._keys, self._read, strict=True) if each[reading]]
        labelled = any(key.isdecimal() and not isinstance(letter_or_number(key), str) for key, _ in used)
        if reading == "letters" and labelled:
            return "the options' own labels"
        mixed = reading.startswith("from") and any(each["letters"] for _, each in used)
        return "option letters and " * mixed + READINGS[reading]

    def with_answers(self, reading: str) -> list[Question]:
        return [
            question._replace(answers=each[reading], error=question.error or _problem(question, key, each, reading))
            for question, key, each in zip(self._questions, self._keys, self._read, strict=True)
        ]

    def _ambiguous(self, at: int, readings: Sequence[str]) -> InputError:
        if "letters" in readings:
            readings = [name for name in readings if not name.startswith("from")]
        options, read = self._questions[at].options, self._read[at]
        ways = (f"{read[name][0]} ({reprlib.repr(options[read[name][0]])}) as {READINGS[name]}" for name in readings)
        return InputError(
            f"The answers of the {self._owner} can be read in more than one way: {self._example(at)} is option "
            f"{', but '.join(ways)}. Pass {_as_arguments(readings)}."
        )

    def _mixed(self) -> InputError:
        best = max(READINGS, key=lambda name: sum(bool(each[name]) for each in self._read))
        outlier = next(at for at, each in enumerate(self._read) if any(each.values()) and not each[best])
        rival = next(name for name in READINGS if self._read[outlier][name])
        usual = next(at for at, each in enumerate(self._read) if each[best] and not each[rival])
        return InputError(
            f"The answers of the {self._owner} are of two kinds: {self._example(usual)} fits {READINGS[best]}, but "
            f"{self._example(outlier)} fits {READINGS[rival]}. Correct one kind, or pass "
            f"{_as_arguments([best, rival])} to leave out the rows that do not fit."
        )

    def _example(self, at: int) -> str:
        return f"{reprlib.repr(self._keys[at])} in {row_name(self._frame, at)}"


def _readings(question: Question, key: str) -> dict[str, tuple[str, ...]]:
    """A column of numbers may hold letters too, as ARC's does."""
    letters, marked = tuple(question.options), letter_or_number(key)
    lettered: tuple[str, ...] = ()
    header = name if len(name := normalized(key)) > 1 and not name.isdecimal() else ""
    if own := question.labels.get("" if marked is None else normalized(marked)) or question.labels.get(header):
        lettered = (own,)
    elif marked in letters:
        lettered = (str(marked),)
    elif (both := LETTER_AND_TEXT.fullmatch(key)) and both[1].upper() in question.with_text(both[2]):
        lettered = (both[1].upper(),)
    number = marked if isinstance(marked, int) else len(letters) + 1
    return {
        "letters": lettered,
        "from_0": lettered or letters[number : number + 1],
        "from_1": lettered or letters[max(0, number - 1) : number],
        "text": question.with_text(key) if key else (),
    }


def _problem(question: Question, key: str, read: dict[str, tuple[str, ...]], reading: str) -> str | None:
    if read[reading]:
        return None
    if not key:
        return 'The answer is missing. If it was "None" or "NA", read with keep_default_na=False.'
    count = len(question.options)
    wanted = {
        "letters": f"a letter from A to {max(question.options)}",
        "from_0": f"an index from 0 to {count - 1}",
        "from_1": f"a number from 1 to {count}",
        "text": "an option's text",
    }
    return f"The answer must be {wanted[reading]}, not {reprlib.repr(key)}."


def _as_arguments(readings: Sequence[str]) -> str:
    return " or ".join(f'answers_as="{name}"' for name in readings)
