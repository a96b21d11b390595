"""What `%load_ext nbkit` does."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

from nbkit.core import interrupts
from nbkit.core.errors import NbkitError
from nbkit.magics import bench, embed, evaluate, generate, infer, inside, model, scoring, transcribe
from nbkit.magics.arguments import Command
from nbkit.magics.cell import Cell
from nbkit.magics.completion import add_completion
from nbkit.magics.settings import NbkitMagics
from nbkit.views.live import LiveOutput
from nbkit.views.markup import visible

MAGICS: list[tuple[Command, Callable[[Cell], None]]] = [
    (model.MODEL, model.load_model),
    (model.UNLOAD, model.unload),
    (generate.GENERATE, generate.generate),
    (scoring.SCORE, scoring.score),
    (inside.INSPECT, inside.inspect),
    (scoring.COMPARE, scoring.compare),
    (evaluate.EVALUATE, evaluate.evaluate),
    (bench.BENCH, bench.run_bench),
    (infer.INFER, infer.infer),
    (embed.EMBED, embed.embed),
    (transcribe.TRANSCRIBE, transcribe.transcribe),
]
"""Each magic's syntax, and the function that runs it, whose docstring is its help."""


def register(shell: Any) -> None:
    """Add the magics. `%reload_ext` keeps the loaded models, since it finds them in place."""
    if isinstance(shell.magics_manager.registry.get("NbkitMagics"), NbkitMagics):
        return
    shell.register_magics(notebook := NbkitMagics(shell))
    for command, run in MAGICS:
        _add_magic(notebook, command, run)
    shell.events.register("pre_run_cell", notebook.raw_cells.remember)
    add_completion(shell, notebook.models, [command for command, _ in MAGICS])


def _add_magic(notebook: NbkitMagics, command: Command, run: Callable[[Cell], None]) -> None:
    """An nbkit error or an interrupt still halts Run All, but shows as one line."""

    def magic(line: str, cell: str | None = None) -> None:
        output = LiveOutput()
        try:
            with interrupts.held():
                try:
                    with interrupts.watched(), output.showing_progress():
                        run(Cell(notebook, command, line, cell, output))
                finally:
                    output.finish(None)
        except NbkitError as error:
            raise UsageError(visible(str(error))) from None
        except KeyboardInterrupt as interrupt:
            interrupt._render_traceback_ = lambda: ["KeyboardInterrupt"]  # type: ignore[attr-defined]
            raise

    magic.__doc__ = command.help(inspect.getdoc(run) or "")
    kind = "cell" if command.name.startswith("%%") else "line"
    notebook.shell.register_magic_function(no_var_expand(magic), kind, command.name.lstrip("%"))
