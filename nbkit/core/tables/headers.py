"""Finding a header whatever its case, spaces and punctuation."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any


def normalized(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


def matching(headers: Collection[Any], name: object) -> list[Any]:
    """Those that are spelt like `name`, or else those that resemble it."""
    exact = [each for each in headers if each == name]
    return exact or [each for each in headers if normalized(each) == normalized(name)]
