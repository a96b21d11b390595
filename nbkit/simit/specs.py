"""Writing small JSON schemas, and checking a value against one in words that a model can act on."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from nbkit.core.errors import InputError

Schema: TypeAlias = Mapping[str, Any]

_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
}
_BOUNDS = {"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"}
_KEYWORDS = {"type", "enum", "properties", "required", "additionalProperties", "items", "title", "description"}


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


def check_schema(schema: object, path: str = "#") -> None:
    """Refuse a schema that asks for something that `faults` would not check."""
    if not isinstance(schema, Mapping):
        raise InputError(f"A skill's schema has {reprlib.repr(schema)} at {path}. Put a schema there.")
    for key, value in schema.items():
        usable = key in _KEYWORDS or (key in _BOUNDS and type(value) in (int, float))
        wanted = {"properties": dict, "required": list, "enum": list, "additionalProperties": bool}.get(key, object)
        if not usable or not isinstance(value, wanted) or (key == "type" and value not in list(_TYPES)):
            raise InputError(
                f"A skill's schema cannot have {key}: {reprlib.repr(value)}, at {path}. "
                f"Use {', '.join(sorted(_KEYWORDS | _BOUNDS))}."
            )
    for name, part in schema.get("properties", {}).items():
        check_schema(part, f"{path}/properties/{name}")
    if "items" in schema:
        check_schema(schema["items"], f"{path}/items")


def parsed(text: str, schema: Schema) -> Any:
    """The JSON object in `text`, which may have prose or a fence around it. Raises ValueError with its first fault."""
    try:
        value, _ = json.JSONDecoder().raw_decode(text, max(text.find("{"), 0))
    except (ValueError, RecursionError):
        raise ValueError("it is not whole JSON") from None
    if fault := next(faults(value, schema), None):
        raise ValueError(fault)
    return value


def faults(value: Any, schema: Schema, name: str = "it") -> Iterator[str]:
    if "type" in schema and type(value) not in _TYPES[schema["type"]]:
        yield f"{name} must be of type {schema['type']}"
    elif "enum" in schema and (value, type(value) is bool) not in [(v, type(v) is bool) for v in schema["enum"]]:
        yield f"{name} must be one of {', '.join(map(str, schema['enum']))}"
    elif isinstance(value, dict):
        known = schema.get("properties", {})
        yield from (f"{name} has no {key}" for key in schema.get("required", ()) if key not in value)
        for key, part in value.items():
            if key in known:
                yield from faults(part, known[key], key)
            elif schema.get("additionalProperties") is False:
                yield f"{name} must not have {reprlib.repr(key)}"
    elif isinstance(value, list):
        yield from _outside(len(value), schema.get("minItems"), schema.get("maxItems"), f"the length of {name}")
        for item in value if "items" in schema else ():
            yield from faults(item, schema["items"], f"each of {name}")
    elif isinstance(value, str):
        yield from _outside(len(value), schema.get("minLength"), schema.get("maxLength"), f"the length of {name}")
    elif isinstance(value, float) and not math.isfinite(value):
        yield f"{name} must be finite"
    elif type(value) in (int, float):
        yield from _outside(value, schema.get("minimum"), schema.get("maximum"), name)


def _outside(number: float, low: float | None, high: float | None, name: str) -> Iterator[str]:
    if low is not None and number < low:
        yield f"{name} must be at least {low}"
    if high is not None and number > high:
        yield f"{name} must be at most {high}"
