"""Messages with images or sound, as servers take them."""

from __future__ import annotations

import base64
from typing import Any

from nbkit.core.images import encoded
from nbkit.core.messages import Message
from nbkit.core.parts import Part, as_parts, text_of


def file_of(part: Part) -> str:
    """PNG or WAV, in base64. PNG loses nothing, so a server sees the pixels that an engine would."""
    if part["type"] == "image":
        return encoded(part["image"], compress_level=1)
    return base64.b64encode(part["audio"].wav()).decode()


def openai_messages(messages: list[Message], detail: str) -> list[Message]:
    def sent(part: Part) -> dict[str, Any]:
        if part["type"] == "image":
            level = {} if detail == "auto" else {"detail": detail}
            return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{file_of(part)}", **level}}
        if part["type"] == "audio":
            return {"type": "input_audio", "input_audio": {"data": file_of(part), "format": "wav"}}
        return part

    return [
        each if isinstance(each["content"], str) else {**each, "content": list(map(sent, each["content"]))}
        for each in messages
    ]


def ollama_messages(messages: list[Message]) -> list[Message]:
    """A message's images are listed beside its text, where `[img]` marks the place of each."""

    def sent(message: Message) -> Message:
        images = [file_of(part) for part in as_parts(message["content"]) if part["type"] == "image"]
        return {**message, "content": text_of(message["content"], {"image": "[img]"}), "images": images}

    return [each if isinstance(each["content"], str) else sent(each) for each in messages]
