"""A playground's last request, as a cell that repeats it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from nbkit.core.messages import Message


def cell_source(variable: str | None, source: str, messages: list[Message], options: Mapping[str, Any]) -> str:
    """A `%%generate` cell where one can say it all; otherwise Python, which can hold a history."""
    words = [variable or source, options.get("system", "")]
    if len(messages) > 1 or any(re.search(r'[\n\r"]', word) for word in words):
        model = variable or f"nbkit.load({source!r})"
        history = "".join(f"    {message!r},\n" for message in messages)
        keywords = "".join(f", {name}={value!r}" for name, value in options.items())
        head = "" if variable else "import nbkit\n\n"
        return f"{head}messages = [\n{history}]\n{model}.generate(messages{keywords})"
    body = messages[0]["content"]
    flags = [f"--{name.replace('_', '-')} {_quoted(value)}" for name, value in options.items()]
    literal = ["--literal"] if "{{" in body + words[1] else []
    return " ".join(["%%generate", variable or _quoted(source), *flags, *literal]) + f"\n{body}"


def _quoted(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value)
