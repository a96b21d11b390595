"""A cell's text, as the user typed it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from nbkit.core import placeholders
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.filled import joined

_MAGIC_LINES = re.compile(r"\s*(?:%%(?:time|capture)\b[^\n]*\n)*(%%[^\n]*\n)")


class RawCells:
    """IPython strips `>>>` and `In [1]:` from a cell before a magic sees it. This gets them back."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._raw = ""
        self._cell_id: str | None = None
        self._calls = 0

    def remember(self, info: Any) -> None:
        self._raw = info.raw_cell or ""
        self._cell_id, self._calls = getattr(info, "cell_id", None), 0

    def identity(self, body: str) -> str:
        """The same each time this cell is run, and different for each magic that a loop in it calls."""
        self._calls += 1
        return f"{self._calls}:{self._cell_id or body}"

    def body(self, cell: str) -> str:
        """The body as typed, less one final newline. A magic that code calls keeps the body it was given."""
        raw, self._raw = self._raw, ""
        # Under %%time, IPython 7 cleans the inner magic as a cell of its own.
        if (head := _MAGIC_LINES.match(raw)) and cell in map(self._cleaned_body, (raw, raw[head.start(1) :])):
            cell = raw[head.end() :]
        return cell.replace("\r\n", "\n").removesuffix("\n")

    def _cleaned_body(self, raw: str) -> str:
        lines = raw.splitlines(keepends=True)
        lines[-1] += "" if lines[-1].endswith("\n") else "\n"
        for clean in self._shell.input_transformer_manager.cleanup_transforms:
            lines = clean(lines)
        return _MAGIC_LINES.sub("", "".join(lines), count=1)


def filled(body: str, options: dict[str, Any], variables: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Fill the body, and the text options in place. Returns the body, and hints to show."""
    literal, hints = _fill_options(body, options, variables)
    return body if literal else placeholders.fill_text(body, variables), hints


def filled_prompt(body: str, options: dict[str, Any], variables: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """Like `filled`, but a body with images in it becomes a list of parts."""
    literal, hints = _fill_options(body, options, variables)
    return body if literal else _prompt(body, variables), hints


def take_images(options: dict[str, Any], variables: Mapping[str, Any]) -> list[Any]:
    """Take out `--image`. Each is a variable, with or without braces; or else a path or a URL."""
    found: list[Any] = []
    for word in options.pop("images", ()):
        pieces = list(placeholders.split(word))
        if len(pieces) == 1 and not isinstance(pieces[0], str):
            value = pieces[0].value(variables)
        elif word.isidentifier() and word not in variables and not os.path.exists(word):  # noqa: PTH110
            hint = did_you_mean(word, variables)
            raise InputError(f"--image {word} is neither a variable nor a file.{hint or ' Check the spelling.'}")
        else:
            value = variables[word] if word in variables else placeholders.fill(word, variables)
        found += value if isinstance(value, (list, tuple)) else [value]
    return found


def _prompt(text: str, variables: Mapping[str, Any]) -> Any:
    parts = placeholders.fill_parts(text, variables)
    return joined(parts) if all(isinstance(part, str) for part in parts) else parts


def _fill_options(body: str, options: dict[str, Any], variables: Mapping[str, Any]) -> tuple[bool, list[str]]:
    for option in options.keys() & {"schema", "grammar"}:
        options[option] = variables.get(options[option], options[option])
    if options.pop("literal", False):
        return True, []
    if "system" in options:
        options["system"] = placeholders.fill(options["system"], variables)
    if "prompt" in options:
        options["prompt"] = _prompt(options["prompt"], variables)
    return False, [hint] if (hint := placeholders.hint(body, variables)) else []
