"""Messages with images, sound or tool calls, as servers take them."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable
from typing import Any

from nbkit.core import checks
from nbkit.core.messages import Message, Part, as_parts, text_of, thought_of
from nbkit.media.images import encoded


def base64_file(part: Part) -> str:
    """PNG or WAV, in base64. PNG loses nothing, so a server sees the pixels that an engine would."""
    if part["type"] == "image":
        return encoded(part["image"], compress_level=1)
    return base64.b64encode(part["audio"].wav()).decode()


def openai_messages(messages: list[Message], detail: str) -> list[Message]:
    def sent(part: Part) -> dict[str, Any]:
        if part["type"] == "image":
            level = {} if detail == "auto" else {"detail": detail}
            return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64_file(part)}", **level}}
        if part["type"] == "audio":
            return {"type": "input_audio", "input_audio": {"data": base64_file(part), "format": "wav"}}
        return part

    def message(each: Message) -> Message:
        if isinstance(content := each.get("content"), list):
            content = list(map(sent, content))
        return _with_calls({**each, "content": _as_json(content) if isinstance(content, dict) else content}, _as_json)

    return list(map(message, messages))


def ollama_messages(messages: list[Message]) -> list[Message]:
    """A message's images are listed beside its text, where `[img]` marks the place of each."""

    def sent(message: Message) -> Message:
        images = [base64_file(part) for part in as_parts(message["content"]) if part["type"] == "image"]
        own = {
            "images": images,
            "thinking": thought_of(message),
            "tool_name": message["role"] == "tool" and message.get("name"),
        }
        plain = {**message, "content": text_of(message["content"], {"image": "[img]"})}
        return _with_calls(plain | {name: value for name, value in own.items() if value}, _from_json)

    return list(map(sent, messages))


def _with_calls(message: Message, form: Callable[[Any], Any]) -> Message:
    """With its calls' arguments in the `form` that a server takes: OpenAI's are JSON text, and Ollama's a dict."""
    if not message.get("tool_calls"):
        return message
    try:
        calls = [
            {**call, "function": {**call["function"], "arguments": form(call["function"].get("arguments", {}))}}
            for call in message["tool_calls"]
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        wanted = "a list like [{'type': 'function', 'function': {'name': ..., 'arguments': {...}}}]"
        checks.refuse("tool_calls", wanted, message["tool_calls"])
    return {**message, "tool_calls": calls}


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _from_json(arguments: Any) -> Any:
    return json.loads(arguments) if isinstance(arguments, str) else arguments
