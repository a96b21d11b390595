"""A cell's text, as the user typed it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from nbkit.core import placeholders

_MAGIC_LINES = re.compile(r"\s*(?:%%(?:time|capture)\b[^\n]*\n)*%%[^\n]*\n")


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
        if head := _MAGIC_LINES.match(raw):
            lines = raw.splitlines(keepends=True)
            lines[-1] += "" if lines[-1].endswith("\n") else "\n"
            for clean in self._shell.input_transformer_manager.cleanup_transforms:
                lines = clean(lines)
            if _MAGIC_LINES.sub("", "".join(lines), count=1) == cell:
                cell = raw[head.end() :]
        return cell.replace("\r\n", "\n").removesuffix("\n")


def filled(body: str, options: dict[str, Any], variables: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Fill the body, and the text options in place. Returns the body, and hints to show."""
    for option in options.keys() & {"schema", "grammar"}:
        options[option] = variables.get(options[option], options[option])
    if options.pop("literal", False):
        return body, []
    for option in options.keys() & {"system", "prompt"}:
        options[option] = placeholders.fill(options[option], variables)
    hints = [hint] if (hint := placeholders.hint(body, variables)) else []
    return placeholders.fill(body, variables), hints
