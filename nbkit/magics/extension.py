"""What `%load_ext nbkit` does."""

from __future__ import annotations

from typing import Any

from nbkit.magics.bench import BENCH, BenchMagics
from nbkit.magics.cells import RawCells
from nbkit.magics.commands import COMPARE, GENERATE, MODEL, SCORE, UNLOAD
from nbkit.magics.completion import add_completion
from nbkit.magics.embed import EMBED, EmbedMagics
from nbkit.magics.generate import GenerateMagics
from nbkit.magics.infer import INFER, InferMagics
from nbkit.magics.model import ModelMagics
from nbkit.magics.scoring import ScoringMagics
from nbkit.magics.settings import NbkitMagics
from nbkit.magics.shelf import Shelf


def register(shell: Any) -> None:
    """Add the magics. `%reload_ext` keeps the loaded models, since it finds them in place."""
    if isinstance(shell.magics_manager.registry.get("NbkitMagics"), NbkitMagics):
        return
    shelf, cells, settings = Shelf(shell.user_ns), RawCells(shell), NbkitMagics(shell)
    shell.register_magics(settings)
    for kind in (ModelMagics, GenerateMagics, ScoringMagics, InferMagics, EmbedMagics, BenchMagics):
        shell.register_magics(kind(shell, shelf, cells, settings))
    shell.events.register("pre_run_cell", cells.remember)
    add_completion(shell, shelf, [GENERATE, SCORE, COMPARE, MODEL, UNLOAD, INFER, EMBED, BENCH])
