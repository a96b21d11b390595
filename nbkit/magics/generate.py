"""`%%generate`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from IPython.core.magic import magics_class

from nbkit.core.config import GenerationConfig, build
from nbkit.core.errors import InputError
from nbkit.core.messages import has_images, media_in
from nbkit.core.tokens import StopReason
from nbkit.magics.cells import filled_prompt, take_images
from nbkit.magics.commands import GENERATE
from nbkit.magics.declaring import NotebookMagics, magic
from nbkit.magics.imagine import imagine
from nbkit.magics.over import over
from nbkit.magics.variables import resolve
from nbkit.magics.watching import cell_output, watch
from nbkit.models.chat import Chat, Turn
from nbkit.models.llm import LLM
from nbkit.models.occluding import occlude
from nbkit.results.generation import Generation
from nbkit.results.views.cards import generation_view
from nbkit.results.views.formats import code_in
from nbkit.results.views.live import LiveOutput
from nbkit.results.views.markup import visible
from nbkit.results.views.occluding import occlusion_view
from nbkit.results.views.scales import SCALES
from nbkit.widgets.entry import explore

_LEFT_IN = {"imagine": "_simit", "imagine_with": "_simit", "occlusion": "_occlusion", "explore": "_explorer"}


@magics_class
class GenerateMagics(NotebookMagics):
    @magic(GENERATE)
    def generate(self, line: str, cell: str) -> None:
        with cell_output() as output:
            names, options = GENERATE.parse(line)
            body = self.cells.body(cell)
            if "checkpoint" in options and "over" not in options:
                raise InputError("--checkpoint keeps the rows of a table. Add --over FRAME.")
            resolve(options, self._shell.user_ns)
            with self._replacing("_gen", options.get("output"), *map(_LEFT_IN.get, options)) as begin:
                if "imagine" in options or "imagine_with" in options:
                    self._imagine(names, body, options, output)
                elif "over" in options:
                    self._over(names, body, options, output)
                else:
                    self._answer(names, body, options, output, begin)

    def _answer(
        self, names: list[str], body: str, options: dict[str, Any], output: LiveOutput, begin: Callable[[], None]
    ) -> None:
        prompt, hints = filled_prompt(body, options, self._shell.user_ns)
        images, grid = take_images(options, self._shell.user_ns), options.pop("occlusion", None)
        form, by, profile, variable = self.settings.showing(options)
        exploring, chat = options.pop("explore", False), self._chat(chat_name := options.pop("chat", None))
        defaults = self.settings.preferred(options)
        build(GenerationConfig, None, defaults | options)  # so that a bad value is refused before any download
        sees = bool(images) or not isinstance(prompt, str) or has_images(chat or [])
        if grid and not sees:
            raise InputError("--occlusion maps an image, and this cell has none. Add --image.")
        model = self._language_model(names, output, hints, sees=sees)
        if exploring or grid:
            model._engine_runner()  # refused now, not after the answer
        turn, mapped = None, 0
        if chat is not None:
            content = model._reader().content("The prompt", [*model._reader().images(images), *_listed(prompt)])
            identity = self.cells.identity(prompt if isinstance(prompt, str) else body)
            turn, images = chat._turn(identity, content, options.pop("system", None)), []
            mapped = -len(media_in([{"content": content}], "image"))  # this turn's first, or else the chat's
        if turn and turn.asked[0]["role"] == "system":
            defaults.pop("system", None)
        base = GenerationConfig(**self.settings.taken_by(model, defaults, options))
        job = model._start_generating(turn.asked if turn else prompt, options, base, images=images, preferred=True)

        def keep() -> None:
            generation = job.result()
            if turn:
                hints.extend(_take_turn(turn, chat_name, generation))
            view = generation_view(generation, by=by, form=form, hints=hints)
            self._keep(generation, ("_gen", variable), view, output, profile)
            whole = generation.stop_reason not in (StopReason.USER, StopReason.ERROR)
            if form == "code" and whole and (code := code_in(generation.answer)):
                self._shell.set_next_input(visible(code), replace=False)

        begin()
        watch(job, output, SCALES[by] if form == "heatmap" else None, hints, keep)
        if grid:
            map_output = LiveOutput()
            occlusion = occlude(model._engine_runner(), job.result(), grid, mapped % len(job.images), map_output)
            self._bind(occlusion, "_occlusion")
            map_output.finish(occlusion_view(occlusion))
        if exploring:
            self._shell.user_ns["_explorer"] = explorer = explore(model, job.result())
            explorer.show()

    def _over(self, names: list[str], body: str, options: dict[str, Any], output: LiveOutput) -> None:
        hints: list[str] = []
        defaults = self.settings.preferred(options)

        def model_for(sees: bool) -> LLM:
            model = self._language_model(names, output, hints, sees=sees)
            own = {each.name: options[each.name] for each in fields(GenerationConfig) if each.name in options}
            self.settings.taken_by(model, defaults, own)
            return model

        over(model_for, body, options, GenerationConfig(**defaults), output, hints, self._shell.user_ns)

    def _imagine(self, names: list[str], body: str, options: dict[str, Any], output: LiveOutput) -> None:
        prompt, hints = filled_prompt(body, options, self._shell.user_ns)
        options["images"] = take_images(options, self._shell.user_ns)
        if not options["images"] and isinstance(prompt, str):
            raise InputError("--imagine needs a picture to ask about. Add one with --image.")
        model = self._language_model(names, output, hints, sees=True)
        self.settings.say_left_out(model, self.settings.preferred(options), "--imagine does not use")
        imagine(model, prompt, options, output, hints, self._shell.user_ns)

    def _chat(self, name: str | None) -> Chat | None:
        if name is None:
            return None
        variables = self._shell.user_ns
        held = variables.get(name, [])
        if not isinstance(held, list) or not all(isinstance(message, dict) for message in held):
            raise InputError(f"{name} holds something other than chat messages. Choose another name for --chat.")
        chat = variables[name] = held if isinstance(held, Chat) else Chat(held)
        return chat


def _take_turn(turn: Turn, name: str, generation: Generation) -> list[str]:
    """Returns what there is to say about it."""
    dropped = turn.answer(generation)
    if dropped is None:
        return [f"There is no {'whole ' * bool(generation.answer.strip())}answer, so {name} is as it was."]
    if dropped == 1:
        return [f"Dropped 1 later turn from {name}, since it followed the old answer. Run its cell again."]
    if dropped:
        return [
            f"Dropped {dropped} later turns from {name}, since they followed the old answer. Run their cells again."
        ]
    return []


def _listed(prompt: Any) -> list[Any]:
    return [prompt] if isinstance(prompt, str) else list(prompt)
