"""A playground's last request, as a cell that repeats it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Message


def cell_source(variable: str | None, model: ModelInfo, messages: list[Message], options: Mapping[str, Any]) -> str:
    """A `%%generate` cell where one can say it all; otherwise Python, which can hold a history."""
    system = options.get("system", "")
    if not variable or len(messages) > 1 or re.search(r'[\n\r"]', system):
        history = "".join(f"    {message!r},\n" for message in messages)
        keywords = "".join(f", {name}={value!r}" for name, value in options.items())
        head = "" if variable else "import nbkit\n\n"
        return f"{head}messages = [\n{history}]\n{variable or _loading(model)}.generate(messages{keywords})"
    body = messages[0]["content"]
    flags = [f"--{name.replace('_', '-')} {_quoted(value)}" for name, value in options.items()]
    literal = ["--literal"] if "{{" in body + system else []
    return " ".join(["%%generate", variable, *flags, *literal]) + f"\n{body}"


def _loading(model: ModelInfo) -> str:
    if (model.device or "").startswith("http"):
        return f"nbkit.load({model.device!r}, model={model.source!r})"
    return f"nbkit.load({model.source!r}, backend={model.backend!r}, quant={model.precision!r})"


def _quoted(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value)
