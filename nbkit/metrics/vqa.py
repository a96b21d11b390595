"""How the VQA challenge's scorer normalizes an answer. Its oddities are kept, so that scores compare."""

from __future__ import annotations

import re

from nbkit.core.matching.words import SMALL_NUMBERS

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = {"none": "0", **{word: str(value) for value, word in enumerate(SMALL_NUMBERS[:11])}}
# The contractions that the scorer knows, by ending. It accepts each with one apostrophe left out.
_STEMS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it somebody someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'re": "there they what why you",
    "'s": "he how somebody someone that there what when where who why",
    "": "ma'am o'clock 'ow's'at 'twas y'all",
}
_RESTORED = {
    word[:at] + word[at + 1 :]: word
    for word in (stem + ending for ending, stems in _STEMS.items() for stem in stems.split())
    for at, character in enumerate(word)
    if character == "'"
}


def normalized(answer: str) -> str:
    answer = answer.replace("\n", " ").replace("\t", " ")
    grouped_digits = re.search(r"\d,\d", answer)
    marks = {mark: "" if grouped_digits or f"{mark} " in answer or f" {mark}" in answer else " " for mark in _MARKS}
    words = re.sub(r"\.(?!\d)", "", answer.translate(str.maketrans(marks))).lower().split()
    # The scorer would leave nothing of the answer "A", which an empty prediction would then match.
    words = [word for word in words if word not in ("a", "an", "the")] or words
    return " ".join(_NUMBERS.get(word) or _RESTORED.get(word, word) for word in words) or answer
