"""Numbers in their usual spellings. A comma only ever groups digits: `1,200` is a number, and `2,5` is not."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import NamedTuple

CURRENCY = "$€£¥₹"
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}"
_AMOUNT = re.compile(
    rf"(?P<sign>[-+]?)(?P<before>[{CURRENCY}]?) ?(?P<minus>-?)"
    rf"(?P<digits>(?=\.?\d)(?:{_GROUPED}|[1-9]\d{{0,2}}(?:[\s']\d{{3}})+|\d*)(?:\.\d*)?(?:[eE][-+]?\d{{1,3}})?)"
    rf"\s?(?P<after>[%{CURRENCY}]?)"
)
_IN_TEXT = re.compile(rf"(?<![a-z\d.,])(?=\.?\d)({_GROUPED}|\d*)(?:\.(\d+))?(?![.,]?\d)")
_PERCENT = re.compile(r"(?<=\d) ?(?:%|per ?cent\b)")


class Amount(NamedTuple):
    """`unit` is a percent sign, a currency sign, or nothing."""

    value: Decimal
    unit: str

    @property
    def digits(self) -> str:
        return tidied(f"{self.value:f}")


def amount(text: str) -> Amount | None:
    """The number that the whole text is."""
    if not (found := _AMOUNT.fullmatch(text.replace("−", "-"))) or (found["sign"] and found["minus"]):
        return None
    value = Decimal(found["sign"] + found["minus"] + re.sub(r"[\s,']", "", found["digits"]))
    return Amount(value, "%" if found["after"] == "%" else found["before"] or found["after"])


def same_amount(first: str, second: str) -> bool:
    """A currency sign counts only if both have one."""
    if (one := amount(first)) is None or (other := amount(second)) is None or one.value != other.value:
        return False
    units = (one.unit, other.unit)
    return one.unit == other.unit or ("" in units and "%" not in units)


def tidied(text: str) -> str:
    """Lower-case text with each number in one spelling. A version such as 1.20.0 is left alone."""
    text = re.sub(rf"(?<!\w)-([{CURRENCY}])(?=\.?\d)", r"\1-", text)
    return _PERCENT.sub("%", _IN_TEXT.sub(_shortest, text))


def _shortest(number: re.Match[str]) -> str:
    return f"{number[1].replace(',', '') or 0}.{number[2] or ''}".rstrip("0").rstrip(".")
