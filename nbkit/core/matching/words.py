"""What `exact_match` and `contains` ignore. Signs that change a meaning, as in -5, .5, 5% and C++, are kept."""

from __future__ import annotations

import re
import unicodedata

from nbkit.core.matching import numbers

SMALL_NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_VALUES = dict(zip((*SMALL_NUMBERS, *_TENS), (*range(20), *range(20, 100, 10)), strict=True))

_DIGIT = "|".join(SMALL_NUMBERS[1:10])
_TO_99 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{_DIGIT})\b)?|{'|'.join(SMALL_NUMBERS)})\b"
_TO_999 = rf"{_TO_99}(?: hundred\b(?: (?:and )?{_TO_99})?)?"
_SPELT = re.compile(rf"\b{_TO_999}(?: thousand\b(?: (?:and )?{_TO_999})?)?")

# An article comes before a word, so the A of "vitamin A" is not one.
_ARTICLE = re.compile(r"(?<![\w'-])(?:a|an|the) (?=\S)")
_MARKS = " .,;:!?¡¿\"'`«»“”()[]{}*_—。、「」"
_OPENING = re.compile(rf"(?:(?![.-]\d|-[.$€£]\d)[{re.escape(_MARKS)}-])*")
# Thai, Lao, kana and Han are written without spaces, so a word may begin at any of their characters.
_LETTER = r"[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"
_WORD_START = rf"(?<!{_LETTER})(?!(?<=\.)\d)(?!(?<=\d,)\d)(?!(?<=(?<!\w)-)\d)"
_WORD_END = rf"(?!{_LETTER}|(?<=[a-z])[+#](?!\w)|(?<=\d)[.,]\d|'t\b)"


def normalized(text: str) -> str:
    return _without_articles(_plain(text))


def same(first: str, second: str) -> bool:
    first, second = normalized(first), normalized(second)
    return first == second or numbers.same_amount(first, second)


def occurs(reference: str, text: str) -> bool:
    reference, text = _plain(reference), _plain(text)
    if not reference:
        return not text
    if (number := numbers.amount(reference)) and number.unit != "%":
        unit_matters = number.unit and any(sign in text for sign in numbers.CURRENCY)
        if numbers.same_amount(reference, text) or (not unit_matters and _found(number.digits, text)):
            return True
    if _found(_without_articles(reference), _without_articles(text)):
        return True
    return " " in reference and _found(reference, text)  # "vitamin A", in "vitamin A tablets"


def _found(part: str, text: str) -> bool:
    return re.search(_WORD_START + re.escape(part) + _WORD_END, text) is not None


def _plain(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold().translate(str.maketrans("‘’−–", "''--"))
    return _trimmed(numbers.tidied(_SPELT.sub(_digits, " ".join(folded.split()))))


def _without_articles(text: str) -> str:
    return _trimmed(_ARTICLE.sub("", text))


def _trimmed(text: str) -> str:
    """Without its outer punctuation, unless that is all there is."""
    return _OPENING.sub("", text, count=1).rstrip(_MARKS) or text


def _digits(spelt: re.Match[str]) -> str:
    thousands = rest = 0
    for word in re.split("[ -]", spelt[0]):
        if word == "thousand":
            thousands, rest = rest, 0
        elif word == "hundred":
            rest *= 100
        elif word != "and":
            rest += _VALUES[word]
    return str(1000 * thousands + rest)
