"""How large a result can be, for the filters and methods that multiply the sizes of their arguments."""

from __future__ import annotations

import math
import re
import string
from collections.abc import Callable
from typing import Any

Size = Callable[[Any], int]
_COMPARISONS_PER_CHAR = 1000  # for those that cost time, and not memory
_PERCENT_FIELD = re.compile(r"%(?:\([^()]*\))?([^a-zA-Z%(]*\(?)")


def _width(_: Any, given: list[Any], size: Size) -> int:
    return max((abs(each) if isinstance(each, int) else size(each) for each in given), default=0)


def _width_at_each(mark: str) -> Callable[[Any, list[Any], Size], int]:
    return lambda text, given, size: (len(re.findall(mark, str(text))) + 1) * _width(text, given, size)


def _replaced(text: Any, given: list[Any], size: Size) -> int:
    if len(given) < 2:
        return 0
    old, new = given[:2]
    if not isinstance(text, bytes):
        text, old, new = str(text), str(old), str(new)
    return int(text.count(old)) * (len(new) - len(old))


def _format_size(specs: list[str], given: list[Any], size: Size) -> float:
    if any(re.search(r"[{(]|\*(?![<>^=])", spec) for spec in specs):  # its width is one of the values
        return math.inf
    widths = (float(digits) for spec in specs for digits in re.findall(r"\d+", spec))
    return sum(widths) + len(specs) * max(map(size, given), default=0)


def _with_percent(pattern: Any, given: list[Any], size: Size) -> float:
    return _format_size(_PERCENT_FIELD.findall(str(pattern).replace("%%", "")), given, size)


def _with_braces(pattern: Any, given: list[Any], size: Size) -> float:
    return _format_size([spec for _, _, spec, _ in string.Formatter().parse(pattern) if spec is not None], given, size)


def _per_item(subject: Any, given: list[Any], size: Size) -> int:
    return len(subject) * sum(map(size, given))


def _search_cost(text: Any, given: list[Any], size: Size) -> int:
    return size(text) * sum(map(size, given)) // _COMPARISONS_PER_CHAR


def _quadratic(text: Any, given: list[Any], size: Size) -> int:
    inserted = sum(size(each) for each in given if isinstance(each, str))
    return size(text) * (size(text) // _COMPARISONS_PER_CHAR + inserted)


ESTIMATES: dict[str, Callable[[Any, list[Any], Size], float]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes", "tojson", "batch"), _width),
    **dict.fromkeys(("format", "format_map"), _with_braces),
    **dict.fromkeys(("join", "translate"), _per_item),
    **dict.fromkeys(("strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"), _search_cost),
    **dict.fromkeys(("wordwrap", "urlize", "striptags", "pprint"), _quadratic),
    "%": _with_percent,
    "replace": _replaced,
    "expandtabs": _width_at_each(r"\t|\\t"),
    "indent": _width_at_each(r"[\n-\r\x1c-\x1e\x85\u2028\u2029]"),
    "round": lambda number, given, size: 1000 * _width(number, given, size),  # it works out a power of ten
    "strftime_now": lambda pattern, _, size: 1000 * size(pattern),
}
"""By name. Each takes the subject, the other arguments, and a function that measures a value."""
