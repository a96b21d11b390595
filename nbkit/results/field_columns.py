"""The columns that a table gets for the top-level fields of a schema."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from nbkit.core.schemas.reading import Node, referred

_PREFIX = "field_"
_BRANCHES = ("allOf", "anyOf", "oneOf")
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", type(None): "null"}
_DTYPES = {"boolean": "boolean", "integer": "Int64", "number": "float64"}


class FieldColumn(NamedTuple):
    """The column `name` has the values of `field`, and `p_<name>` their probabilities."""

    field: str
    name: str
    types: frozenset[str]
    """The JSON types that the schema names for it, other than null."""

    def dtype(self, values: Sequence[Any]) -> Any:
        """The schema's, unless that would change one of these values."""
        types = self.types - {"integer"} if "number" in self.types else self.types
        kind = next(iter(types)) if len(types) == 1 else ""
        return _DTYPES[kind] if kind in _DTYPES and all(_fits(value, kind) for value in values) else object


def field_columns(schema: Node, taken: Collection[str]) -> list[FieldColumn]:
    """In the schema's order. Where either of a field's two names is in use, `field_` goes before its name."""
    fields, used, names = _fields(schema), set(taken), dict[str, str]()
    for renaming in (False, True):  # no field loses its own name to one that is renamed
        for field in fields:
            if field not in names:
                name = field
                while renaming and not used.isdisjoint((name, f"p_{name}")):
                    name = _PREFIX + name
                if used.isdisjoint((name, f"p_{name}")):
                    names[field] = name
                    used.update((name, f"p_{name}"))
    return [FieldColumn(field, names[field], frozenset(types - {"null"})) for field, types in fields.items()]


def _fields(schema: Node) -> dict[str, set[str]]:
    """The types of each field that the answer, or any of its alternatives, names."""
    fields: dict[str, set[str]] = {}
    for node in _alternatives(schema, schema):
        if "object" in _listed(node.get("type", "object")):
            properties = node["properties"] if isinstance(node.get("properties"), dict) else {}
            for name, part in properties.items():
                if part is not False:
                    fields.setdefault(name, set()).update(_types(schema, part))
            for name in _listed(node.get("required", [])):
                fields.setdefault(str(name), set())
    return fields


def _types(schema: Node, part: object) -> Iterator[str]:
    for node in _alternatives(schema, part):
        if "type" in node:
            yield from map(str, _listed(node["type"]))
        elif "enum" in node or "const" in node:
            values = _listed(node["enum"]) if "enum" in node else [node["const"]]
            yield from (_JSON_TYPES.get(type(value), "other") for value in values)
        elif node.keys().isdisjoint(("$ref", *_BRANCHES)):
            yield "other"


def _alternatives(schema: Node, start: object) -> Iterator[Node]:
    """Every node that describes the same value as `start`, once each."""
    waiting, seen = [start], set()
    while waiting:
        if isinstance(node := waiting.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            branches = [each for key in _BRANCHES for each in _listed(node.get(key, []))]
            waiting += reversed([referred(schema, node), *branches])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _fits(value: Any, kind: str) -> bool:
    if value is None or kind == "boolean":
        return value is None or isinstance(value, bool)
    if type(value) is int:
        return value.bit_length() <= (63 if kind == "integer" else 53)
    return type(value) is float and (kind == "number" or (value.is_integer() and abs(value) < 2**53))
