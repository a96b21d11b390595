"""One call that a model wrote, and whether it fits its tool."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.filled import Span
from nbkit.core.messages import Message, tool_result
from nbkit.core.schemas.narrowing import with_nulls
from nbkit.core.schemas.reading import Node
from nbkit.core.schemas.validation import violation
from nbkit.core.tools import callable_tools

Tools: TypeAlias = Sequence[Mapping[str, Any]]
"""In OpenAI's form: `{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`."""

ID_CHARS = 9  # Mistral's templates take no other length
_OPENING_KEYWORDS = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model wrote. nbkit never runs it.

    A span is a start and an end in the generation's `text`.

    Attributes:
        name: The tool's name. It is empty if the call broke off before it.
        arguments: The arguments. Of a broken call, those that could be read whole.
        id: What a tool's result refers to, as its `tool_call_id`.
        text: The call as the model wrote it, with its markers.
        problem: What is wrong, if it is cut off or malformed, names no tool, or does not fit the tool's schema.
        readable: False if it is cut off or malformed.
        span: Where `text` is.
        name_span: Where the name is.
        argument_spans: Where each argument's value is, with any quotes.

    Examples:
        >>> call = nbkit.ToolCall(name="weather", arguments={"city": "Oslo"})
        >>> print(call, call.problem)
        weather(city="Oslo") None
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    text: str = field(default="", repr=False)
    problem: str | None = None
    readable: bool = field(default=True, repr=False)
    span: Span | None = field(default=None, repr=False)
    name_span: Span | None = field(default=None, repr=False)
    argument_spans: dict[str, Span] = field(default_factory=dict, repr=False)

    def result_message(self, value: Any) -> Message:
        """The message that gives the model this call's result. A call that is not `readable` takes none.

        Args:
            value: What the tool returned: text, or anything that JSON can hold.

        Examples:
            >>> nbkit.ToolCall(name="weather", id="a1b2c3d4e").result_message({"degrees": 4})["content"]
            '{"degrees": 4}'
        """
        if not self.readable:
            raise InputError(
                f"This call takes no result, since the model's turn has it only as text. {self.problem} "
                "Generate again, or tell the model its problem in a user's message."
            )
        return tool_result(self.id, self.name, value)

    def __str__(self) -> str:
        given = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self.arguments.items())
        return f"{self.name}({', '.join(given)})"


def new_id(*parts: object) -> str:
    """The same for the same parts, so that a repeated chat has the same prompts."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:ID_CHARS]


def parameters_of(tools: Tools) -> dict[str, Node]:
    """Each tool's schema, by its name. As with a function, it takes no argument that it does not list."""
    schemas = {tool["function"]["name"]: with_nulls(tool["function"].get("parameters") or {}) for tool in tools}
    for schema in schemas.values():
        if schema.keys().isdisjoint(_OPENING_KEYWORDS):
            named = {**schema.get("properties", {})}
            named |= {key: {} for key in schema.get("required") or () if key not in named}
            schema.update(type="object", properties=named, additionalProperties=False)
    return schemas


def callable_parameters(tools: Sequence[Node], choice: str) -> dict[str, Node]:
    """Those of the tools that `tool_choice` allows."""
    allowed = {tool["name"] for tool in callable_tools(tools, choice)}
    return {name: schema for name, schema in parameters_of(tools).items() if name in allowed}


def misfit(name: str, arguments: dict[str, Any], schemas: Mapping[str, Node]) -> str | None:
    """Why no tool could take this call."""
    if (schema := schemas.get(name)) is None:
        return f"There is no tool named {name[:80]}.{did_you_mean(name[:80], schemas)}"
    named = schema.get("properties", {})
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    if is_closed and (extra := arguments.keys() - named.keys()):
        return f"{name} has no argument {min(extra)[:80]}.{did_you_mean(min(extra)[:80], named)}"
    reason = violation(arguments, schema)
    return reason and f"The arguments do not fit {name}: {reason}."
