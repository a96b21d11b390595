"""Answer metrics. Each is `metric(prediction, references)`, and gives a score from 0 to 1.

`references` is one accepted answer or a list of them, as strings or numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbkit.core import checks
from nbkit.core.errors import InputError, did_you_mean
from nbkit.metrics import _values, _vqa, _words
from nbkit.metrics._letters import letter as _letter
from nbkit.metrics._values import Answer, References

__all__ = ["anls", "contains", "exact_match", "multiple_choice", "relaxed_accuracy", "vqa_accuracy"]


def exact_match(prediction: Answer, references: References) -> float:
    """1 if the prediction is a reference, ignoring case, articles, outer punctuation and how numbers are spelt."""
    said, accepted = _values.texts(prediction, references)
    return float(any(_words.same(said, reference) for reference in accepted))


def contains(prediction: Answer, references: References) -> float:
    """1 if a reference occurs in the prediction as whole words, ignoring what `exact_match` ignores."""
    said, accepted = _values.texts(prediction, references)
    return float(any(_words.occurs(reference, said) for reference in accepted))


def vqa_accuracy(prediction: Answer, references: References) -> float:
    """VQA's accuracy: min(1, matches / 3), averaged over leaving out each reference. One reference must match."""
    said, accepted = _values.texts(prediction, references)
    total = len(accepted)
    matches = [_vqa.normalized(reference) for reference in accepted].count(_vqa.normalized(said))
    if total == 1:
        return float(matches)
    return (matches * min(3, matches - 1) + (total - matches) * min(3, matches)) / (3 * total)


def anls(prediction: Answer, references: References) -> float:
    """DocVQA's normalized Levenshtein similarity to the nearest reference, or 0 if that is below 0.5."""
    from rapidfuzz.distance import Levenshtein

    said, accepted = _values.texts(prediction, references)
    said, *accepted = (" ".join(text.lower().split()) for text in (said, *accepted))
    best = max(Levenshtein.normalized_similarity(said, reference) for reference in accepted)
    return best if best >= 0.5 else 0.0


def relaxed_accuracy(prediction: Answer, references: References) -> float:
    """ChartQA's accuracy as pix2struct scores it: a number within 5% of a reference, or else the same text."""
    said, accepted = _values.texts(prediction, references)
    return float(any(_near(said, reference) for reference in accepted))


def multiple_choice(prediction: Answer, references: References) -> float:
    """1 if the option letter that the prediction means is a reference's. Naming no one letter scores 0."""
    said, accepted = _values.texts(prediction, references)
    letters = [_letter(reference) for reference in accepted]
    if None in letters:
        checks.refuse("A reference for multiple_choice", "an option letter such as B", accepted[letters.index(None)])
    return float(_letter(said) in letters)


def _named(metric: object) -> Callable[[Any, Any], float]:
    """The metric with this name; a function stands for itself."""
    if callable(metric):
        return metric
    if not isinstance(metric, str):
        checks.refuse("metric", "a metric's name, or a function of a prediction and its references", metric)
    if metric not in __all__:
        hint = did_you_mean(metric, __all__) or f" The metrics are {', '.join(__all__)}."
        raise InputError(f"There is no metric called {metric}.{hint}")
    found: Callable[[Any, Any], float] = globals()[metric]
    return found


def _near(said: str, reference: str) -> bool:
    number, target = _number(said), _number(reference)
    if number is None or not target:  # nothing is within 5% of zero, so pix2struct compares a zero as text
        return said.lower() == reference.lower()
    return abs(number - target) / abs(target) <= 0.05


def _number(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
