"""The score of always giving the commonest reference.

A result keeps no function. One of nbkit's metrics is found again by its name, so any rows can be scored later. The
caller's own is asked when the answers are graded, and what it said is kept.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from nbkit.core.matching import words

Metric: TypeAlias = Callable[[Any, Any], float]
Guesses: TypeAlias = Mapping[str, list[float | None]]
"""For an answer, its score against each distinct list of references, in the order of their first rows."""

METRICS: dict[str, Metric] = {}
"""By name. `nbkit.metrics.lookup` fills it."""
_MOST_SPELLINGS = 1000


def distinct_references(references: Iterable[Sequence[Any]]) -> tuple[Any, list[Sequence[Any]]]:
    """For each row the number of its list of references, and those lists."""
    numbers: dict[object, int] = {}
    lists: list[Sequence[Any]] = []
    codes = []
    for each in references:
        try:
            code = numbers.setdefault(tuple(each), len(numbers))
        except TypeError:  # the caller's metric may take dicts
            code = numbers.setdefault(repr(each), len(numbers))
        if code == len(lists):
            lists.append(each)
        codes.append(code)
    return np.array(codes, int), lists


class Baselines:
    """Of any of an evaluation's rows. `metric` is `None` where it was the caller's own."""

    def __init__(self, references: Iterable[Sequence[Any]], metric: str, guesses: Guesses | None) -> None:
        self.codes, self.lists = distinct_references(references)
        self.metric = METRICS.get(metric) if guesses is None else None
        self._guesses = guesses or {}

    def on(self, rows: Any) -> tuple[str | None, float | None]:
        """The commonest reference of the rows at these positions, and its mean score there."""
        if (guess := self.commonest(rows)) is None:
            return None, None
        codes, counts = np.unique(self.codes[rows], return_counts=True)
        if self.metric:
            scores = [_attempt(self.metric, guess, self.lists[code]) for code in codes]
        else:
            scores = [self._guesses[guess][code] if guess in self._guesses else None for code in codes]
        return guess, None if None in scores else float(np.array(scores) @ counts / len(rows))

    def commonest(self, rows: Any) -> str | None:
        """The text that most rows accept. nbkit's metrics take `Yes` and `yes.` alike, so those count together."""
        codes, counts = np.unique(self.codes[rows], return_counts=True)
        weighted = [(self.lists[code], count) for code, count in zip(codes.tolist(), counts.tolist(), strict=True)]
        # VQA repeats a reference for each annotator who gave it, and the repeats count.
        repeats = self.metric is METRICS.get("vqa_accuracy")
        spellings: Counter[str] = Counter()
        for references, count in weighted:
            texts = [each for each in references if isinstance(each, str)]
            for text in texts if repeats else set(texts):
                spellings[text] += count
        ranked = sorted(spellings, key=lambda text: (-spellings[text], text))[:_MOST_SPELLINGS]
        if not (ranked and self.metric):
            return next(iter(ranked), None)
        folded = {text: words.normalized(text) for text in ranked}
        totals: Counter[str] = Counter()
        for references, count in weighted:
            keys = [folded[each] for each in references if isinstance(each, str) and each in folded]
            for key in keys if repeats else set(keys):
                totals[key] += count
        return max(ranked, key=lambda text: totals[folded[text]])


def guesses(references: Iterable[Sequence[Any]], scored: Any, metric: Metric, groups: Iterable[Any] = ()) -> Guesses:
    """Ask the caller's metric about the commonest reference of the `scored` rows, and of each of `groups`.

    If the references are so few that it takes no more calls than there are rows, it is asked about them all, which
    serves any later grouping.
    """
    known = Baselines(references, "", {})
    texts = {each for references in known.lists for each in references if isinstance(each, str)}
    wanted: dict[str | None, set[int]] = {}
    for rows in (np.flatnonzero(scored), *(each[scored[each]] for each in groups)):
        wanted.setdefault(known.commonest(rows), set()).update(known.codes[rows].tolist())
    if len(texts) * len(known.lists) <= len(known.codes):
        wanted = {text: set(known.codes[scored].tolist()) for text in sorted(texts)}
    return {
        guess: [_attempt(metric, guess, each) if code in codes else None for code, each in enumerate(known.lists)]
        for guess, codes in wanted.items()
        if guess is not None
    }


def _attempt(metric: Metric, guess: str, references: Sequence[Any]) -> float | None:
    try:
        score = float(metric(guess, list(references)))
    except Exception:  # the caller's metric may take only answers of some form, such as JSON
        return None
    return min(1.0, max(0.0, score)) if math.isfinite(score) and -1e-9 <= score <= 1 + 1e-9 else None
