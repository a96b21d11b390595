"""Answer metrics. Each is `metric(prediction, references)`, and gives a score from 0 to 1.

`references` is one accepted answer or a list of them, as strings or numbers.
"""

from __future__ import annotations

from nbkit.core import checks
from nbkit.core.matching import words
from nbkit.metrics import values, vqa
from nbkit.metrics.letters import letter as _letter
from nbkit.metrics.values import Answer, References

__all__ = ["anls", "contains", "exact_match", "multiple_choice", "relaxed_accuracy", "vqa_accuracy"]


def exact_match(prediction: Answer, references: References) -> float:
    """1 if the prediction is a reference, ignoring case, articles, outer punctuation and how numbers are spelt.

    Args:
        prediction: The answer to score.
        references: One accepted answer or a list of them, as strings or numbers.

    Examples:
        >>> nbkit.metrics.exact_match("The Nile.", "nile"), nbkit.metrics.exact_match("twelve", [12, "a dozen"])
        (1.0, 1.0)
    """
    said, accepted = values.texts(prediction, references)
    return float(any(words.same(said, reference) for reference in accepted))


def contains(prediction: Answer, references: References) -> float:
    """1 if a reference occurs in the prediction as whole words, ignoring what `exact_match` ignores.

    Args:
        prediction: The answer to score.
        references: One accepted answer or a list of them, as strings or numbers.

    Examples:
        >>> nbkit.metrics.contains("It is a cat.", "cat"), nbkit.metrics.contains("It is cattle.", "cat")
        (1.0, 0.0)
    """
    said, accepted = values.texts(prediction, references)
    return float(any(words.occurs(reference, said) for reference in accepted))


def vqa_accuracy(prediction: Answer, references: References) -> float:
    """VQA's accuracy: min(1, matches / 3), averaged over leaving out each reference.

    Args:
        prediction: The answer to score.
        references: The annotators' answers, usually ten. With only one, the score is 1 if it matches.

    Examples:
        >>> nbkit.metrics.vqa_accuracy("red", ["red"] * 2 + ["pink"] * 8)
        0.6
    """
    said, accepted = values.texts(prediction, references)
    total = len(accepted)
    matches = [vqa.normalized(reference) for reference in accepted].count(vqa.normalized(said))
    if total == 1:
        return float(matches)
    return (matches * min(3, matches - 1) + (total - matches) * min(3, matches)) / (3 * total)


def anls(prediction: Answer, references: References) -> float:
    """DocVQA's normalized Levenshtein similarity to the nearest reference, or 0 if that is below 0.5.

    Args:
        prediction: The answer to score.
        references: One accepted answer or a list of them, as strings or numbers.

    Examples:
        >>> round(nbkit.metrics.anls("Londom", "London"), 2), nbkit.metrics.anls("Paris", "London")
        (0.83, 0.0)
    """
    from rapidfuzz.distance import Levenshtein

    said, accepted = values.texts(prediction, references)
    said, *accepted = (" ".join(text.lower().split()) for text in (said, *accepted))
    best = max(Levenshtein.normalized_similarity(said, reference) for reference in accepted)
    return best if best >= 0.5 else 0.0


def relaxed_accuracy(prediction: Answer, references: References) -> float:
    """ChartQA's accuracy as pix2struct scores it: a number within 5% of a reference, or else the same text.

    Args:
        prediction: The answer to score.
        references: One accepted answer or a list of them, as strings or numbers.

    Examples:
        >>> nbkit.metrics.relaxed_accuracy("104", 100), nbkit.metrics.relaxed_accuracy("106", 100)
        (1.0, 0.0)
    """
    said, accepted = values.texts(prediction, references)
    return float(any(_near(said, reference) for reference in accepted))


def multiple_choice(prediction: Answer, references: References) -> float:
    """1 if the prediction chooses a reference's option letter. One that names no letter, or several, scores 0.

    Args:
        prediction: The answer to score.
        references: The right letter, or a list of accepted ones.

    Examples:
        >>> nbkit.metrics.multiple_choice("A is wrong, so the answer is (B).", "B")
        1.0
    """
    said, accepted = values.texts(prediction, references)
    letters = [_letter(reference) for reference in accepted]
    if None in letters:
        checks.refuse("A reference for multiple_choice", "an option letter such as B", accepted[letters.index(None)])
    return float(_letter(said) in letters)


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
