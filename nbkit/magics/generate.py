"""`%%generate`."""

from __future__ import annotations

from collections.abc import Callable

from nbkit.core.config import PROMPT_OPTIONS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.options import derive, options_of
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob
from nbkit.magics.arguments import Command, Flag
from nbkit.magics.cell import Cell
from nbkit.magics.chat import CellChat
from nbkit.magics.flags import (
    BY,
    LENS_FLAGS,
    PROFILE_FLAGS,
    PROMPT_FLAGS,
    STEER_FLAGS,
    flags_of,
    output_flag,
    variable_name,
)
from nbkit.magics.imagine import imagine
from nbkit.magics.inside import answer_lens
from nbkit.magics.map import over
from nbkit.magics.occlusion import OCCLUSION, show_occlusion
from nbkit.magics.samples import SAMPLES, answer_samples, sampling_config
from nbkit.magics.why import WHY, answer_attribution
from nbkit.models.attribution.parts import checked_parts
from nbkit.models.base import client_of
from nbkit.results.generation import Generation
from nbkit.views.formats import FORMATS, code_in
from nbkit.views.generation import generation_view
from nbkit.views.markup import visible
from nbkit.views.scales import SCALES
from nbkit.widgets.entry import explore, require_explorable

# The variable that each of these flags fills, besides _gen.
_VARIABLES = {
    "imagine": "_simit",
    "imagine_with": "_simit",
    "occlusion": "_occlusion",
    "why": "_attribution",
    "samples": "_samples",
    "lens": "_lens",
    "explore": "_explorer",
}


GENERATE = Command(
    "%%generate",
    "[MODEL] [options]",
    [
        output_flag("Generation"),
        *flags_of(GenerationConfig, options_of(GenerationConfig).keys() - PROMPT_OPTIONS),
        *PROMPT_FLAGS,
        OCCLUSION,
        SAMPLES,
        WHY,
        Flag("--lens", "Add the logit lens of the answer: how each of its tokens formed, layer by layer."),
        *LENS_FLAGS,
        *STEER_FLAGS,
        Flag("--chat NAME", "Carry on the conversation in this variable.", variable_name),
        Flag("--tool-result", "With `--chat`: the body is the result of the tool call that the model last made."),
        Flag("--explore", "Add the explorer, to branch on any token."),
        Flag("--over FRAME", "Run the body on every row of this table, filling in `{{column}}`."),
        Flag("--checkpoint FILE", "With `--over`: keep finished rows in this file, and resume from it."),
        Flag("--imagine", "When unsure of an image, imagine solved examples first (SIMIT)."),
        Flag("--imagine-with CONFIG", "The same, with a `SIMITConfig` or `SIMIT`: a variable or a saved file."),
        Flag("-f --format FORMAT", f"One of {', '.join(FORMATS)}. `code` makes a new cell.", choices=FORMATS),
        BY,
        *PROFILE_FLAGS,
    ],
)


def generate(cell: Cell) -> None:
    """Stream a model's answer to the cell's text, tinted by how sure it was of each token.

    MODEL is a variable or a source; without it the current model is used, or else the default one.
    The body is literal text, in which only {{name}}, {{name.attr}} and {{name["key"]}} are filled in.
    A variable that holds an image puts the image at that place.
    The result is also in _gen. To change a default: %config NbkitMagics.temperature = 0
    """
    options = cell.options
    if "checkpoint" in options and "over" not in options:
        raise InputError("--checkpoint keeps the rows of a table. Add --over FRAME.")
    if "tool_result" in options and "chat" not in options:
        raise InputError("--tool-result answers a call in a conversation. Add --chat NAME.")
    if "lens" not in options and (stray := options.keys() & {"track", "layers"}):
        raise InputError(f"--{min(stray)} is for the lens of the answer. Add --lens.")
    for flag in options.keys() & {"over", "imagine", "imagine_with"}:
        cell.refuse_with(flag.replace("_", "-"), ["why"] if flag == "over" else ["why", "samples"])
    with cell.replacing("_gen", *map(_VARIABLES.get, options)) as begin:
        if "imagine" in options or "imagine_with" in options:
            imagine(cell)
        elif "over" in options:
            over(cell)
        else:
            _answer(cell, begin)


def _answer(cell: Cell, begin: Callable[[], None]) -> None:
    prompt, images = cell.prompt(), cell.images()
    if n := cell.take("samples"):
        cell.refuse_with("samples", ("format", "by", "profile"))
    display = _Display(cell)
    grid, exploring, chat_name = map(cell.take, ("occlusion", "explore", "chat"))
    lens, track, layers = map(cell.take, ("lens", "track", "layers"))
    parts = checked_parts(cell.take("why")) if "why" in cell.options else None
    chat = None if chat_name is None else CellChat(cell, chat_name)
    config = sampling_config(cell) if n else cell.config()
    sees = bool(images) or not isinstance(prompt, str) or bool(chat and chat.has_images)
    if grid and not sees:
        raise InputError("--occlusion maps an image, and this cell has none. Add --image.")
    client = client_of(model := cell.language_model(sees=sees))
    if exploring:  # refused now, not after the answer
        require_explorable(model)
    if grid:
        client.engine_runner()
    show_lens = lens and answer_lens(cell, client, track, layers)
    checked = chat.ask(client, prompt, images) if chat else client.check_prompt(prompt, images)
    if chat and isinstance(checked, list) and checked[0]["role"] == "system":
        config = derive(config, system=None)
    show_why = None if parts is None else answer_attribution(cell, client, parts, checked, config)
    config = client.settle(cell.fitted(config, model), cell.options)
    take_turn = chat.answer if chat else lambda _: None
    if n:
        answer = answer_samples(cell, client, checked, config, n, begin, take_turn)
    else:
        job = client.submit(checked, config)
        begin()
        answer = display.stream(job, take_turn)
    if show_why:
        show_why(answer)
    if show_lens:
        show_lens(answer)
    if grid:
        show_occlusion(cell, client, grid, checked, answer)
    if exploring:
        cell.variables["_explorer"] = explorer = explore(model, answer)
        explorer.show()


class _Display:
    """How a cell shows its one answer."""

    def __init__(self, cell: Cell) -> None:
        self._cell, asked = cell, not cell.options.keys().isdisjoint({"format", "by"})
        self._form, self._by, self._profile = map(cell.setting, ("format", "by", "profile"))
        self._usual = not asked and (self._form, self._by) == ("heatmap", "probability")

    def stream(self, job: GenerationJob, take_turn: Callable[[Generation], None]) -> Generation:
        cell, form = self._cell, self._form

        def keep() -> None:
            take_turn(generation := job.result())
            cell.keep("_gen", generation)
            looks = {} if self._usual else {"by": self._by, "form": form}
            cell.show(generation_view(generation, hints=cell.hints, **looks), self._profile and generation.profile)
            whole = generation.stop_reason not in (StopReason.USER, StopReason.ERROR)
            if form == "code" and whole and (code := code_in(generation.answer)):
                cell.notebook.shell.set_next_input(visible(code), replace=False)

        cell.watch(job, keep, SCALES[self._by] if form == "heatmap" else None)
        return job.result()
