"""Reading a JSON schema as people write it: inside an API's wrapper, or not a schema at all."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from nbkit.core.errors import InputError

Node: TypeAlias = dict[str, Any]

EXAMPLE = 'A JSON schema looks like {"type": "object", "properties": {"city": {"type": "string"}}}.'
_WRAPPED = ("schema", "json_schema", "response_format", "format", "function", "parameters", "input_schema")
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")
_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_MAX_ALTERNATIVES = 10_000
_NAMED_PARTS = ("properties", "patternProperties", "$defs", "definitions")
_PARTS = ("items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "allOf", "oneOf")
_CONSTRAINING = {
    *("type", "enum", "const", "$ref", "$dynamicRef", "not", "if", "then", "else", "properties", "patternProperties"),
    *("required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    *("minItems", "maxItems", "uniqueItems", "additionalItems", "contains", "minContains", "maxContains"),
    *("unevaluatedItems", "unevaluatedProperties", "minLength", "maxLength", "pattern", "format", "contentSchema"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", *_PARTS),
}
_ANNOTATIONS = {
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly", "nullable"),
    *("id", "definitions", "discriminator", "contentMediaType", "contentEncoding"),
}


def unwrapped(schema: Node) -> Node:
    """The schema inside a response format or a tool, as OpenAI's and Anthropic's APIs take them."""
    labels = {key for key in ("name", "description", "strict") if not isinstance(schema.get(key), dict)}
    rest = schema.keys() - labels - {"type"}
    if len(rest) == 1 and schema.get("type") in _WRAPPER_TYPES:
        (key,) = rest
        if key in _WRAPPED and isinstance(schema[key], dict):
            return unwrapped(schema[key])
    return {"type": "object"} if schema == {"type": "json_object"} else schema


def check_keywords(name: str, schema: Node) -> None:
    """JSON Schema ignores a key that it does not know, so a field's name or a typo there would constrain nothing."""
    harmless: set[str] = set()
    for path, node in nodes(schema):
        has_rules = not _CONSTRAINING.isdisjoint(node)
        for key, value in node.items():
            if key in _CONSTRAINING or key in _ANNOTATIONS or key.startswith(("$", "x-")):
                continue
            typed = (value.get("type") if isinstance(value, dict) else value) in _TYPES
            close = [] if key in harmless else difflib.get_close_matches(key, _CONSTRAINING, n=1, cutoff=0.84)
            if close or typed or not has_rules:
                cure = f"Did you mean {close[0]}?" if close else f"Fields go under properties. {EXAMPLE}"
                raise InputError(f"{name} has {key[:60]!r} at {path}, which is not a keyword of JSON Schema. {cure}")
            harmless.add(key)
        fields = node.get("properties")
        for key, value in fields.items() if isinstance(fields, dict) else ():
            if not isinstance(value, (dict, bool)):
                raise InputError(f"{name} has no schema at {path}/properties/{key[:60]}. {EXAMPLE}")
    if schema and _CONSTRAINING.isdisjoint(schema):
        raise InputError(f"{name} says nothing of the answer's form, so it would allow any JSON. {EXAMPLE}")


def parts(schema: Mapping[str, Any]) -> Iterator[tuple[str, Node]]:
    """The schemas directly inside one, each with its relative path."""
    for key, value in schema.items():
        if key in _NAMED_PARTS and isinstance(value, dict):
            found = [(f"{key}/{name}", part) for name, part in value.items()]
        elif key in _PARTS and isinstance(value, list):
            found = [(f"{key}/{index}", part) for index, part in enumerate(value)]
        else:
            found = [(key, value)] if key in _PARTS else []
        yield from ((step, part) for step, part in found if isinstance(part, dict))


def nodes(schema: Node, path: str = "#") -> Iterator[tuple[str, Node]]:
    """A schema and all those inside it, each with its path."""
    yield path, schema
    for step, part in parts(schema):
        yield from nodes(part, f"{path}/{step[:80]}")


def referred(schema: Node, node: Node) -> Node:
    """What a node's `$ref` names within `schema`; or the node itself."""
    reference, target = node.get("$ref"), schema
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return node
    for step in reference.split("/")[1:]:
        found = target.get(unquote(step).replace("~1", "/").replace("~0", "~"))
        if not isinstance(found, dict):
            return node
        target = found
    return target


def alternatives(schema: Node, node: Node) -> Iterator[Node]:
    """The schemas that a value may meet, with references followed, and unions and lists of types taken apart."""
    seen, waiting = set(), [node]
    for each in waiting:
        if id(each) in seen:
            continue
        seen.add(id(each))
        members = each.get("anyOf", each.get("oneOf"))
        only = each["allOf"] if isinstance(each.get("allOf"), list) and len(each["allOf"]) == 1 else None
        if (target := referred(schema, each)) is not each:
            members = [target]
        if isinstance(members := members or only, list):
            shared = {key: each[key] for key in each.keys() & _CONSTRAINING - {"$ref", "anyOf", "oneOf", "allOf"}}
            given = [
                {} if member is True else member for member in members if member is True or isinstance(member, dict)
            ]
            seen_through = len(waiting) < _MAX_ALTERNATIVES
            waiting += [{**shared, **member} if shared else member for member in given] if seen_through else []
        elif isinstance(each.get("type"), list):
            waiting += [{**each, "type": kind} for kind in each["type"]]
        else:
            yield each


def types_of(schema: Node, node: Node) -> set[str]:
    """The JSON types that a value may have. An integer is a number."""
    found = set()
    for each in alternatives(schema, node):
        listed = listed_values(each)
        found |= set(map(json_type, listed)) if listed is not None else {str(each.get("type", ""))}
    return {"number" if kind == "integer" else kind for kind in (_TYPES if "" in found else found)}


def listed_values(node: Node) -> list[Any] | None:
    """The values of a `const` or an `enum`."""
    return [node["const"]] if "const" in node else node["enum"] if isinstance(node.get("enum"), list) else None


def json_type(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def descriptions(schema: Node) -> Iterator[tuple[str, str]]:
    """Each description, with the dotted name of its field. A definition that is used twice is described once."""
    seen, waiting = set(), [("", schema)]
    while waiting:
        field, node = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(said := node.get("description"), str) and said.strip():
            yield field, " ".join(said.split())
        inner = [(field, referred(schema, node))]
        for step, part in parts(node):
            kind, _, key = step.partition("/")
            if kind not in ("$defs", "definitions"):
                inner.append((f"{field[-200:]}.{key}".removeprefix(".") if kind == "properties" else field, part))
        waiting += reversed(inner)
