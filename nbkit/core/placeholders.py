"""Filling `{{name}}`, `{{name.attr}}` and `{{name["key"]}}` in literal text. Nothing is evaluated."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbkit.core.errors import InputError, did_you_mean

_NAME = r"[^\W\d]\w*"
_STEP = re.compile(rf"""\.({_NAME})|\["([^"\n]*)"\]|\['([^'\n]*)'\]|\[(-?\d{{1,18}})\]""")
_PLACEHOLDER = re.compile(rf"\{{\{{ *(?P<name>{_NAME})(?P<steps>(?:{_STEP.pattern})*) *\}}\}}")
# Not after a word or a brace, where it is LaTeX (`\frac{x}{y}`, `a_{i}`) or a double brace.
_SINGLE_BRACES = re.compile(rf"(?<![\w{{}}^$])\{{({_NAME})\}}")
_EXPRESSION = re.compile(rf"\{{\{{ *({_NAME})\b[^{{}}\n]{{1,80}}\}}\}}")


def fill(template: str, variables: Mapping[str, Any]) -> str:
    """Replace each placeholder once; what a value contains is left alone."""
    return _PLACEHOLDER.sub(lambda match: _as_text(_look_up(match, variables)), template)


def hint(template: str, variables: Mapping[str, Any]) -> str | None:
    """A remark on the first braces that look meant for a variable, but stay as typed."""
    for match in _SINGLE_BRACES.finditer(template):
        if match[1] in variables:
            return f"{match[0]} was sent as typed. To fill in the variable, write {{{match[0]}}}."
    for match in _EXPRESSION.finditer(template):
        if match[1] in variables and not _PLACEHOLDER.fullmatch(match[0]):
            return f"{match[0]} was sent as typed, since nothing is evaluated. Put its value in a variable first."
    return None


def _look_up(match: re.Match[str], variables: Mapping[str, Any]) -> object:
    name = match["name"]
    if name not in variables:
        raise InputError(
            f"{match[0]} names no variable.{did_you_mean(name, variables)} "
            f"Define {name}, or add --literal to send the braces as typed."
        )
    value = variables[name]
    for step in _STEP.finditer(match["steps"]):
        attribute, double_quoted, single_quoted, index = step.groups()
        if attribute and attribute.startswith("_"):
            raise InputError(f"{match[0]} reads a private attribute. Put its value in a variable first.")
        try:
            if attribute:
                value = getattr(value, attribute)
            else:
                value = value[int(index) if index else double_quoted or single_quoted or ""]
        except (AttributeError, LookupError, TypeError):
            raise InputError(
                f"Cannot fill {match[0]}: that {type(value).__name__} has no {step[0]}. Check the spelling."
            ) from None
        except Exception as error:
            raise InputError(f"Cannot fill {match[0]}: {step[0]} raised {error!r}. Fix that first.") from None
    if callable(value):
        raise InputError(f"{match[0]} is a function, and nothing is called. Put its result in a variable first.")
    return value


def _as_text(value: Any) -> str:
    """`str(value)`, but without the "..." that array libraries put in place of most of a large value."""
    library = type(value).__module__.partition(".")[0]
    if library == "pandas" and hasattr(value, "to_string"):
        import pandas as pd

        with pd.option_context("display.max_colwidth", None, "display.max_seq_items", None):
            return str(value.to_string())
    if library in ("pandas", "torch") and hasattr(value, "tolist"):
        return str(value.tolist())
    with np.printoptions(threshold=sys.maxsize):
        return str(value)
