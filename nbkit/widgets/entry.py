"""`explore` and `playground`. The widget libraries are imported only when one is made."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.engines.engine_runner import EngineRunner
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.results.generation import Generation

if TYPE_CHECKING:
    from nbkit.widgets.explorer import Explorer
    from nbkit.widgets.playground import Playground


def explore(llm: LLM, gen: Generation) -> Explorer:
    """Make a widget in which to click any token, see what else was likely, and branch from there.

    Its sliders show what each sampling option does to that token's distribution. It needs an in-process engine.
    On transformers, llama.cpp and MLX, it also shows how the token formed, layer by layer, and the attention there.

    Args:
        llm: The model that gave the answer.
        gen: The answer to explore.

    Returns:
        The widget. `branches` holds every answer so far, the original first, and `generation` the one on show.

    Examples:
        >>> gen = llm.generate("Name a colour.", temperature=0, max_tokens=3)
        >>> explorer = nbkit.explore(llm, gen)  # display it, or end a cell with it
        >>> explorer.generation is gen
        True
        >>> explorer.close()
    """
    from nbkit.widgets.explorer import Explorer

    if not isinstance(llm, LLM):
        checks.refuse("llm", "a loaded model", llm)
    if not isinstance(gen, Generation):
        checks.refuse("gen", "a Generation", gen)
    require_explorable(llm)
    return Explorer(llm, gen)


def require_explorable(llm: LLM) -> None:
    if not isinstance(client_of(llm).runner(), EngineRunner):
        raise InputError(
            f"The {llm.info.backend} backend cannot branch or look inside a model, so it has no explorer. Use an "
            "in-process one: transformers, llama_cpp and mlx do both, and onnx branches."
        )


def playground(llm: LLM | None = None) -> Playground:
    """Make a chat widget with sampler controls, over any loaded language model.

    A steered model gets a slider for its strength. Any answer can be copied as a cell that gives it again.

    Args:
        llm: The model that it starts on. By default, the one loaded last.

    Returns:
        The widget. `chat` holds the conversation so far, and `generations` every answer in it.

    Examples:
        >>> playground = nbkit.playground(llm)  # display it, or end a cell with it
        >>> len(playground.chat)
        0
        >>> playground.close()
    """
    from nbkit.widgets.playground import Playground

    if llm is not None and not isinstance(llm, LLM):
        checks.refuse("llm", "a loaded model", llm)
    return Playground(llm)
