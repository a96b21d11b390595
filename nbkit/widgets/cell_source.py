"""A playground's last request, as a cell that repeats it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbkit.core.config import FLOAT_QUANTS
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Message
from nbkit.core.parts import text_of


def cell_source(
    variable: str | None,
    model: ModelInfo,
    messages: list[Message],
    options: Mapping[str, Any],
    files: Sequence[str] = (),
) -> str:
    """A `%%generate` cell where one can say it all; otherwise Python. `files` name the images, in order."""
    system, names = options.get("system", ""), iter(files)
    if not variable or len(messages) > 1 or re.search(r'[\n\r"]', system + "".join(files)) or "{{" in "".join(files):
        history = "".join(f"    {_named(message, names)!r},\n" for message in messages)
        keywords = "".join(f", {name}={value!r}" for name, value in options.items())
        head = "" if variable else "import nbkit\n\n"
        return f"{head}messages = [\n{history}]\n{variable or _loading(model)}.generate(messages{keywords})"
    body = text_of(messages[0]["content"])
    flags = [f"--{name.replace('_', '-')} {_quoted(value)}" for name, value in options.items()]
    flags += [f"--image {_quoted(file)}" for file in files]
    literal = ["--literal"] if "{{" in body + system else []
    return " ".join(["%%generate", variable, *flags, *literal]) + f"\n{body}"


def _named(message: Message, files: Iterator[str]) -> Message:
    if isinstance(parts := message["content"], str):
        return message
    return {
        **message,
        "content": [
            {**part, "image": next(files, "image.png")} if isinstance(part, dict) and "image" in part else part
            for part in parts
        ],
    }


def _loading(model: ModelInfo) -> str:
    if (model.device or "").startswith("http"):
        return f"nbkit.load({model.device!r}, model={model.source!r})"
    own = model.backend == "transformers" and model.precision not in FLOAT_QUANTS  # the checkpoint's, not an option
    return f"nbkit.load({model.source!r}, backend={model.backend!r}, quant={None if own else model.precision!r})"


def _quoted(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value)
