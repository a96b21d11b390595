"""Which of an answer's values the schema held to a list, such as an enum or a boolean, and to what list."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import chain, islice, product, takewhile
from typing import Any, TypeAlias

from nbkit.core.json_reader import JsonValue
from nbkit.core.schemas.narrowing import for_grammar
from nbkit.core.schemas.reading import Node, nodes, referred

Form: TypeAlias = tuple[Node, ...]
"""One way to meet a schema: all of these hold. Their unions and references are spelt out already."""

_MAX_FORMS = 4096
_LISTED: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_KINDS = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "pattern")


def has_enums(schema: Node) -> bool:
    return any(node.keys() & {"enum", "const"} or "boolean" in _types(node) for _, node in nodes(schema))


def enums_in(answer: JsonValue, schema: Node) -> dict[JsonValue, list[str]]:
    """For each whole value that is one of a list, that list as JSON texts, given what was written before it."""
    if not has_enums(schema):
        return {}
    walk = _Walk(for_grammar(schema))
    walk.fitting(answer, walk.forms([walk.schema]))
    return walk.found


def spelt(value: Any) -> str:
    """As a constrained answer has it."""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)


class _Walk:
    def __init__(self, schema: Node) -> None:
        self.schema = schema
        self.found: dict[JsonValue, list[str]] = {}
        self._forms: dict[int, list[Form]] = {}
        self._options: dict[int, list[str] | None] = {}
        self._unique: dict[tuple[int, ...], Form] = {}

    def fitting(self, value: JsonValue, forms: list[Form], *, in_union: bool = False) -> set[int]:
        """The ids of the forms that the value meets. A union's other members offer no options from then on.

        Outside a union nothing depends on that, so it is not checked.
        """
        forms = list({id(form): form for form in forms}.values())
        lists = [self._listed(form) for form in forms]
        if forms and None not in lists:
            options = list(dict.fromkeys(option for each in lists for option in each or ()))
            if value.whole and spelt(value.value) in options:
                self.found[value] = options
        else:
            forms = [form for form in forms if all(_is_of_type(value.value, node) for node in form)]
            seen: set[str | int] = set()
            for key, member in value.members:
                forms = [form for form in forms if len(forms) > 1 and _is_next(form, key, seen)] or forms
                inner = [self.forms([part for node in form for part in _parts_at(node, key)]) for form in forms]
                met = self.fitting(member, [*chain(*inner)], in_union=in_union or len(forms) > 1)
                forms = [form for form, each in zip(forms, inner, strict=True) if not met.isdisjoint(map(id, each))]
                seen.add(key)
        return {id(form) for form in forms if not (in_union and value.whole) or self._admits(form, value.value)}

    def forms(self, parts: list[Any]) -> list[Form]:
        """The ways to meet all of these schemas. Equal forms are one object."""
        return self._joined([self._spelt_out(part) for part in parts])

    def _joined(self, choices: list[list[Form]]) -> list[Form]:
        """One form from each list, in every way."""
        ways = ({id(node): node for node in chain(*way)} for way in islice(product(*choices), _MAX_FORMS))
        return [self._unique.setdefault(tuple(way), tuple(way.values())) for way in ways]

    def _spelt_out(self, node: Any) -> list[Form]:
        if not isinstance(node, dict):
            return [] if node is False else [()]
        if id(node) not in self._forms:
            self._forms[id(node)] = []  # a schema that is a member of itself adds nothing
            target = self.schema if node.get("$ref") == "#" else referred(self.schema, node)
            choices: list[list[Form]] = [
                [(node,)],
                self.forms([*_list(node, "allOf"), *([] if target is node else [target])]),
            ]
            for members in filter(None, (_list(node, "anyOf"), _list(node, "oneOf"))):
                choices.append([form for member in members for form in self._spelt_out(member)])
            self._forms[id(node)] = self._joined(choices)
        return self._forms[id(node)]

    def _listed(self, form: Form) -> list[str] | None:
        if id(form) not in self._options:
            lists = [each for node in form if (each := _list_of(node)) is not None]
            others = [set(map(spelt, each)) for each in lists[1:]]
            fitting = (spelt(each) for each in (lists or [[]])[0] if all(_meets(each, node) for node in form))
            self._options[id(form)] = [text for text in fitting if all(text in o for o in others)] if lists else None
        return self._options[id(form)]

    def _admits(self, form: Form, value: Any) -> bool:
        listed = self._listed(form)
        return all(_meets(value, node) for node in form) if listed is None else spelt(value) in listed


def _list(node: Node, key: str) -> list[Any]:
    return node[key] if isinstance(node.get(key), list) else []


def _types(node: Node) -> list[str]:
    return [node["type"]] if isinstance(node.get("type"), str) else list(map(str, _list(node, "type")))


def _list_of(node: Node) -> list[Any] | None:
    if node.keys() & {"const", "enum"}:
        return [node["const"]] if "const" in node else _list(node, "enum")
    types = _types(node)
    return [each for kind in types for each in _LISTED[kind]] if types and _LISTED.keys() >= set(types) else None


def _is_of_type(value: Any, node: Node) -> bool:
    kind = "integer" if isinstance(value, float) and value.is_integer() else _KINDS.get(type(value), "null")
    return not (types := _types(node)) or kind in types or (kind == "integer" and "number" in types)


def _meets(value: Any, node: Node) -> bool:
    """But for its members, and for any list."""
    bounds = {key: node[key] for key in _BOUNDS if key in node}
    return _is_of_type(value, node) and (not bounds or _is_valid(value, bounds))


def _is_valid(value: Any, schema: Node) -> bool:
    import jsonschema

    try:
        return bool(jsonschema.Draft202012Validator(schema).is_valid(value))
    except Exception:  # such as a pattern that only Rust reads
        return True


def _parts_at(node: Node, key: str | int) -> Iterator[Any]:
    """The schemas of one member."""
    if isinstance(key, int):
        old_tuple = isinstance(node.get("items"), list)
        first, rest = ("items", "additionalItems") if old_tuple else ("prefixItems", "items")
        yield node[first][key] if key < len(_list(node, first)) else node.get(rest, True)
        return
    named, patterns = (node.get(each) or {} for each in ("properties", "patternProperties"))
    parts = [part for pattern, part in patterns.items() if _is_valid(key, {"pattern": pattern})]
    yield from [named[key], *parts] if key in named else parts or [node.get("additionalProperties", True)]


def _is_next(form: Form, key: str | int, seen: set[str | int]) -> bool:
    """Properties are written in their order, and none that is required is passed over."""
    before = ((node, takewhile(lambda name: name != key, node.get("properties") or ())) for node in form)
    return all(name in seen for node, names in before for name in names if name in _list(node, "required"))
