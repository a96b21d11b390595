"""The forms that `tools` and `tool_choice` may take, each brought to one plain form."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from itertools import islice
from typing import Any

from nbkit.core import checks, constraints
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.files import read_text
from nbkit.core.functions import described, name_of
from nbkit.core.schemas import reading
from nbkit.core.schemas.reading import Node

MAX_TOOLS = 128
MODES = ("auto", "required", "none")
_NAME = re.compile(r"[\w.-]{1,128}")
_PARAMETERS = ("parameters", "input_schema", "inputSchema")  # OpenAI's word, Anthropic's and MCP's
_EXAMPLE = (
    'A tool looks like {"name": "get_weather", "description": "...", '
    '"parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}.'
)


def tools(name: str, value: object) -> tuple[Node, ...] | None:
    """Each as `{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`."""
    given = [each for item in _listed(name, value) for each in (_read(name, item) if _is_text(item) else [item])]
    _listed(name, given)
    plain = [described(each) if callable(each) else each for each in given]
    checks.json_size(name, plain, constraints.MAX_CHARS)
    functions = [_function(f"Tool {number}", each) for number, each in enumerate(plain, 1)]
    names = [each["name"] for each in functions]
    if twice := [each for each in names if names.count(each) > 1]:
        raise InputError(f"Two tools are called {twice[0]}, so a call would not say which it means. Rename one.")
    return tuple({"type": "function", "function": each} for each in functions) or None


def tool_choice(name: str, value: Any) -> str:
    """A tool may also be chosen by its function, or by a dict that has its name."""
    if isinstance(value, Mapping):
        inner = value.get("function", value)
        value = inner.get("name", value) if isinstance(inner, Mapping) else value
    value = "auto" if value is None else name_of(value) if callable(value) else value
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        checks.refuse(name, "auto, required, none or a tool's name", value)
    return str(value)


def check_choice(offered: Sequence[Node] | None, choice: str) -> None:
    names = [each["function"]["name"] for each in offered or ()]
    if not names and choice not in ("auto", "none"):
        raise InputError(f"tool_choice is {choice}, but there are no tools to call. Pass tools too.")
    if choice not in (*MODES, *names):
        some = ", ".join(names[:8]) + ", ..." * (len(names) > 8)
        hint = did_you_mean(choice, [*MODES, *names]) or f" Use auto, required, none or one of {some}."
        raise InputError(f"tool_choice is {choice}, and no tool has that name.{hint}")


def callable_tools(offered: Sequence[Node] | None, choice: str) -> list[Node]:
    """The `function` part of each tool that an answer may call."""
    functions = [each["function"] for each in offered or ()]
    return [each for each in functions if choice in ("auto", "required", each["name"])]


def _listed(name: str, value: object) -> list[Any]:
    items = list(islice(value, MAX_TOOLS + 1)) if isinstance(value, (list, tuple, ValuesView, Iterator)) else [value]
    if len(items) > MAX_TOOLS:
        raise InputError(f"{name} has too many entries: the limit is {MAX_TOOLS}. Offer fewer at once.")
    return items


def _is_text(value: object) -> bool:
    return isinstance(value, (str, os.PathLike))


def _read(name: str, value: Any) -> list[Any]:
    """The tools in some JSON, or in a file of it."""
    if isinstance(value, str) and value.isidentifier() and not os.path.exists(value):  # noqa: PTH110
        raise InputError(f"{name} has the text {value[:60]!r}. Pass the function itself, without quotes, or a schema.")
    inline = isinstance(value, str) and value.lstrip().startswith(("{", "["))
    return _listed(name, constraints.parsed(name, value if inline else read_text(value, name)))


def _function(label: str, given: object) -> Node:
    """What is given keeps its keys and their order, since templates write it into the prompt."""
    if not isinstance(given, Mapping):
        checks.refuse(label, "a function (not its result), a class or a dict that describes one", given)
    tool = checks.json_object(label, given)
    if isinstance(tool.get("function"), dict):
        tool = tool["function"]
    elif "properties" in tool and "title" in tool and "name" not in tool:  # a class's JSON schema
        tool = {"name": tool.pop("title"), "description": tool.pop("description", ""), "parameters": tool}
    elif tool.get("type") == "function":
        del tool["type"]
    if not isinstance(name := tool.get("name"), str):
        raise InputError(f"{label} has no name. {_EXAMPLE}")
    if not _NAME.fullmatch(name) or name in MODES:
        checks.refuse(f"{label}'s name", "1 to 128 letters, digits, _, - or ., and not auto, required or none", name)
    tool = {"parameters" if key in _PARAMETERS else key: value for key, value in tool.items()}
    if "parameters" not in tool:
        for key in sorted(tool.keys() - {"name", "description", "strict", "return"}):
            raise InputError(f"The tool {name} has {key[:60]!r}, but no parameters. {_EXAMPLE}")
    tool["description"] = checks.text(f"The description of {name}", tool.get("description") or "")
    tool["parameters"] = _parameters(f"The schema of {name}'s parameters", tool.get("parameters") or {})
    return tool


def _parameters(label: str, schema: object) -> Node:
    import jsonschema

    if not isinstance(schema, dict):
        checks.refuse(label, "a dict", schema)
    reading.check_keywords(label, schema)
    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except (jsonschema.SchemaError, TypeError, AttributeError) as error:
        path = "/".join(["#", *map(str, getattr(error, "absolute_path", ["$schema"]))])[:200]
        problem = str(getattr(error, "message", error))[:200]
        if path.endswith("/type"):
            problem = "a type is string, integer, number, boolean, array, object or null"
        raise InputError(f"{label} is not valid at {path}: {problem}. Correct it there.") from None
    if schema.setdefault("type", "object") != "object":
        raise InputError(f"{label} must have the type object, with a property for each argument. {_EXAMPLE}")
    schema.setdefault("properties", {})
    return schema
