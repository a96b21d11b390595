"""A prompt as it was given, checked and with its media opened."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from nbkit.core import checks
from nbkit.core.audio import Audio
from nbkit.core.errors import InputError
from nbkit.core.messages import Message, Prompt, as_messages, as_parts, is_image, thought_of, token_ids
from nbkit.media.parts import PartReader, is_part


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
    last_user = next((message for message in messages[::-1] if message["role"] == "user"), None)
    if last_user is None:
        raise InputError("images go into the last user message, and there is none. Add one.")
    last_user["content"] = [*pictures, *as_parts(last_user["content"])]
    return messages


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
        return [checked_message(number, message, reader) for number, message in enumerate(prompt, 1)]
    content = reader.content("The prompt", prompt)
    return content if isinstance(content, str) else [{"role": "user", "content": content}]


def checked_message(number: int, message: object, reader: PartReader) -> Message:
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
