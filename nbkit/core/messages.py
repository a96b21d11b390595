"""The forms a prompt may take."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from nbkit.core import checks
from nbkit.core.errors import InputError

Message: TypeAlias = dict[str, Any]
PromptLike: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]] | Sequence[str]
Prompt: TypeAlias = str | tuple[int, ...] | list[Message]
"""A checked prompt: text, token ids, or chat messages whose content is text."""


def checked_prompt(prompt: object) -> Prompt:
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], list):
            prompt = prompt[0]  # a tokenizer's batch of one
    if isinstance(prompt, (str, list, tuple)) and not prompt:
        raise InputError("The prompt is empty. Give the model some text.")
    if isinstance(prompt, str):
        return checks.text("The prompt", prompt)
    if not isinstance(prompt, (list, tuple)):
        checks.refuse("The prompt", "text, a list of chat messages or a list of token ids", prompt)
    if isinstance(prompt[0], numbers.Number):
        return token_ids(prompt)
    if isinstance(prompt[0], Mapping) and "type" not in prompt[0]:
        return [_message(number, message) for number, message in enumerate(prompt, 1)]
    return _joined("The prompt", prompt)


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


def _message(number: int, message: object) -> Message:
    name = f"Message {number}"
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or "content" not in message:
        checks.refuse(name, "a dict with a 'role' and a 'content'", message)
    content = message["content"]
    return {**message, "content": _joined(name, content if isinstance(content, (list, tuple)) else [content])}


def _joined(name: str, parts: Sequence[object]) -> str:
    texts = [part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else part for part in parts]
    return checks.text(name, "".join(checks.text(f"{name}'s content", text) for text in texts))
