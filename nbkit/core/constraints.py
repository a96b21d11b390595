"""The forms that `choices`, `schema` and `grammar` may take, each brought to one plain form."""

from __future__ import annotations

import json
import os
import pickle
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.files import read_text
from nbkit.core.schemas import reading

MAX_CHOICES = 1000
MAX_RULES = 1000
MAX_CHARS = 1_000_000
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_LARK_START = re.compile(r"^[ \t]*(\??start\s*:(?!:)|%llguidance)", re.MULTILINE)


class Schema(dict[str, Any]):
    """A JSON schema. `model` is the pydantic class that it came from, if it did."""

    model: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that cannot be pickled is left behind, so that a result always can be."""
        try:
            pickle.dumps(self.model)
        except (pickle.PicklingError, AttributeError):
            return Schema, (dict(self),)
        return Schema, (dict(self),), {"model": self.model}


def choices(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, (list, tuple)) or not 0 < len(value) <= MAX_CHOICES:
        checks.refuse(name, f"a list of 2 to {MAX_CHOICES:,} strings", value)
    checks.json_size(name, value, MAX_CHARS)
    texts = tuple(checks.text(f"Each of {name}", choice) for choice in value)
    if len(texts) == 1:
        raise InputError(
            f"{name} has only {reprlib.repr(texts[0])}, so the model would have nothing to choose. "
            "Give two or more, each as an item of its own."
        )
    if "" in texts or len(set(texts)) < len(texts):
        checks.refuse(name, "different from each other, and not empty", value)
    return texts


def pattern(name: str, value: object) -> str:
    if isinstance(value, re.Pattern) and value.flags == re.compile(value.pattern).flags:
        value = value.pattern
    return _sized(name, checks.text(name, value))


def schema(name: str, value: Any) -> Schema:
    if isinstance(value, Schema):
        return value
    if hasattr(value, "model_json_schema"):
        of_class = _plain(name, _of_class(name, value))
        of_class.model = value
        return of_class
    if isinstance(value, (str, os.PathLike)):
        inline = isinstance(value, str) and value.lstrip().startswith("{")
        value = parsed(name, str(value) if inline else read_text(value, name))
    inner = Schema(reading.unwrapped(_plain(name, value)))
    reading.check_keywords(name, inner)
    return inner


def grammar(name: str, value: object) -> str:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and "\n" not in value and not _has_rules(value)):
        value = read_text(value, name)
    text = _sized(name, checks.text(name, value))
    if not _has_rules(text):
        raise InputError(f"{name} has no first rule. Begin it with `root ::=` for GBNF, or `start:` for Lark.")
    if (rules := len(_GBNF_RULE.findall(text))) > MAX_RULES:
        raise InputError(f"{name} has {rules:,} rules, and the limit for GBNF is {MAX_RULES:,}. Make it smaller.")
    return text


def is_gbnf(text: str) -> bool:
    return not _LARK_START.search(text)


def _has_rules(text: str) -> bool:
    return bool(_GBNF_RULE.search(text) or _LARK_START.search(text))


def _sized(name: str, text: str) -> str:
    if len(text) > MAX_CHARS:
        raise InputError(f"{name} has {len(text):,} characters, and the limit is {MAX_CHARS:,}. Make it smaller.")
    return text


def parsed(name: str, text: str) -> object:
    try:
        return json.loads(_sized(name, text))
    except json.JSONDecodeError as error:
        raise InputError(f"{name} is not JSON: {error.msg}, at line {error.lineno}, column {error.colno}.") from None
    except RecursionError:
        raise checks.too_deep(name) from None


def _of_class(name: str, model: Any) -> object:
    try:
        from nbkit.core.schemas.pydantic_classes import schema_of

        return schema_of(model)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"That class has no JSON {name} ({reason}). Give its fields JSON types.") from None


def _plain(name: str, value: object) -> Schema:
    checks.json_size(name, value, MAX_CHARS)
    if not isinstance(value, Mapping):
        checks.refuse(name, "a JSON schema: a dict, a file or a pydantic class", value)
    try:
        text = json.dumps(dict(value), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not JSON ({error}). {reading.EXAMPLE}") from None
    return Schema(json.loads(_sized(name, text)))
