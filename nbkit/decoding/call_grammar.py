"""The grammar of one valid tool call in a family's format, in llguidance's Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from nbkit.core.call_format import ANY, ID, NAME, TYPES, CallFormat
from nbkit.core.calls.tool_call import ID_CHARS
from nbkit.core.schemas import reading
from nbkit.core.schemas.reading import Node

Pieces: TypeAlias = Callable[[str], list[str | int]]
"""Splits a marker into text and the ids of its control tokens."""

_ANYTHING = "(?s:.*)"
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = "([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]"
_FORMATS = {
    "date": _DATE,
    "time": f"{_TIME}Z",
    "date-time": f"{_DATE}T{_TIME}(Z|[+-][01][0-9]:[0-5][0-9])",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[A-Za-z0-9_.+-]+@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
}
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
# What only a grammar of JSON itself can follow.
_JSON_ONLY = {
    *("allOf", "not", "if", "patternProperties", "propertyNames", "minProperties", "maxProperties", "uniqueItems"),
    *("contains", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}


def call_grammar(
    known: CallFormat, schemas: Mapping[str, Node], pieces: Pieces, end_ids: Collection[int], layout: Node
) -> str:
    """`schemas` are the tools' parameters, by name, and `layout` is how JSON is spaced.

    Raises a `ValueError` for a schema that this format cannot be held to.
    """
    rules = _Rules(pieces, layout)
    heads = [head for head in known.heads if ANY not in head]
    closing = pieces(known.tail + known.closing + known.ending)
    end = next((at for at, piece in enumerate(closing) if piece in end_ids), None)
    tail = rules.joined(pieces(known.tail + known.closing) if end is None else closing[:end])
    calls = []
    for name, schema in schemas.items():
        starts = (known.opening + head + known.before_arguments for head in heads)
        start = _one_of([rules.literal(each.replace(NAME, name)) for each in starts])
        try:
            calls.append(rules.add(f"{start} {_Arguments(rules, known, schema).all()}"))
        except ValueError as error:
            raise ValueError(f"in {name}, {error}") from None
    last = rules.literal("}") if known.style == "object" else ""
    return "\n".join([f"start: {_one_of(calls)} {last} {tail}", *rules.lines])


def _one_of(options: Sequence[str]) -> str:
    if not options:
        raise ValueError("no value can meet the schema")
    return f"({' | '.join(dict.fromkeys(options))})"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _spellings(value: Any) -> list[str]:
    """Templates write `false` or `False`. A model that was kept from its own would take `true` as readily."""
    return [json.dumps(value, ensure_ascii=False), repr(value)]


def _either(value: Any) -> str:
    return _one_of(list(map(_text, _spellings(value))))


def _regex(pattern: str) -> str:
    return "/" + re.sub(r"\\.|/|\n", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern) + "/"


class _Rules:
    def __init__(self, pieces: Pieces, layout: Node) -> None:
        self.pieces, self._layout = pieces, layout
        self.lines: list[str] = []

    def add(self, body: str, kind: str = "rule") -> str:
        """`kind` begins its name. One in capitals makes a terminal."""
        self.lines.append(f"{kind}_{len(self.lines)}: {body}")
        return f"{kind}_{len(self.lines) - 1}"

    def literal(self, marker: str) -> str:
        parts = (self.joined(self.pieces(part)) for part in marker.split(ID))
        return f" /[A-Za-z0-9]{{{ID_CHARS}}}/ ".join(parts)

    def joined(self, pieces: Sequence[str | int]) -> str:
        return " ".join(f"<[{piece}]>" if isinstance(piece, int) else _text(piece) for piece in pieces)

    def json(self, schema: Node, node: Node) -> str:
        """A `node` of the schema, which may refer to any other."""
        if node is not schema and any("$ref" in each for _, each in reading.nodes(node)):
            node = json.loads(json.dumps({"allOf": [node], "$defs": {"whole": schema}}))
            for _, each in reading.nodes(node):
                if str(each.get("$ref")).startswith("#"):
                    each["$ref"] = f"#/$defs/whole{each['$ref'][1:]}"
        return self.add(f"%json {json.dumps({**node, 'x-guidance': self._layout})}")

    def string(self, node: Node, without: Sequence[str], after: str) -> str:
        """A string with no escapes, and the marker `after` it, which must be one terminal for the lexer to stop."""
        shortest, longest = node.get("minLength", 0), node.get("maxLength", "")
        limits = [f"(?s:.{{{shortest},{longest}}})"]
        if pattern := node.get("pattern") or (node.get("format") in _FORMATS and f"^{_FORMATS[node['format']]}$"):
            start = "" if pattern.startswith("^") else _ANYTHING
            end = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else _ANYTHING
            limits.append(f"{start}(?:{pattern[not start : len(pattern) - (not end)]}){end}".replace(r"\d", "[0-9]"))
        anything = _regex(_ANYTHING)
        body = " & ".join([*map(_regex, limits), *(f"~({anything} {_text(each)} {anything})" for each in without)])
        first, *rest = self.pieces(after)
        if isinstance(first, str):
            return f"{self.add(f'({body}) {_text(first)}', 'TEXT')} {self.joined(rest)}"
        return f"{self.add(body, 'TEXT')} {self.joined([first, *rest])}"


class _Arguments:
    """The grammar of one tool's arguments."""

    def __init__(self, rules: _Rules, known: CallFormat, schema: Node) -> None:
        self._rules, self._known, self._schema = rules, known, schema
        self._is_python = known.style == "python"
        self._comma, self._colon = (", ", ": ") if self._is_python else (",", ":")
        self._named: dict[str, str] = {}
        self._waiting: list[tuple[int, Node]] = []

    def all(self) -> str:
        rules, known = self._rules, self._known
        if known.style in ("json", "object"):
            return rules.json(self._schema, self._schema)
        options = []
        for node in self._alternatives(self._schema):
            if known.style == "tags":
                options.append(self._members(node, self._tagged, known.between))
            elif self._is_python:
                keywords = self._members(node, lambda key, part: f"{_text(f'{key}=')} {self._value(part)}", ", ")
                options.append(f'"(" {keywords} ")"')
            else:
                options.append(self._object(node))
        for line, node in self._waiting:  # it grows
            rules.lines[line] += _one_of(list(map(self._single, self._alternatives(node))))
        return _one_of(options)

    def _alternatives(self, node: Any) -> list[Node]:
        found = list(reading.alternatives(self._schema, node if isinstance(node, dict) else {}))
        if hard := {key for each in found for key in each.keys() & {*_JSON_ONLY, "$ref"} if each[key] is not False}:
            raise ValueError(f"{min(hard)} cannot be followed, since this model does not write arguments as JSON")
        return found

    def _members(self, node: Node, member: Callable[[str, Any], str], between: str) -> str:
        """The listed properties in order, with any that is not required left out."""
        required = node.get("required", [])
        named = {**node.get("properties", {})}
        named |= {key: node.get("additionalProperties", {}) for key in required if key not in named}
        keys = [
            key
            for key in (sorted(named, key=str.lower) if self._known.sorts_keys else named)
            if named[key] is not False
        ]
        members, comma = [self._rules.add(member(key, named[key])) for key in keys], self._rules.literal(between)
        later = [f"({comma} {each}){'?' * (key not in required)}" for key, each in zip(keys, members, strict=True)]
        last_first = next((at for at, key in enumerate(keys) if key in required), len(keys))
        options = [" ".join([each, *later[at + 1 :]]) for at, each in enumerate(members[: last_first + 1])]
        return _one_of(options) + "?" * (last_first == len(keys)) if options else '""'

    def _tagged(self, key: str, part: Any) -> str:
        rules, known, options = self._rules, self._known, []
        starts = {kind: known.before_key + key + assign for kind, assign in zip(TYPES, known.assigns, strict=True)}
        markers = known.after_value.strip(), known.before_key.strip()
        for node in reading.alternatives(self._schema, part if isinstance(part, dict) else {}):
            kinds, listed = reading.types_of(self._schema, node), reading.listed_values(node)
            if listed is None and kinds <= _CONSTANTS.keys():
                listed = [value for kind in kinds for value in _CONSTANTS[kind]]
            if listed is not None:
                for value in listed:
                    start = rules.literal(starts[reading.json_type(value)])
                    written = [value] if isinstance(value, str) else _spellings(value)
                    options += [f"{start} {self._followed(each, known.after_value)}" for each in written]
                continue
            # Where the format does not name a value's type, any text is a string too.
            for kind in ["string"] if "string" in kinds and len(set(known.assigns)) == 1 else sorted(kinds):
                if kind == "string":
                    self._alternatives(node)
                    value = rules.string(node, markers, known.after_value)
                else:
                    value = f"{rules.json(self._schema, {'type': kind, **node})} {rules.literal(known.after_value)}"
                options.append(f"{rules.literal(starts[kind])} {value}")
        return _one_of(options)

    def _followed(self, data: str, marker: str) -> str:
        first, *rest = self._rules.pieces(marker)
        return self._rules.joined([data + first, *rest] if isinstance(first, str) else [data, first, *rest])

    def _value(self, part: Any) -> str:
        """A rule that is written later, since a schema may refer to itself."""
        node = part if isinstance(part, dict) else {}
        if (key := json.dumps(node)) not in self._named:
            self._named[key] = self._rules.add("")
            self._waiting.append((len(self._rules.lines) - 1, node))
        return self._named[key]

    def _single(self, node: Node) -> str:
        listed = reading.listed_values(node)
        if listed is not None:
            return _one_of(list(map(self._constant, listed)))
        return _one_of([self._typed(kind, node) for kind in sorted(reading.types_of(self._schema, node))])

    def _typed(self, kind: str, node: Node) -> str:
        rules, quote = self._rules, self._known.quote
        if kind == "object":
            return self._object(node)
        if kind == "array":
            return self._array(node)
        if kind in _CONSTANTS:
            return _one_of(list(map(self._constant, _CONSTANTS[kind])))
        if kind == "string" and quote:
            return f"{rules.literal(quote)} {rules.string(node, [quote], quote)}"
        as_json = rules.json(self._schema, {"type": kind, **node})
        if kind != "string":
            return as_json
        return _one_of([as_json, _text("'") + " " + rules.string(node, ["'", "\\", "\n", "\r", "\0"], "'")])

    def _object(self, node: Node) -> str:
        others = node.get("additionalProperties", True)
        if node.get("properties") or node.get("required") or others is False:
            members = self._members(node, lambda key, part: f"{self._key(key)} {self._value(part)}", self._comma)
        else:
            key = r"""/("\w+"|'\w+'): /""" if self._is_python else r"/\w+:/"
            member = self._rules.add(f"{key} {self._value(others)}")
            members = f"({member} ({_text(self._comma)} {member})*)?"
        return f'"{{" {members} "}}"'

    def _array(self, node: Node) -> str:
        first, comma = list(map(self._value, node.get("prefixItems", []))), _text(self._comma)
        fewest, most = node.get("minItems", 0), node.get("maxItems")
        if node.get("items") is False or (most is not None and most <= len(first)):
            return f'"[" {f" {comma} ".join(first[:most])} "]"'
        item = self._value(node.get("items"))
        fixed = first or [item]
        more = f"({comma} {item}){{{max(0, fewest - len(fixed))},{'' if most is None else most - len(fixed)}}}"
        return f'"[" ({f" {comma} ".join(fixed)} {more * (most != len(fixed))}){"?" * (not fewest)} "]"'

    def _key(self, key: str) -> str:
        written = _spellings(key) if self._is_python or not re.fullmatch(r"[\w.-]+", key) else [key]
        return _one_of([_text(each + self._colon) for each in written])

    def _constant(self, value: Any) -> str:
        comma, quote = f" {_text(self._comma)} ", self._rules.literal(self._known.quote)
        if isinstance(value, list):
            return f'"[" {comma.join(map(self._constant, value))} "]"'
        if isinstance(value, dict):
            return f'"{{" {comma.join(f"{self._key(key)} {self._constant(each)}" for key, each in value.items())} "}}"'
        if isinstance(value, str):
            return f"{quote} {self._followed(value, self._known.quote)}" if quote else _either(value)
        return _either(value)
