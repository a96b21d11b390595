"""A cell's text, as the user typed it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from nbkit.core import placeholders

_CELL_MAGIC = re.compile(r"\s*%%[^\n]*\n(.*)", re.DOTALL)


class RawCells:
    """IPython strips `>>>` and `In [1]:` from a cell before a magic sees it. This gets them back."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._raw = ""

    def remember(self, info: Any) -> None:
        self._raw = info.raw_cell or ""

    def body(self, cell: str) -> str:
        """The body as typed, less one final newline. A magic that code calls keeps the body it was given."""
        raw, self._raw = self._raw, ""
        typed = _CELL_MAGIC.match(raw)
        if typed and self._shell.input_transformer_manager.transform_cell(raw).endswith(f", {cell!r})\n"):
            cell = typed[1]
        return cell.replace("\r\n", "\n").removesuffix("\n")


def filled(body: str, options: dict[str, Any], variables: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Fill the body, and the text options in place. Returns the body, and hints to show."""
    if options.pop("literal", False):
        return body, []
    for option in options.keys() & {"system", "prompt"}:
        options[option] = placeholders.fill(options[option], variables)
    name = placeholders.single_braced(body, variables)
    hints = [f"{{{name}}} was sent as typed. To fill in the variable, write {{{{{name}}}}}."] if name else []
    return placeholders.fill(body, variables), hints
