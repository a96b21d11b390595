"""How a kind of server spells the options of `generate`. Its table gives both what it honours and what it is sent."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from nbkit.core import checks
from nbkit.core.config import GenerationConfig


class Field(NamedTuple):
    """An option in a request's body.

    Attributes:
        name: The server's name for it.
        encode: From nbkit's value to the server's.
        off: What the server takes for "off". It is sent, so that the server's own default does not apply.
    """

    name: str
    encode: Callable[[Any], Any] = lambda value: value
    off: Any = None

    def sent(self, value: Any) -> Any:
        return self.off if value is None or (value == 0 and self.off is not None) else self.encode(value)


Fields: TypeAlias = Mapping[str, Field | None]
"""Every option that a kind of server honours. `None` marks one that shapes the request in the kind's own code."""


def json_schema_format(schema: object) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


OPENAI: Fields = {
    "temperature": Field("temperature", off=1),
    "top_p": Field("top_p", off=1),
    "presence_penalty": Field("presence_penalty"),
    "frequency_penalty": Field("frequency_penalty"),
    "seed": Field("seed"),
    "schema": Field("response_format", json_schema_format),
    **dict.fromkeys(("system", "raw", "top_logprobs", "tools", "tool_choice")),
}
LLAMA_CPP: Fields = {
    **OPENAI,
    "top_k": Field("top_k", off=0),
    "min_p": Field("min_p"),
    "repetition_penalty": Field("repeat_penalty"),
    "seed": Field("seed", lambda seed: checks.whole("On this server, seed", seed, 0, 2**32 - 2)),
}
"""What llama-server and Ollama share."""


def body_of(config: GenerationConfig, fields: Fields) -> dict[str, Any]:
    """The fields of a request. One with no value is left out."""
    sent = ((field.name, field.sent(getattr(config, option))) for option, field in fields.items() if field)
    body = {name: value for name, value in sent if value is not None}
    if 0 in (config.temperature, config.top_p):  # many servers refuse a top_p of 0
        body |= {"temperature": 0, "top_p": 1}
    return body
