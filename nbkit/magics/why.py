"""`%%generate --why`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from nbkit.core.config import GenerationConfig
from nbkit.core.messages import Prompt
from nbkit.core.segments import SPLITTERS
from nbkit.magics.arguments import Flag
from nbkit.magics.cell import Cell
from nbkit.models.attribution.parts import SplitPrompt
from nbkit.models.attribution.run import attribute
from nbkit.models.client import LLMClient
from nbkit.models.rescoring import require_scoring
from nbkit.results.generation import Generation
from nbkit.views.attribution import attribution_view
from nbkit.views.live import LiveOutput

WHY = Flag(
    "--why",
    "Show which parts of the prompt caused the answer: `sentences` (the default), `words`, `lines` or `paragraphs`, "
    "or a `{{variable}}` that lists pieces of it.",
    choices=list(SPLITTERS),
    value="sentences",
    optional="|".join([*SPLITTERS, r"\{\{.*\}\}"]),
    variable=True,
)


def answer_attribution(
    cell: Cell, client: LLMClient, parts: str | list[str], prompt: Prompt, config: GenerationConfig
) -> Callable[[Generation], None]:
    """Refuse now what cannot be done, and return what shows the attribution once there is an answer."""
    require_scoring(client)
    if not isinstance(prompt, tuple):
        SplitPrompt(prompt, config, parts)

    def show(answer: Generation) -> None:
        output = LiveOutput()
        try:
            why = attribute(client, answer, parts, output, partial(cell.variables.__setitem__, "_attribution"))
            output.finish(attribution_view(why))
        finally:
            output.finish(None)

    return show
