"""`%%generate`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from nbkit.core import checks
from nbkit.core.config import PROMPT_OPTIONS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.messages import has_images, media_in
from nbkit.core.options import derive, options_of
from nbkit.core.tokens import StopReason
from nbkit.magics.arguments import Command, Flag
from nbkit.magics.cell import Cell, with_images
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
from nbkit.magics.samples import SAMPLES, answer_samples, sampling_config
from nbkit.magics.why import WHY, answer_attribution
from nbkit.media.prompts import checked_prompt
from nbkit.models.base import client_of
from nbkit.models.chat import Chat, Turn, begin_turn, result_hints
from nbkit.models.occlusion import GRID, MAX_CELLS_A_SIDE, occlude
from nbkit.results.generation import Generation
from nbkit.views.formats import FORMATS, code_in
from nbkit.views.generation import generation_view
from nbkit.views.live import LiveOutput
from nbkit.views.markup import visible
from nbkit.views.occlusion import occlusion_view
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


def _grid(text: str) -> tuple[int, int]:
    name = "--occlusion's grid"
    if not (sides := re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", text)):
        checks.refuse(name, "the cells a side, such as 6, or rows and columns, such as 3x5", text)
    rows, columns = (checks.whole(name, int(side or sides[1]), 1, MAX_CELLS_A_SIDE) for side in sides.groups())
    return rows, columns


GENERATE = Command(
    "%%generate",
    "[MODEL] [options]",
    [
        output_flag("Generation"),
        *flags_of(GenerationConfig, options_of(GenerationConfig).keys() - PROMPT_OPTIONS),
        *PROMPT_FLAGS,
        Flag(
            "--occlusion",
            f"Map where in the cell's first image the answer came from. A grid may follow: 6, or 3x5. Default: {GRID}.",
            _grid,
            value=GRID,
            optional=r"[-+]?\d[\d.,x*\N{MULTIPLICATION SIGN}]*",
        ),
        SAMPLES,
        WHY,
        Flag("--lens", "Add the logit lens of the answer: how each of its tokens formed, layer by layer."),
        *LENS_FLAGS,
        *STEER_FLAGS,
        Flag("--chat NAME", "Carry on the conversation in this variable.", variable_name),
        Flag("--tool-result", "With `--chat`: the body is the result of the tool call that the model last made."),
        Flag("--explore", "Add the explorer, to branch on any token."),
        Flag("--over FRAME", "Run the body on every row of this DataFrame, filling in `{{column}}`."),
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
    plain = cell.options.keys().isdisjoint({"format", "by"})
    if n := cell.take("samples"):
        cell.refuse_with("samples", ("format", "by", "profile"))
    form, by, profile = map(cell.setting, ("format", "by", "profile"))
    grid, exploring, chat_name = map(cell.take, ("occlusion", "explore", "chat"))
    lens, track, layers, parts = map(cell.take, ("lens", "track", "layers", "why"))
    is_result = cell.take("tool_result", False)
    chat, config = _chat(cell, chat_name), sampling_config(cell) if n else cell.config()
    sees = bool(images) or not isinstance(prompt, str) or has_images(chat or [])
    if grid and not sees:
        raise InputError("--occlusion maps an image, and this cell has none. Add --image.")
    client = client_of(model := cell.language_model(sees=sees))
    if exploring:  # refused now, not after the answer
        require_explorable(model)
    if grid:
        client.engine_runner()
    show_lens = lens and answer_lens(cell, client, track, layers)
    turn, mapped = None, 0
    if chat is None:
        checked = client.check_prompt(prompt, images)
    else:
        reader = client.reader()
        content = reader.content("The prompt", with_images(images, prompt, client.reader()))
        identity = cell.notebook.raw_cells.identity(prompt if isinstance(prompt, str) else cell.body)
        turn = begin_turn(chat, identity, content, cell.take("system"), is_result=is_result)
        *earlier, question = turn.asked
        history: Any = earlier and checked_prompt(earlier, None, reader)  # one reader, since it counts the images
        checked = [*history, question]
        mapped = -len(media_in([question], "image"))  # this turn's first image, or else the chat's
        if turn.asked[0]["role"] == "system":
            config = derive(config, system=None)
    show_why = None if parts is None else answer_attribution(cell, client, parts, checked, config)
    config = client.settle(cell.fitted(config, model), cell.options)

    def take_turn(generation: Generation) -> None:
        if turn:
            cell.hints += _finish_turn(turn, chat_name, generation)
        if chat and generation.tool_calls:
            cell.hints += result_hints(chat, chat_name)

    def keep(generation: Generation) -> None:
        take_turn(generation)
        cell.keep("_gen", generation)
        looks = {} if plain and (form, by) == ("heatmap", "probability") else {"by": by, "form": form}
        cell.show(generation_view(generation, hints=cell.hints, **looks), profile and generation.profile)
        whole = generation.stop_reason not in (StopReason.USER, StopReason.ERROR)
        if form == "code" and whole and (code := code_in(generation.answer)):
            cell.notebook.shell.set_next_input(visible(code), replace=False)

    if n:
        answer = answer_samples(cell, client, checked, config, n, begin, take_turn)
    else:
        job = client.submit(checked, config)
        begin()
        cell.watch(job, lambda: keep(job.result()), SCALES[by] if form == "heatmap" else None)
        answer = job.result()
    if show_why:
        show_why(answer)
    if show_lens:
        show_lens(answer)
    if grid:
        output = LiveOutput()
        occlusion = occlude(client, answer, grid, mapped % len(answer.images), output)
        cell.variables["_occlusion"] = occlusion
        output.finish(occlusion_view(occlusion))
    if exploring:
        cell.variables["_explorer"] = explorer = explore(model, answer)
        explorer.show()


def _chat(cell: Cell, name: str | None) -> Chat | None:
    if name is None:
        return None
    held = cell.variables.get(name, [])
    if not isinstance(held, list) or not all(isinstance(message, dict) for message in held):
        raise InputError(f"{name} holds something other than chat messages. Choose another name for --chat.")
    chat = cell.variables[name] = held if isinstance(held, Chat) else Chat(held)
    return chat


def _finish_turn(turn: Turn, name: str, generation: Generation) -> list[str]:
    """Add the answer to the chat. Returns the hints to show."""
    dropped = turn.answer(generation)
    if dropped is None:
        return [f"There is no {'whole ' * bool(generation.answer.strip())}answer, so {name} is as it was."]
    turns, they, cells = ("turn", "it", "its cell") if dropped == 1 else ("turns", "they", "their cells")
    hint = f"Dropped {dropped} later {turns} from {name}, since {they} followed the old answer. Run {cells} again."
    return [hint] if dropped else []
