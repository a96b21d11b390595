"""The forms a prompt may take."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from nbkit.core import checks
from nbkit.core.audio import Audio
from nbkit.core.errors import InputError
from nbkit.core.images import is_image
from nbkit.core.parts import PartReader, as_parts, is_part

Message: TypeAlias = dict[str, Any]
PromptLike: TypeAlias = str | Sequence[Any]
Prompt: TypeAlias = str | tuple[int, ...] | list[Message]
"""A checked prompt: text, token ids, or chat messages whose content is text or, if it has media, a list of parts.

A turn that only calls tools has `None`, and a tool's result may be a dict.
"""


def checked_prompt(prompt: object, images: object = None, reader: PartReader | None = None) -> Prompt:
    """`images` go before the text of the last user message."""
    reader = reader or PartReader()
    pictures = [] if images is None else reader.images(images)
    checked = [{"role": "user", "content": []}] if pictures and _is_blank(prompt) else _checked(prompt, reader)
    if not pictures:
        return checked
    if isinstance(checked, tuple):
        raise InputError("Token ids have no place for images. Pass the prompt as text.")
    messages = as_messages(checked, None)
    asking = next((message for message in messages[::-1] if message["role"] == "user"), None)
    if asking is None:
        raise InputError("images go into the last user message, and there is none. Add one.")
    asking["content"] = [*pictures, *as_parts(asking["content"])]
    return messages


def media_in(prompt: Prompt | None, kind: str) -> list[Any]:
    """A checked prompt's images, or its sounds, in order."""
    messages = prompt if isinstance(prompt, list) else []
    return [part[kind] for message in messages for part in as_parts(message["content"]) if part["type"] == kind]


def is_continued(prompt: Prompt | None) -> bool:
    """Whether it ends in the assistant's own turn, which the model is to carry on. A call ends a turn."""
    last = prompt[-1] if isinstance(prompt, list) and len(prompt) > 1 else {}
    return last.get("role") == "assistant" and not last.get("tool_calls")


def thought_of(message: Message) -> str | None:
    """Under any of the names that templates and servers give it."""
    thoughts = (message.get(name) for name in ("reasoning_content", "thinking", "reasoning"))
    return next((thought for thought in thoughts if isinstance(thought, str)), None)


def has_images(messages: Iterable[Message]) -> bool:
    """For messages that have not been checked."""
    listed = (content for message in messages if isinstance(content := message.get("content"), (list, tuple)))
    parts = (part for content in listed for part in content)
    return any(is_image(part) or (isinstance(part, Mapping) and "image" in str(part.get("type"))) for part in parts)


def _is_blank(prompt: object) -> bool:
    return prompt is None or (isinstance(prompt, (str, list, tuple)) and not prompt)


def _checked(prompt: Any, reader: PartReader) -> Prompt:
    if is_image(prompt) or isinstance(prompt, Audio):
        prompt = [prompt]
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], list):
            prompt = prompt[0]  # a tokenizer's batch of one
    if prompt is not None and _is_blank(prompt):
        raise InputError("The prompt is empty. Give the model some text.")
    if isinstance(prompt, str):
        return checks.text("The prompt", prompt)
    if not isinstance(prompt, (list, tuple)):
        checks.refuse("The prompt", "text, a list of chat messages or a list of token ids", prompt)
    if isinstance(prompt[0], numbers.Number):
        return token_ids(prompt)
    if isinstance(prompt[0], Mapping) and "type" not in prompt[0]:
        return [_message(number, message, reader) for number, message in enumerate(prompt, 1)]
    content = reader.content("The prompt", prompt)
    return content if isinstance(content, str) else [{"role": "user", "content": content}]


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


def _message(number: int, message: object, reader: PartReader) -> Message:
    name = f"Message {number}"
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.refuse(name, "a dict with a 'role' and a 'content'", message)
    content = message.get("content")
    checks.json_size(name, {key: value for key, value in message.items() if key != "content"}, checks.MAX_TEXT_CHARS)
    if message["role"] == "tool" and isinstance(content, Mapping) and not is_part(content):
        return {**message, "content": checks.json_object(f"{name}'s content", content)}
    if content is None and message["role"] == "assistant" and (message.get("tool_calls") or thought_of(dict(message))):
        return {**message, "content": None if message.get("tool_calls") else ""}
    if "content" not in message:
        checks.refuse(name, "a dict with a 'role' and a 'content'", message)
    return {**message, "content": reader.content(name, content if isinstance(content, (list, tuple)) else [content])}
