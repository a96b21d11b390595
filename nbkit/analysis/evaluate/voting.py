"""What a row's samples vote on: the answer in each reply, found without looking at which one is right."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from nbkit import metrics
from nbkit.analysis.evaluate.grading import is_built_in
from nbkit.analysis.evaluate.ground_truth import GroundTruth
from nbkit.core.matching import numbers, words
from nbkit.metrics.letters import letter
from nbkit.models.mapping.voting import VoteKey

_NUMBER = re.compile(r"(?:(?<![\w)%])-)?(?<![a-z\d.])\d+(?:\.\d+)?(?:/\d+)?")


def vote_key(truth: GroundTruth, settings: Mapping[str, Any]) -> tuple[VoteKey | None, str]:
    """The key, or `None` for whole answers and for the caller's own; and what it stands for, in words."""
    if (own := settings.get("vote_on")) is not None:
        return None, f"the field {own}" if isinstance(own, str) else "what vote_on gives"
    if truth.metric is metrics.multiple_choice:
        return lambda at, text: letter(truth.prediction(at, text)), "the option that each names"
    searches = truth.metric is metrics.contains or not is_built_in(truth.metric)
    prose = settings.get("choices") is None and settings.get("schema") is None
    if searches and prose and all(_is_number(each) for key in truth.keys for each in key.references):
        return lambda _, text: last_number(text), "the last number in each"
    return None, "their whole answers"


def last_number(text: str) -> str | None:
    """In its shortest spelling. A number in words counts only where there is none in digits."""
    found = _NUMBER.findall(numbers.tidied(text.lower().replace("−", "-"))) or _NUMBER.findall(words.normalized(text))
    return found[-1] if found else None


def _is_number(reference: object) -> bool:
    """A caller's metric gets GSM8K's worked answers whole."""
    return isinstance(reference, str) and numbers.amount(reference.rpartition("####")[2].strip()) is not None
