"""Filling `{{name}}`, `{{name.attr}}` and `{{name["key"]}}` in literal text. Nothing is evaluated."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.filled import as_data, joined
from nbkit.core.messages import is_from, is_image
from nbkit.core.tables.kinds import as_frame
from nbkit.core.tables.reading import column_cells

_NAME = r"[^\W\d]\w*"
_STEP = re.compile(rf"""\.({_NAME})|\["([^"\n]*)"\]|\['([^'\n]*)'\]|\[(-?\d{{1,18}})\]""")
# Not after a word or a brace, where it is LaTeX (`\frac{x}{y}`, `a_{i}`) or a double brace.
_SINGLE_BRACES = re.compile(rf"(?<![\w{{}}^$])\{{({_NAME})\}}")
_EXPRESSION = re.compile(rf"\{{\{{ *({_NAME})\b[^{{}}\n]{{1,80}}\}}\}}")


def _placeholder(name: str) -> re.Pattern[str]:
    return re.compile(rf"\{{\{{ *(?P<name>{name})(?P<steps>(?:{_STEP.pattern})*) *\}}\}}")


_PLACEHOLDER = _placeholder(_NAME)


class Placeholder(NamedTuple):
    """`text` is the whole of it as typed, and `steps` the attributes and keys that follow the name."""

    text: str
    name: str
    steps: str

    def value(self, variables: Mapping[str, Any]) -> object:
        if callable(value := self.reach(variables)):
            raise InputError(f"{self.text} is a function, and nothing is called. Put its result in a variable first.")
        return value

    def reach(self, variables: Mapping[str, Any]) -> object:
        """What it names, even if that is a function."""
        if self.name not in variables:
            raise InputError(
                f"{self.text} names no variable.{did_you_mean(self.name, variables)} "
                f"Define {self.name}, or add --literal to send the braces as typed."
            )
        value = variables[self.name]
        for step in _STEP.finditer(self.steps):
            value = self._follow(step, value)
        return value

    def _follow(self, step: re.Match[str], value: Any) -> object:
        attribute, double_quoted, single_quoted, index = step.groups()
        if attribute and attribute.startswith("_"):
            raise InputError(f"{self.text} reads a private attribute. Put its value in a variable first.")
        try:
            if attribute:
                return getattr(value, attribute)
            return value[int(index) if index else double_quoted or single_quoted or ""]
        except (AttributeError, LookupError, TypeError):
            raise InputError(
                f"Cannot fill {self.text}: that {type(value).__name__} has no {step[0]}. Check the spelling."
            ) from None
        except Exception as error:
            raise InputError(f"Cannot fill {self.text}: {step[0]} raised {error!r}. Fix that first.") from None


def split(template: str, names: Iterable[str] = ()) -> list[str | Placeholder]:
    """Literal text and placeholders, in order. `names` may be used too, though they are not identifiers."""
    known = [re.escape(name) for name in sorted(names, key=len, reverse=True) if name]
    pattern = _placeholder("|".join([*known, _NAME])) if known else _PLACEHOLDER
    pieces: list[str | Placeholder] = []
    end = 0
    for match in pattern.finditer(template):
        pieces += [template[end : match.start()], Placeholder(match[0], match["name"], match["steps"])]
        end = match.end()
    return [piece for piece in [*pieces, template[end:]] if piece]


def whole(text: str) -> Placeholder | None:
    """The placeholder that `text` is, if it is one and nothing more."""
    match = _PLACEHOLDER.fullmatch(text)
    return Placeholder(text, match["name"], match["steps"]) if match else None


def fill(template: str, variables: Mapping[str, Any]) -> str:
    """Replace each placeholder once; what a value contains is left alone."""
    return "".join(piece if isinstance(piece, str) else _text_for(piece, variables) for piece in split(template))


def fill_parts(template: str, variables: Mapping[str, Any]) -> list[Any]:
    """Like `fill`, but values are marked as data, and an image stays an object between the texts."""
    return as_parts(piece if isinstance(piece, str) else filled_in(piece.value(variables)) for piece in split(template))


def fill_text(template: str, variables: Mapping[str, Any]) -> str:
    """Like `fill`, but values are marked as data."""
    return joined(each if isinstance(each, str) else as_data(_text_for(each, variables)) for each in split(template))


def filled_in(value: object) -> object:
    """A value as a prompt takes it: images as they are, and anything else as text that can name no control token."""
    return value if images_in(value) else as_data(_as_text(value))


def as_parts(values: Iterable[object]) -> list[Any]:
    """Images as they are, and whatever lies between two of them as one text."""
    listed = (part for value in values for part in images_in(value) or filter(None, [_as_text(value)]))
    groups = itertools.groupby(listed, lambda part: isinstance(part, str))
    return [part for is_text, group in groups for part in ([joined(group)] if is_text else group)]


def images_in(value: object) -> list[Any]:
    """The images that a value is, if it is one or a list of them."""
    listed = value if isinstance(value, (list, tuple)) else [value]
    return list(listed) if all(map(is_image, listed)) else []


def hint(template: str, variables: Mapping[str, Any]) -> str | None:
    """A hint about the first braces that look meant for a variable, but are not filled."""
    for match in _SINGLE_BRACES.finditer(template):
        if match[1] in variables:
            return f"{match[0]} was sent as typed. To fill in the variable, write {{{match[0]}}}."
    for match in _EXPRESSION.finditer(template):
        if match[1] in variables and not _PLACEHOLDER.fullmatch(match[0]):
            return f"{match[0]} was sent as typed, since nothing is evaluated. Put its value in a variable first."
    return None


def _text_for(placeholder: Placeholder, variables: Mapping[str, Any]) -> str:
    if images_in(value := placeholder.value(variables)):
        raise InputError(f"{placeholder.text} is an image, and only text can go here. Put it in a prompt's body.")
    return _as_text(value)


def _as_text(value: Any) -> str:
    """`str(value)`, but without the "..." that array libraries put in place of most of a large value."""
    library = type(value).__module__.partition(".")[0]
    if library in ("polars", "pyarrow", "datasets"):
        if (cells := column_cells(value)) is not None:
            return str(cells)
        if is_from(value, library, "DataFrame", "LazyFrame", "Table", "Dataset"):
            return _as_text(as_frame(value))
    if library == "pandas" and hasattr(value, "to_string"):
        import pandas as pd

        with pd.option_context("display.max_colwidth", None, "display.max_seq_items", None):
            return str(value.to_string())
    if library in ("pandas", "torch") and hasattr(value, "tolist"):
        return str(value.tolist())
    with np.printoptions(threshold=sys.maxsize):
        return str(value)
