"""`explore` and `playground`. The widget libraries are imported only when one is made."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbkit.core import checks
from nbkit.models.llm import LLM
from nbkit.results.generation import Generation

if TYPE_CHECKING:
    from nbkit.widgets.explorer import Explorer
    from nbkit.widgets.playground import Playground


def explore(llm: LLM, gen: Generation) -> Explorer:
    """A widget in which to click any token, see what else was likely, and follow another road."""
    from nbkit.widgets.explorer import Explorer

    if not isinstance(llm, LLM):
        checks.refuse("llm", "a loaded model", llm)
    if not isinstance(gen, Generation):
        checks.refuse("gen", "a Generation", gen)
    llm._engine_runner()
    return Explorer(llm, gen)


def playground(llm: LLM | None = None) -> Playground:
    """A chat with sampler controls, over any loaded model. It starts on `llm`, or the one loaded last."""
    from nbkit.widgets.playground import Playground

    if llm is not None and not isinstance(llm, LLM):
        checks.refuse("llm", "a loaded model", llm)
    return Playground(llm)
