"""The forms a prompt may take."""

from __future__ import annotations

import dataclasses
import enum
import json
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import takewhile
from pathlib import PurePath
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.filled import joined

_SMALLEST_ARRAY_SIDE = 8

Part: TypeAlias = dict[str, Any]
"""`{"type": kind, kind: value}`, where the kind is "text", "image" (a PIL image) or "audio" (an `Audio`)."""
Content: TypeAlias = str | list[Part]

Message: TypeAlias = dict[str, Any]
PromptLike: TypeAlias = str | Sequence[Any]
Prompt: TypeAlias = str | tuple[int, ...] | list[Message]
"""A checked prompt: text, token ids, or chat messages whose content is text or, if it has media, a list of parts.

A turn that only calls tools has `None`, and a tool's result may be a dict.
"""


def media_in(prompt: Prompt | None, kind: str) -> list[Any]:
    """A checked prompt's images, or its sounds, in order."""
    messages = prompt if isinstance(prompt, list) else []
    return [part[kind] for message in messages for part in as_parts(message["content"]) if part["type"] == kind]


def is_continued(prompt: Prompt | None) -> bool:
    """Whether it ends in the assistant's own turn, which the model continues. A tool call ends a turn."""
    last = prompt[-1] if isinstance(prompt, list) and len(prompt) > 1 else {}
    return last.get("role") == "assistant" and not last.get("tool_calls")


def thought_of(message: Message) -> str | None:
    """A message's thought, under any of the keys that templates and servers use."""
    thoughts = (message.get(name) for name in ("reasoning_content", "thinking", "reasoning"))
    return next((thought for thought in thoughts if isinstance(thought, str)), None)


def tool_result(call_id: str | None, name: str, value: Any) -> Message:
    """The message that answers a call. What is not text goes as JSON, the one form that every template takes."""
    if isinstance(value, Exception):
        value = f"{type(value).__name__}: {value}"
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The result of {name} has no form in JSON ({error}). Turn it into text first.") from None
    known = {"tool_call_id": call_id} if call_id else {}
    return {"role": "tool", **known, "name": name, "content": checks.text(f"The result of {name}", text)}


def _plain(value: Any) -> object:
    if is_from(value, "pandas", "DataFrame"):
        return json.loads(
            value.reset_index(drop=not any(value.index.names)).to_json(orient="records", date_format="iso")
        )
    if is_from(value, "pandas", "Series"):
        return json.loads(value.to_json(date_format="iso"))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=str)
    if isinstance(value, (Decimal, PurePath, UUID)):
        return str(value)
    for method in ("model_dump", "tolist", "isoformat"):
        if hasattr(value, method) and not isinstance(value, type):
            return getattr(value, method)()
    raise TypeError(f"it holds the type {type(value).__name__}")


def open_calls(messages: Sequence[Message]) -> list[Message]:
    """The calls of the last turn that no result answers yet. A result without an id answers the first that is left."""
    results = list(takewhile(lambda each: each.get("role") == "tool", reversed(messages)))
    turn = messages[-len(results) - 1] if len(messages) > len(results) else {}
    ids = [each.get("tool_call_id") for each in results]
    left = [call for call in turn.get("tool_calls") or () if not call.get("id") or call["id"] not in ids]
    return left[ids.count(None) :]


def has_images(messages: Iterable[Message]) -> bool:
    """For messages that have not been checked."""
    listed = (content for message in messages if isinstance(content := message.get("content"), (list, tuple)))
    parts = (part for content in listed for part in content)
    return any(is_image(part) or (isinstance(part, Mapping) and "image" in str(part.get("type"))) for part in parts)


def token_ids(ids: object) -> tuple[int, ...]:
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if isinstance(ids, (str, bytes)) or not isinstance(ids, Iterable):
        checks.refuse("Token ids", "a list of whole numbers", ids)
    listed = tuple(ids)
    if len(listed) > checks.MAX_TEXT_CHARS:
        raise InputError(f"There are {len(listed):,} token ids, and the limit is {checks.MAX_TEXT_CHARS:,}.")
    return tuple(checks.whole("A token id", token, 0) for token in listed)


def as_messages(prompt: str | list[Message], system: str | None) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        raise InputError("The messages already begin with a system message. Drop it, or drop system.")
    return [{"role": "system", "content": system}, *messages]


def as_parts(content: Content | Mapping[str, Any] | None) -> list[Part]:
    if isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False)
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(content: Content, markers: Mapping[str, str] | None = None) -> str:
    """The content as one string, with the marker of each kind of media in its place, or nothing."""
    marks = markers or {}
    return joined(part["text"] if part["type"] == "text" else marks.get(part["type"], "") for part in as_parts(content))


def is_image(value: object) -> bool:
    """Whether a value can only be meant as a picture. A string or a small array may be meant as text."""
    if isinstance(value, np.ndarray):
        in_colour = value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4)
        return in_colour and min(value.shape[:2]) >= _SMALLEST_ARRAY_SIDE
    return is_from(value, "PIL", "Image") or is_from(value, "matplotlib", "Figure", "Axes")


def is_from(value: object, library: str, *classes: str) -> bool:
    """An `isinstance` that imports nothing."""
    return any(
        kind.__name__ in classes and kind.__module__.partition(".")[0] == library for kind in type(value).__mro__
    )
