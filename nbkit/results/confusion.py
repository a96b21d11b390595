"""Which class was answered for which."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbkit.core.errors import InputError
from nbkit.core.identity import ModelInfo
from nbkit.core.matching import words
from nbkit.results.baselines import METRICS, Baselines
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd

OTHER, FAILED = "(other)", "(failed)"
MOST_CLASSES = 200
_MOST_STRAYS, _STRAY_CHARS = 5, 24
_RIGHT = 0.5


class Classified(NamedTuple):
    """For each row, its place in `classes` and its answer's in `answers`, which begin with the classes; or -1."""

    classes: list[str]
    answers: list[str]
    expected: Any
    answered: Any


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Confusion(Result, format="confusion"):
    """Which class was answered for which, over an evaluation's scored rows. `Evaluation.confusion` returns it.

    Attributes:
        matrix: A DataFrame of counts, with a row for each expected class and a column for each answer. Answers that
            are no class come last, under `(other)` if there are many kinds, and rows that failed under `(failed)`.
            With `by`, the index is the group and the class.
        model: The `ModelInfo` of the model that ran, or `None`.

    Examples:
        >>> frame = pd.DataFrame({"answer": ["cat", "cat", "dog"], "output": ["Cat.", "dog", "dog"]})
        >>> nbkit.grade(frame).confusion().matrix.values.tolist()
        [[1, 1], [0, 1]]
    """

    matrix: pd.DataFrame
    model: ModelInfo | None = None

    @property
    def macro_f1(self) -> float:
        """The mean of the expected classes' F1, over all groups together.

        Examples:
            >>> frame = pd.DataFrame({"answer": ["cat", "cat", "dog"], "output": ["Cat.", "dog", "dog"]})
            >>> round(nbkit.grade(frame).confusion().macro_f1, 2)
            0.67
        """
        return float(class_figures(pooled(self))["f1"].mean())

    def to_frame(self) -> pd.DataFrame:
        """Each class's figures, as a DataFrame on the index of `matrix`.

        Returns:
            The columns `precision`, `recall`, `f1`, `rows` (that expect the class) and `answered` (that gave it).
            Precision is missing for a class that was never answered, and recall for one that a group never expects.

        Examples:
            >>> frame = pd.DataFrame({"answer": ["cat", "cat", "dog"], "output": ["Cat.", "dog", "dog"]})
            >>> nbkit.grade(frame).confusion().to_frame()[["precision", "recall"]].values.tolist()
            [[1.0, 0.5], [0.5, 1.0]]
        """
        return class_figures(self.matrix)

    def _check(self) -> None:
        counts, names = self.matrix.to_numpy(), list(self.matrix.columns)
        if counts.dtype.kind not in "iu" or (counts < 0).any() or not counts.any():
            raise ValueError("its matrix does not hold counts")
        expected = list(self.matrix.index.get_level_values(-1))
        classes = names[: len(set(expected))]
        if expected != classes * (len(expected) // len(classes)) or not all(isinstance(each, str) for each in names):
            raise ValueError("the rows and the columns of its matrix do not fit")

    def __repr__(self) -> str:
        whole = pooled(self)
        return f"Confusion(classes={len(whole)}, rows={whole.to_numpy().sum()}, macro_f1={self.macro_f1:.3f})"


def counted(rows: Classified, groups: tuple[pd.Index[Any], list[Any]] | None, model: ModelInfo | None) -> Confusion:
    """`groups` are labels, and the positions of each one's rows."""
    import pandas as pd

    width, cells = len(rows.answers), rows.expected * len(rows.answers) + rows.answered
    index: pd.Index[Any] = pd.Index(rows.classes, name="expected")
    parts = [cells] if groups is None else [cells[each] for each in groups[1]]
    counts = np.concatenate([np.bincount(part[part >= 0], minlength=len(index) * width) for part in parts])
    index = index if groups is None else pd.MultiIndex.from_product([groups[0], index])
    matrix = pd.DataFrame(counts.reshape(-1, width), index, pd.Index(rows.answers, name="answered"))
    return Confusion(matrix=matrix, model=model)


def pooled(confusion: Confusion) -> pd.DataFrame:
    """The matrix of all groups together."""
    return confusion.matrix.groupby(level=-1, sort=False).sum()


def class_figures(matrix: pd.DataFrame) -> pd.DataFrame:
    import pandas as pd

    classes = matrix.index.get_level_values(-1).nunique()
    counts = matrix.to_numpy().reshape(-1, classes, matrix.shape[1])
    right = counts.diagonal(axis1=1, axis2=2).ravel()
    expected, answered = counts.sum(axis=2).ravel(), counts.sum(axis=1)[:, :classes].ravel()
    with np.errstate(invalid="ignore"):
        shares = {"precision": right / answered, "recall": right / expected, "f1": 2 * right / (expected + answered)}
    return pd.DataFrame({**shares, "rows": expected, "answered": answered}, matrix.index)


def classified(rows: pd.DataFrame, known: Baselines, letters: Sequence[str | None] | None) -> Classified:
    """An answer that the metric accepted is on the diagonal, and no other is, so the matrix agrees with the score."""
    scores = rows["score"].to_numpy(float)
    if not len(scored := np.flatnonzero(~np.isnan(scores))):
        raise InputError("No row was scored, so there is nothing to count. See the error column of to_frame().")
    classes = _Classes(known, np.unique(known.codes[scored]).tolist())
    outputs: Sequence[Any] = rows["output"].tolist() if letters is None else letters
    pairs: list[tuple[str, str]] = []
    for at, fails in zip(scored.tolist(), rows["error"].notna().to_numpy()[scored], strict=True):
        said = outputs[at] if isinstance(outputs[at], str) else ""
        expected, accepted = classes.of_list[known.codes[at]]
        named = classes.named_by(said)
        if scores[at] >= _RIGHT:
            pairs.append((named, named) if named is not None and named in accepted else (expected, expected))
        else:
            pairs.append(
                (expected, FAILED if fails else OTHER if named == expected else named or said.strip() or OTHER)
            )
    names = classes.names
    strays = sorted({answer for _, answer in pairs} - {*names, OTHER, FAILED})
    if len(strays) > _MOST_STRAYS or any(len(each) > _STRAY_CHARS for each in strays):
        merged = set(strays)
        strays, pairs = [], [(expected, OTHER if answer in merged else answer) for expected, answer in pairs]
    answers = [*names, *strays, *sorted({OTHER, FAILED} & {answer for _, answer in pairs} - {*names}, reverse=True)]
    places, numbered = {name: at for at, name in enumerate(answers)}, np.full((len(rows), 2), -1)
    numbered[scored] = [(places[expected], places[answer]) for expected, answer in pairs]
    return Classified(names, answers, numbered[:, 0], numbered[:, 1])


class _Classes:
    """A row's class is its commonest reference, or else its first. Spellings that match each other are one class."""

    def __init__(self, known: Baselines, codes: list[int]) -> None:
        self._metric = known.metric or METRICS["contains"]
        fold = self._fold = cache(words.normalized if known.metric else str.strip)
        lists = {code: list(map(str, known.lists[code])) for code in codes}
        firsts = {code: max(texts, key=texts.count) for code, texts in lists.items()}
        rows, spellings = np.bincount(known.codes), Counter[str]()
        for code, text in firsts.items():
            spellings[text] += rows[code]
        self._by_key: dict[str, str] = {}
        for text in sorted(spellings, key=lambda each: (-spellings[each], each)):
            self._by_key.setdefault(fold(text), text)
            if len(self._by_key) > MOST_CLASSES:
                raise InputError(
                    f"The references are of over {MOST_CLASSES} kinds, which is too many to be classes. "
                    "To see what went wrong with open answers, use mistakes()."
                )
        self.names = sorted(self._by_key.values(), key=_natural)
        self.of_list = {
            code: (self._by_key[fold(firsts[code])], {self._by_key.get(fold(text)) for text in texts} - {None})
            for code, texts in lists.items()
        }
        aliases: dict[str, set[str]] = {}
        for code, texts in lists.items():
            for text in texts:
                aliases.setdefault(fold(text), set()).add(self.of_list[code][0])
        self._by_key = {key: min(names) for key, names in aliases.items() if len(names) == 1} | self._by_key
        self.named_by = cache(self._named_by)

    def _named_by(self, answer: str) -> str | None:
        if found := self._by_key.get(self._fold(answer)):
            return found
        matches = [name for name in self.names if self._metric(answer, [name]) >= _RIGHT]
        return matches[0] if len(matches) == 1 else None


def _natural(name: str) -> tuple[float, str]:
    """So that 2 comes before 10."""
    return (float(name), "") if name.removeprefix("-").replace(".", "", 1).isdecimal() else (np.inf, name.casefold())
