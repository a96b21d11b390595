"""Lists and dicts as a CSV file holds them: written as JSON, or as Python or NumPy prints them."""

from __future__ import annotations

import ast
import json
import re
import warnings
from contextlib import suppress

import numpy as np

_LONGEST = 100_000
_OPENINGS = ("[", "{", "('", '("')  # (1, 2) is more often a point, and (1,200) a negative amount
_TOKEN = re.compile(
    r"""(?P<value>'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|[-+]?\.?\d[\d.]*(?:e[-+]?\d+)?|True|False|None|nan)"""
    r"|(?P<opening>[\[{(]|array\(|np\.\w+\()|(?P<closing>[\]})])|(?P<ignored>\s+|,\s*dtype=[^()]{1,20}(?=\)))|[,:]"
)


def parsed(cell: object) -> object:
    """The list or dict that a cell holds or spells; or else the cell."""
    if isinstance(cell, tuple) or (isinstance(cell, np.ndarray) and cell.ndim):
        return list(cell)
    if not isinstance(cell, str) or len(cell) > _LONGEST or not (text := cell.strip()).startswith(_OPENINGS):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of an unknown escape, as in '\d'
        if isinstance(value := ast.literal_eval(_as_literal(text)), (list, tuple, dict)):
            return parsed(value)
    return cell


def _as_literal(text: str) -> str:
    """NumPy prints no commas, so Python would read `['cat' 'dog']` as one string."""
    tokens: list[str] = []
    at, after_value = 0, False
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            raise ValueError("not a literal")
        at, kind = token.end(), token.lastgroup
        if kind != "ignored":
            comma = "," if after_value and kind in ("value", "opening") else ""
            tokens.append(comma + (token[0][-1] if kind == "opening" else "None" if token[0] == "nan" else token[0]))
            after_value = kind in ("value", "closing")
    return "".join(tokens)
