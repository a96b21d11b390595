"""One call that a model wrote, and whether it fits its tool."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nbkit.core.errors import did_you_mean
from nbkit.core.filled import Span
from nbkit.core.schemas.reading import Node
from nbkit.core.schemas.validation import violation

Tools: TypeAlias = Sequence[Mapping[str, Any]]
"""In OpenAI's form: `{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`."""

ID_CHARS = 9  # Mistral's templates take no other length


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model wrote. nbkit never runs it.

    A span is a start and an end in the generation's `text`. A server that parses calls itself may give none.

    Attributes:
        name: The tool's name. It is empty if the call broke off before it.
        arguments: The arguments. Of a broken call, those that could be read whole.
        id: What a tool's result refers to, as its `tool_call_id`.
        text: The call as the model wrote it, with its markers.
        problem: What is wrong, if it is cut off or malformed, names no tool, or does not fit the tool's schema.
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
    span: Span | None = field(default=None, repr=False)
    name_span: Span | None = field(default=None, repr=False)
    argument_spans: dict[str, Span] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        given = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self.arguments.items())
        return f"{self.name}({', '.join(given)})"


def call_from_json(stored: Mapping[str, Any]) -> ToolCall:
    """From a call's `vars`, after JSON has made lists of its spans."""
    spans = {name: stored[name] and _span(stored[name]) for name in ("span", "name_span")}
    values = {key: _span(span) for key, span in stored["argument_spans"].items()}
    return ToolCall(**{**stored, **spans, "argument_spans": values})


def _span(stored: Sequence[int]) -> Span:
    start, end = stored
    return int(start), int(end)


def new_id(*parts: object) -> str:
    """The same for the same parts, so that a repeated chat has the same prompts."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:ID_CHARS]


def parameters_of(tools: Tools) -> dict[str, Node]:
    """Each tool's schema, by its name."""
    return {tool["function"]["name"]: tool["function"].get("parameters") or {"properties": {}} for tool in tools}


def misfit(name: str, arguments: dict[str, Any], tools: Tools) -> str | None:
    """Why no tool could take this call."""
    schemas = parameters_of(tools)
    if (schema := schemas.get(name)) is None:
        return f"There is no tool named {name[:80]}.{did_you_mean(name[:80], schemas)}"
    named = schema.get("properties")
    is_open = not schema.keys().isdisjoint({"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf"})
    if isinstance(named, dict) and not is_open and (extra := arguments.keys() - {*named, *schema.get("required", ())}):
        return f"{name} has no argument {min(extra)[:80]}.{did_you_mean(min(extra)[:80], named)}"
    reason = violation(arguments, schema)
    return reason and f"The arguments do not fit {name}: {reason}."
