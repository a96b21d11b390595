"""A Python function or class, described as a tool. It is only read: never called, and not kept.

Where transformers' `get_json_schema` can describe a function, this gives the same, so the prompt is the same too.
That one imports torch, wants every argument documented, and calls an enum, a date or a nested class just "object".
"""

from __future__ import annotations

import collections.abc as abc
import dataclasses
import datetime
import enum
import functools
import inspect
import json
import re
import types
import typing
from contextlib import suppress
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from nbkit.core.errors import InputError
from nbkit.core.messages import is_from
from nbkit.core.schemas.narrowing import portable
from nbkit.core.schemas.reading import Node, nodes, referred

_TYPES: dict[Any, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    type(None): "null",
    **dict.fromkeys((list, tuple, set, frozenset, abc.Sequence, abc.Set, abc.Collection, abc.Iterable), "array"),
    **dict.fromkeys((dict, abc.Mapping), "object"),
}
_FORMATS = {datetime.datetime: "date-time", datetime.date: "date", datetime.time: "time", UUID: "uuid"}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum", "pattern": "pattern"}
_SECTIONS = "Args|Arguments|Parameters|Attributes|Returns?|Yields|Raises|Examples?"
_HEADING = re.compile(rf"^[ \t]*({_SECTIONS})(?::|\n[ \t]*-{{3,}})|^(?=:(param|returns?|raises?)\b)", re.MULTILINE)
_CHOICES = re.compile(r"\(choices:\s*(\[.*\])\)\s*$", re.IGNORECASE)
_CURE = "Use str, int, float, bool, Literal, an enum, a list, a dict, a dataclass or a pydantic class."


def described(function: Any) -> Node:
    """The `name`, `description` and `parameters` of a function, or of a class whose fields are the arguments."""
    name, inner = name_of(function), _without_partial(function)
    if name == "<lambda>":
        raise InputError("A lambda has no name or types to show the model. Define the tool with def.")
    summary, notes, returns = _docstring(inner)
    try:
        if isinstance(function, type) and (parameters := _of_class(function, ())):
            parameters.pop("description", None)
            return {"name": name, "description": summary, "parameters": parameters}
        fields, result = _signature(function, inner)
        tool = {"name": name, "description": summary, "parameters": _object(fields, notes, ())}
    except InputError as error:
        raise InputError(f"In the tool {name}, {error}") from None
    with suppress(InputError):  # nothing depends on what it returns
        if result is not inspect.Signature.empty:
            tool["return"] = {**_schema(_evaluated(result, inner), ()), **({"description": returns} if returns else {})}
    return tool


def name_of(function: Any) -> str:
    return getattr(inner := _without_partial(function), "__name__", type(inner).__name__)


def _without_partial(function: Any) -> Any:
    return _without_partial(function.func) if isinstance(function, functools.partial) else function


def _signature(function: Any, inner: Any) -> tuple[dict[str, tuple[Any, bool]], Any]:
    """Each argument's type and whether it is required, and the result's annotation."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise InputError("the arguments cannot be read. Wrap it in a function of your own, with type hints.") from None
    fields = {}
    for at, (name, each) in enumerate(signature.parameters.items()):
        hint = each.annotation
        unbound = at == 0 and name in ("self", "cls") and hint is each.empty
        if unbound or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) or name in getattr(function, "keywords", ()):
            continue
        if hint is each.empty and (hint := type(each.default)) not in (str, bool, int, float):
            raise InputError(f"{name} has no type hint, so the model cannot know what to pass. Add one: {name}: str.")
        fields[name] = _evaluated(hint, inner), each.default is each.empty
        if is_from(each.default, "pydantic", "FieldInfo"):
            fields[name] = typing.Annotated[fields[name][0], each.default], each.default.is_required()
    return fields, signature.return_annotation


def _evaluated(hint: Any, owner: Any) -> Any:
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    names = getattr(inspect.unwrap(owner), "__globals__", None) or getattr(inspect.getmodule(owner), "__dict__", {})
    return _hints(holder, names)["hint"]


def _hints(holder: Any, names: dict[str, Any] | None = None) -> dict[str, Any]:
    try:
        return typing.get_type_hints(holder, names, include_extras=True)
    except Exception as error:
        raise InputError(f"a type hint cannot be read ({error}). Define or import that type first.") from None


def _object(fields: dict[str, tuple[Any, bool]], notes: dict[str, str], within: tuple[type, ...]) -> Node:
    properties = {}
    for name, (hint, _) in fields.items():
        try:
            properties[name] = schema = _schema(hint, within)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        note = notes.get(name, "")
        if choices := _CHOICES.search(note):
            with suppress(ValueError):
                schema["enum"], note = json.loads(choices[1]), note[: choices.start()].strip()
        if note:
            schema["description"] = note
    required = [name for name, (_, needed) in fields.items() if needed]
    return {"type": "object", "properties": properties, **({"required": required} if required else {})}


def _schema(hint: Any, within: tuple[type, ...]) -> Node:
    """`within` has the classes that this is a field of."""
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any or hint is object:
        return {}
    if kind is typing.Annotated:
        notes = [note for each in inner[1:] if isinstance(note := getattr(each, "description", each), str)]
        schema = _schema(inner[0], within)
        return {**schema, **_bounds(schema, inner[1:]), **({"description": notes[0]} if notes else {})}
    if getattr(kind, "_name", None) in ("Required", "NotRequired"):
        return _schema(inner[0], within)
    if alias := getattr(hint, "__supertype__", None):
        return _schema(alias, within)
    if kind in (typing.Union, types.UnionType):
        options = [_schema(each, within) for each in inner if each is not type(None)]
        plain = all(each.keys() == {"type"} for each in options)
        union = {"type": sorted({str(each["type"]) for each in options})} if plain else {"anyOf": options}
        return {**(options[0] if len(options) == 1 else union), **({"nullable": True} if type(None) in inner else {})}
    if kind is typing.Literal or isinstance(kind, enum.EnumMeta):
        values = [each.value if isinstance(each, enum.Enum) else each for each in inner or hint]
        names = list(dict.fromkeys(_schema(type(each), within)["type"] for each in values))
        return {"type": names[0] if len(names) == 1 else names, "enum": values}
    if isinstance(kind, type) and (known := _of_type(kind, inner, within)):
        return known
    raise InputError(f"the type {inspect.formatannotation(hint)[:80]} has no form in JSON. {_CURE}")


def _bounds(schema: Node, annotations: tuple[Any, ...]) -> Node:
    """Those of pydantic's `Field`, and of the annotated-types package."""
    size = {"array": "Items", "object": "Properties"}.get(str(schema.get("type")), "Length")
    keywords = {**_BOUNDS, "min_length": f"min{size}", "max_length": f"max{size}"}
    rules = (rule for each in annotations for rule in getattr(each, "metadata", None) or [each])
    given = ((keyword, getattr(rule, name, None)) for rule in rules for name, keyword in keywords.items())
    return {keyword: value for keyword, value in given if isinstance(value, (int, float, str))}


def _of_type(kind: type, inner: tuple[Any, ...], within: tuple[type, ...]) -> Node | None:
    if kind in _FORMATS:
        return {"type": "string", "format": _FORMATS[kind]}
    if kind not in _TYPES:
        return {"type": "string"} if issubclass(kind, PurePath) else _of_class(kind, within)
    if not inner:
        return {"type": _TYPES[kind]}
    if _TYPES[kind] == "object":
        return {"type": "object", "additionalProperties": _schema(inner[-1], within)}
    if kind is tuple and ... not in inner:
        return {"type": "array", "prefixItems": [_schema(each, within) for each in inner]}
    return {"type": "array", "items": _schema(inner[0], within)}


def _of_class(kind: Any, within: tuple[type, ...]) -> Node | None:
    """A pydantic class, a dataclass or a `TypedDict`, with the classes of its fields written out in place."""
    if kind in within:
        raise _holds_itself(kind)
    if hasattr(kind, "model_json_schema"):
        return _of_pydantic(kind)
    if dataclasses.is_dataclass(kind):
        fields = [each for each in dataclasses.fields(kind) if each.init]
        required = {each.name: each.default is each.default_factory is dataclasses.MISSING for each in fields}
    elif hasattr(kind, "__required_keys__"):
        required = {name: name in vars(kind)["__required_keys__"] for name in kind.__annotations__}
    else:
        return None
    hints = _hints(kind)
    for name in required:  # a TypedDict does not see these in annotations that are strings
        marker = getattr(typing.get_origin(hints[name]), "_name", None)
        required[name] = {"Required": True, "NotRequired": False}.get(marker or "", required[name])
    return _object({name: (hints[name], required[name]) for name in required}, _docstring(kind)[1], (*within, kind))


def _of_pydantic(kind: Any) -> Node:
    """Chat templates that spell out a schema do not follow `$ref`, and show no type for `anyOf`."""
    try:
        whole = portable(kind.model_json_schema())
    except Exception as error:
        raise InputError(f"there is no JSON schema ({str(error).splitlines()[0]}). {_CURE}") from None

    def write_out(schema: Node, path: frozenset[str]) -> None:
        for _, node in list(nodes(schema)):
            node.pop("title", None)
            if (target := referred(whole, node)) is not node:
                if (name := node.pop("$ref")) in path:
                    raise _holds_itself(kind)
                write_out(copy := json.loads(json.dumps(target)), path | {name})
                node.update({**copy, **node})

    write_out(schema := {key: value for key, value in whole.items() if key != "$defs"}, frozenset())
    for _, node in list(nodes(schema)):
        options = node.get("anyOf", ())
        if len(options) == 2 and options[1] == {"type": "null"}:
            node.update({**node.pop("anyOf")[0], **node, "nullable": True})
            if node.get("default") is None:  # gpt-oss's template fails on it, beside an enum
                node.pop("default", None)
    return schema


def _holds_itself(kind: type) -> InputError:
    return InputError(f"{kind.__name__} is recursive, which few chat templates can show. Pass a JSON schema instead.")


def _docstring(owner: Any) -> tuple[str, dict[str, str], str]:
    """The description, each argument's note, and the result's, in Google's, NumPy's or Sphinx's style."""
    text = inspect.cleandoc(owner.__doc__ or "") if isinstance(owner, type) else inspect.getdoc(owner) or ""
    if dataclasses.is_dataclass(owner) and text.startswith(f"{getattr(owner, '__name__', '')}("):  # made up for it
        text = ""
    summary, *rest = _HEADING.split(text)
    notes, returns = {}, ""
    for heading, field, body in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if field == "param" and (entry := re.match(r":param\s+(?:[^:]*\s)?(\w+):(.*?)(?=^:|\Z)", body, re.S | re.M)):
            notes[entry[1]] = " ".join(entry[2].split())
        elif heading in ("Args", "Arguments", "Parameters", "Attributes"):
            notes |= _entries(body, numpy=bool(re.search(rf"{heading}\n[ \t]*---", text)))
        elif heading == "Returns":
            returns = body.strip()
    return summary.strip(), notes, returns


def _entries(section: str, *, numpy: bool) -> dict[str, str]:
    """An entry begins `name:` or `name (type):`, and its other lines are indented further."""
    entries: dict[str, list[str]] = {}
    lines: list[str] = []
    margin = None
    for line in filter(str.strip, section.splitlines()):
        indent = len(line) - len(line.lstrip())
        margin = indent if margin is None else margin
        entry = re.match(r"\s*(\w+)\s*(?:\(.*?\))?\s*(?::(.*)|$)", line) if indent <= margin else None
        if entry and (numpy or entry[2] is not None):
            lines = entries[entry[1]] = [] if numpy else [entry[2]]
        else:
            lines.append(line)
    return {name: " ".join(map(str.strip, lines)).strip() for name, lines in entries.items()}
