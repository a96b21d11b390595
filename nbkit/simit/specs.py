"""Writing small JSON schemas, and checking a value against one in words that a model can act on."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeAlias

from nbkit.core.errors import InputError
from nbkit.core.schemas.reading import Node, nodes

Schema: TypeAlias = Mapping[str, Any]

# jsonschema's own messages quote the whole value, which is too long for a prompt.
_MESSAGES = {
    "type": "{name} must be of type {rule}",
    "enum": "{name} must be one of {rule}",
    "required": "{name} has no {rule}",
    "additionalProperties": "{name} must not have {rule}",
    "minimum": "{name} must be at least {rule}",
    "maximum": "{name} must be at most {rule}",
    **dict.fromkeys(("minLength", "minItems"), "the length of {name} must be at least {rule}"),
    **dict.fromkeys(("maxLength", "maxItems"), "the length of {name} must be at most {rule}"),
}
# What each keyword of a skill's schema may hold. There is no `$ref`, so a schema names nothing outside itself.
_KEYWORDS: dict[str, Schema] = {
    "type": {"enum": ["object", "array", "string", "integer", "number", "boolean"]},
    "properties": {"type": "object", "additionalProperties": {"type": "object"}},
    "items": {"type": "object"},
    "additionalProperties": {"type": "boolean"},
    "enum": {"type": "array"},
    "required": {"type": "array", "items": {"type": "string"}},
    **{key: {"type": "number"} for key in _MESSAGES if key.startswith(("min", "max"))},
    **{key: {} for key in ("title", "description")},
}


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def several(items: Schema, fewest: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": fewest, "maxItems": most}


def words(most: int, *, fewest: int = 1) -> Schema:
    return {"type": "string", "minLength": fewest, "maxLength": most}


def whole(low: int, high: int) -> Schema:
    return {"type": "integer", "minimum": low, "maximum": high}


def one_of(*names: str) -> Schema:
    return {"enum": list(names)}


def check_schema(schema: Node) -> None:
    """Refuse a schema with a keyword whose faults could not be explained to a model."""
    for path, node in nodes(schema):
        for key, value in node.items():
            if key not in _KEYWORDS or first_fault(value, _KEYWORDS[key]):
                raise InputError(
                    f"A skill's schema cannot have {key}: {reprlib.repr(value)}, at {path}. "
                    f"Use {', '.join(sorted(_KEYWORDS))}."
                )


def parsed(text: str, schema: Schema) -> Any:
    """The JSON object in `text`, which may have prose or a fence around it. Raises ValueError with its first fault."""
    try:
        value, _ = json.JSONDecoder().raw_decode(text, max(text.find("{"), 0))
    except (ValueError, RecursionError) as error:
        lone_backslash = isinstance(error, json.JSONDecodeError) and "escape" in error.msg
        raise ValueError("in JSON, write each backslash twice" if lone_backslash else "it is not whole JSON") from None
    if fault := first_fault(value, schema):
        raise ValueError(fault)
    return value


def first_fault(value: Any, schema: Schema) -> str | None:
    """The outermost way in which `value` breaks `schema`, in a few words."""
    try:
        error = min(_validator()(schema).iter_errors(value), key=lambda each: len(each.path), default=None)
        if error is None:
            json.dumps(value, allow_nan=False)  # jsonschema passes NaN, and numbers that no prompt could quote
            return None
    except (ValueError, TypeError):
        return "every value must be finite, and of a JSON type"
    except RecursionError:
        return "it is nested too deeply"
    name, rule = "it", error.validator_value
    for step in error.path:
        name = f"each of {name}" if isinstance(step, int) else step
    if error.validator == "enum":
        rule = ", ".join(map(str, rule))
    elif error.validator == "required":
        rule = next(key for key in rule if key not in error.instance)
    elif error.validator == "additionalProperties":
        rule = reprlib.repr(next(key for key in error.instance if key not in error.schema.get("properties", {})))
    return _MESSAGES[error.validator].format(name=name, rule=rule)


@cache
def _validator() -> Any:
    """To JSON Schema 3.0 is an integer, but a skill's `draw` could not count with it."""
    from jsonschema import Draft202012Validator, validators

    types = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    return validators.extend(Draft202012Validator, type_checker=types)
