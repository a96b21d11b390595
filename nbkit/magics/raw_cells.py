"""A cell's text, as the user typed it."""

from __future__ import annotations

import re
from typing import Any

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
