"""Making a method into the magic that a `Command` describes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from IPython.core.magic import Magics, cell_magic, line_magic, no_var_expand

from nbkit.magics.arguments import Command
from nbkit.magics.cells import RawCells
from nbkit.magics.shelf import Shelf

Method = TypeVar("Method", bound=Callable[..., None])


def magic(command: Command) -> Callable[[Method], Method]:
    def decorate(method: Method) -> Method:
        method.__doc__ = command.help()
        kind: Any = cell_magic if command.name.startswith("%%") else line_magic
        registered: Method = kind(command.name.lstrip("%"))(no_var_expand(method))
        return registered

    return decorate


class NotebookMagics(Magics):
    """Magics that share one notebook's models and cells."""

    def __init__(self, shell: Any, shelf: Shelf, cells: RawCells) -> None:
        super().__init__(shell)
        self._shell = shell
        self.shelf = shelf
        self.cells = cells

    def _bind(self, value: object, *variables: str | None) -> None:
        self._shell.user_ns.update(dict.fromkeys(filter(None, variables), value))
