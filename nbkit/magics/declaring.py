"""Making a method into the magic that a `Command` describes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from IPython.core.magic import Magics, cell_magic, line_magic, no_var_expand
from IPython.display import display

from nbkit.core.errors import EngineError, NbkitError
from nbkit.magics.arguments import Command
from nbkit.magics.cells import RawCells
from nbkit.magics.settings import NbkitMagics
from nbkit.magics.shelf import Shelf
from nbkit.models.llm import LLM
from nbkit.models.loading import default_model
from nbkit.results.scored_text import ScoredText
from nbkit.results.views.live import LiveOutput
from nbkit.results.views.markup import View

Method = TypeVar("Method", bound=Callable[..., None])


def magic(command: Command) -> Callable[[Method], Method]:
    def decorate(method: Method) -> Method:
        method.__doc__ = command.help()
        kind: Any = cell_magic if command.name.startswith("%%") else line_magic
        registered: Method = kind(command.name.lstrip("%"))(no_var_expand(method))
        return registered

    return decorate


class NotebookMagics(Magics):
    """Magics that share one notebook's models, cells and settings."""

    def __init__(self, shell: Any, shelf: Shelf, cells: RawCells, settings: NbkitMagics) -> None:
        super().__init__(shell)
        self._shell = shell
        self.shelf = shelf
        self.cells = cells
        self.settings = settings

    def _bind(self, value: object, *variables: str | None) -> None:
        self._shell.user_ns.update(dict.fromkeys(filter(None, variables), value))

    @contextmanager
    def _replacing(self, *names: str | None) -> Iterator[Callable[[], None]]:
        """Sees that these variables hold no earlier result once the work in the block has been cut short.

        Call what it yields when the work begins. Until then, a cell that is refused leaves them as they were.
        """
        variables = self._shell.user_ns
        earlier = {name: variables[name] for name in names if name in variables}

        def forget() -> None:
            while earlier:
                name, value = earlier.popitem()
                if variables.get(name) is value:
                    variables.pop(name, None)

        try:
            yield forget
        except BaseException as error:
            if isinstance(error, EngineError) or not isinstance(error, NbkitError):
                forget()
            raise

    def _language_model(self, names: list[str], output: LiveOutput, hints: list[str], *, sees: bool = False) -> LLM:
        if sees:
            if self.settings.default_model and not names:  # it may be one that sees
                self.shelf.pick(LLM, names, self.settings.default_model, output, [])
            return self.shelf.pick_for_images(names, default_model("vlm"), output, hints)
        return self.shelf.pick(LLM, names, self.settings.default_source(), output, hints)

    def _keep(
        self, result: ScoredText, variables: tuple[str | None, ...], view: View, output: LiveOutput, profile: bool
    ) -> None:
        self._bind(result, *variables)
        output.finish(view)
        if profile:
            display(result.profile._repr_mimebundle_(), raw=True)
