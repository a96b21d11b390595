"""Restating what a grammar cannot follow in a JSON schema, so that every answer still meets the original."""

from __future__ import annotations

import json
from typing import Any

from nbkit.core.schemas.reading import Node, nodes, referred

_HEX = "[0-9a-fA-F]"
_BASE64 = "({0}{{4}})*({0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?"
_PATTERNS = {
    **{f"uuid{v}": f"{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for v in range(1, 9)},
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
}
_ANY_TEXT = ("path", "file-path", "directory-path", "binary", "password")
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_COMBINING = {"anyOf", "oneOf", "$ref", "minProperties"}


def portable(schema: Node) -> Node:
    """A copy without pydantic's own formats and OpenAPI's discriminators, which servers do not know either."""
    copy: Node = json.loads(json.dumps(schema))
    for _, node in list(nodes(copy)):
        if (form := str(node.get("format"))) in _ANY_TEXT:
            del node["format"]
        elif form in _PATTERNS and "pattern" not in node:
            node["pattern"] = f"^{_PATTERNS[node.pop('format')]}$"
        if isinstance(tag := node.get("discriminator"), dict) and "oneOf" in node and "anyOf" not in node:
            del node["discriminator"]
            node["anyOf"] = node.pop("oneOf")
            _require(copy, node, tag.get("propertyName"))
    return copy


def with_nulls(schema: Node) -> Node:
    """A copy in which OpenAPI's `nullable` is said in JSON Schema's own words."""
    copy: Node = json.loads(json.dumps(schema))
    for _, node in list(nodes(copy)):
        if node.pop("nullable", None) is True and node is not copy:
            inner = dict(node)
            node.clear()
            node["anyOf"] = [inner, {"type": "null"}]
    return copy


def for_grammar(schema: Node) -> Node:
    """An object that lists its properties gets no others, unless it asks: a small model invents them for ever."""
    copy = portable(schema)
    found = [node for _, node in nodes(copy)]
    # Where several schemas describe one value, narrowing each could leave nothing that is valid.
    simple = not any("allOf" in node or ("properties" in node and node.keys() & _COMBINING) for node in found)
    for node in found:
        _name_properties(copy, node)
        implied = [kind for key, kind in _IMPLIED_TYPES.items() if key in node]
        if implied and (simple or node is copy) and node.keys().isdisjoint({"enum", "const", "allOf", *_COMBINING}):
            node.setdefault("type", implied[0])
        named, required = node.get("properties"), node.get("required", [])
        if simple and isinstance(named, dict) and isinstance(required, list) and set(map(str, required)) <= set(named):
            node.setdefault("additionalProperties", False)
    return copy


def _require(schema: Node, union: Node, tag: Any) -> None:
    """A member's tag tells it from the others, so it is written even if it has a default."""
    members, seen = [union], set()
    for member in members:
        if isinstance(member, dict) and id(member := referred(schema, member)) not in seen:
            seen.add(id(member))
            members += [each for key in ("anyOf", "oneOf") if isinstance(member.get(key), list) for each in member[key]]
            named, required = member.get("properties"), member.get("required", [])
            if isinstance(named, dict) and isinstance(required, list) and str(tag) in named and tag not in required:
                member["required"] = [tag, *required]


def _name_properties(schema: Node, node: Node) -> None:
    """Restate `propertyNames` as properties, where it is just a list or a pattern."""
    if not isinstance(node.get("propertyNames"), dict) or node.keys() & {"properties", "patternProperties"}:
        return
    names, value = referred(schema, node["propertyNames"]), node.get("additionalProperties", True)
    rules = names.keys() - {"type", "title", "description"}
    listed = [names["const"]] if rules == {"const"} else names["enum"] if rules == {"enum"} else None
    if isinstance(listed, list):
        node["properties"] = dict.fromkeys(map(str, listed), value)
    elif rules == {"pattern"}:
        node["patternProperties"] = {str(names["pattern"]): value}
    else:
        return
    node["additionalProperties"] = False
    del node["propertyNames"]
