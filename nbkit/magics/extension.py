"""`%model`, `%unload`, `%%generate`, `%%score` and `%%compare`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from IPython.core.magic import magics_class
from IPython.display import display
from traitlets import Bool, Enum, Float, Int, Unicode

from nbkit.analysis.compare import compare
from nbkit.core.config import GenerationConfig, build
from nbkit.core.errors import InputError
from nbkit.core.messages import checked_prompt, has_images
from nbkit.core.tokens import StopReason
from nbkit.magics import listing
from nbkit.magics.bench import BENCH, BenchMagics
from nbkit.magics.cells import RawCells, filled, filled_prompt, take_images
from nbkit.magics.commands import COMPARE, GENERATE, MODEL, SCORE, UNLOAD
from nbkit.magics.completion import add_completion
from nbkit.magics.declaring import NotebookMagics, magic
from nbkit.magics.embed import EMBED, EmbedMagics
from nbkit.magics.imagine import imagine
from nbkit.magics.infer import INFER, InferMagics
from nbkit.magics.over import over
from nbkit.magics.shelf import Shelf
from nbkit.magics.watching import cell_output, watch
from nbkit.models.base import Model
from nbkit.models.chat import Chat
from nbkit.models.llm import LLM
from nbkit.models.loading import default_model
from nbkit.models.occluding import occlude
from nbkit.results.scored_text import ScoredText
from nbkit.results.views.cards import generation_view, scores_view
from nbkit.results.views.comparing import comparison_view
from nbkit.results.views.formats import FORMATS, code_in
from nbkit.results.views.live import LiveOutput
from nbkit.results.views.markup import View, visible
from nbkit.results.views.occluding import occlusion_view
from nbkit.results.views.scales import SCALES
from nbkit.widgets.entry import explore


def _default(kind: Any, flag: str) -> Any:
    """A `%config` default for an option of `%%generate`. `None` leaves nbkit's own."""
    return kind(None, allow_none=True, help=GENERATE.flags[flag].help).tag(config=True, generation=True)


@magics_class
class NbkitMagics(NotebookMagics):
    default_model = Unicode(None, allow_none=True, help="The model to load when none is current.").tag(config=True)
    format = Enum(FORMATS, "heatmap", help="How an answer is shown.").tag(config=True)
    by = Enum(tuple(SCALES), "probability", help="What the heatmap is tinted by.").tag(config=True)
    profile = Bool(False, help="Chart where the time went, under every result.").tag(config=True)
    max_tokens = _default(Int, "--max-tokens")
    temperature = _default(Float, "--temperature")
    top_k = _default(Int, "--top-k")
    top_p = _default(Float, "--top-p")
    min_p = _default(Float, "--min-p")
    repetition_penalty = _default(Float, "--repetition-penalty")
    presence_penalty = _default(Float, "--presence-penalty")
    frequency_penalty = _default(Float, "--frequency-penalty")
    seed = _default(Int, "--seed")
    system = _default(Unicode, "--system")
    draft = _default(Bool, "--draft")
    top_logprobs = _default(Int, "--top-logprobs")

    @magic(MODEL)
    def load_model(self, line: str) -> None:
        with cell_output() as output:
            names, options = MODEL.parse(line)
            if not names and not options:
                output.finish(listing.listing_view(self.shelf))
                return
            variable = options.pop("as", None)
            if "engine_args" in options:
                options["engine_args"] = dict(options["engine_args"])
            if names or "task" in options:
                current = self.shelf.open(names[0] if names else None, options)
            elif latest := self.shelf.current(Model):
                current = self.shelf.vary(latest, options)
            else:
                current = self.shelf.open(self._default_source(), options)
            self.shelf.choose(current)
            if variable:
                self._shell.user_ns[variable] = current
            output.finish(listing.ready_view(current, variable))

    @magic(UNLOAD)
    def unload(self, line: str) -> None:
        with cell_output() as output:
            names, _ = UNLOAD.parse(line)
            freed = ", ".join(model.info.name for model in self.shelf.unload(names[0] if names else None))
            output.finish(listing.line_view(f"Unloaded {freed}." if freed else "No model is loaded."))

    @magic(GENERATE)
    def generate(self, line: str, cell: str) -> None:
        with cell_output() as output:
            names, options = GENERATE.parse(line)
            body = self.cells.body(cell)
            if "checkpoint" in options and "over" not in options:
                raise InputError("--checkpoint keeps the rows of a table. Add --over FRAME.")
            if "imagine" in options or "imagine_with" in options:
                self._imagine(names, body, options, output)
            elif "over" in options:
                self._over(names, body, options, output)
            else:
                self._answer(names, body, options, output)

    @magic(COMPARE)
    def compare(self, line: str, cell: str) -> None:
        with cell_output() as output:
            names, options = COMPARE.parse(line)
            fill = filled if options.get("text") else filled_prompt
            body, hints = fill(self.cells.body(cell), options, self._shell.user_ns)
            if images := take_images(options, self._shell.user_ns):
                if options.get("text"):
                    raise InputError("--image goes with a prompt, and --text makes the body a text. Leave one out.")
                body = checked_prompt(body, images)
            if len(set(names)) < max(2, len(names)):
                raise InputError("%%compare needs two or more different models, as in: %%compare full q4")
            variable, given = options.pop("output", None), "text" if options.pop("text", False) else "prompt"
            if given == "prompt" and self.system and "raw" not in options:
                options.setdefault("system", self.system)
            comparison = compare({name: self.shelf.find(name, LLM) for name in names}, **{given: body}, **options)
            self._bind(comparison, "_comparison", variable)
            output.finish(comparison_view(comparison, hints))

    @magic(SCORE)
    def score(self, line: str, cell: str) -> None:
        with cell_output() as output:
            names, options = SCORE.parse(line)
            text, hints = filled(self.cells.body(cell), options, self._shell.user_ns)
            _, by, profile, variable = self._showing(options)
            prompt, echo = options.pop("prompt", None), options.pop("echo", False)
            images = take_images(options, self._shell.user_ns)
            defaults = self._defaults(raw=prompt is None or "raw" in options)
            defaults = {name: defaults[name] for name in defaults.keys() & {"system", "top_logprobs"}}
            config = GenerationConfig(**{**defaults, **options})
            model = self._model(names, output, hints, sees=bool(images) or isinstance(prompt, list))
            job = model._start_scoring(text, prompt, config, echo, images)

            def keep() -> None:
                scores = job.result()
                self._keep(scores, ("_scores", variable), scores_view(scores, by, hints), output, profile)

            watch(job, output, None, hints, keep)

    def _answer(self, names: list[str], body: str, options: dict[str, Any], output: LiveOutput) -> None:
        prompt, hints = filled_prompt(body, options, self._shell.user_ns)
        images, occluding = take_images(options, self._shell.user_ns), options.pop("occlusion", False)
        form, by, profile, variable = self._showing(options)
        exploring, chat = options.pop("explore", False), self._chat(options.pop("chat", None))
        defaults = self._preferred(options)
        build(GenerationConfig, defaults, options)  # so that a bad value is refused before any download
        sees = bool(images) or not isinstance(prompt, str) or has_images(chat or [])
        if occluding and not sees:
            raise InputError("--occlusion maps an image, and this cell has none. Add --image.")
        model = self._model(names, output, hints, sees=sees)
        if exploring or occluding:
            model._engine_runner()  # refused now, not after the answer
        turn = None
        if chat is not None:
            content = model._reader().content("The prompt", [*model._reader().images(images), *_listed(prompt)])
            identity = self.cells.identity(prompt if isinstance(prompt, str) else body)
            turn, images = chat._turn(identity, content, options.pop("system", None)), []
        if turn and turn.asked[0]["role"] == "system":
            defaults = replace(defaults, system=None)
        job = model._start_generating(turn.asked if turn else prompt, options, defaults, images=images, preferred=True)

        def keep() -> None:
            generation = job.result()
            if turn:
                turn.answer(generation)
            view = generation_view(generation, by=by, form=form, hints=hints)
            self._keep(generation, ("_gen", variable), view, output, profile)
            whole = generation.stop_reason not in (StopReason.USER, StopReason.ERROR)
            if form == "code" and whole and (code := code_in(generation.answer)):
                self._shell.set_next_input(visible(code), replace=False)

        watch(job, output, SCALES[by] if form == "heatmap" else None, hints, keep)
        if occluding:
            map_output = LiveOutput()
            self._bind(occlusion := occlude(model._engine_runner(), job.result(), 4, 0, map_output), "_occlusion")
            map_output.finish(occlusion_view(occlusion))
        if exploring:
            self._shell.user_ns["_explorer"] = explorer = explore(model, job.result())
            explorer.show()

    def _over(self, names: list[str], body: str, options: dict[str, Any], output: LiveOutput) -> None:
        hints: list[str] = []
        model = self._model(names, output, hints, sees="images" in options)
        over(model, body, options, self._preferred(options), output, hints, self._shell.user_ns)

    def _imagine(self, names: list[str], body: str, options: dict[str, Any], output: LiveOutput) -> None:
        prompt, hints = filled_prompt(body, options, self._shell.user_ns)
        options["images"] = take_images(options, self._shell.user_ns)
        if not options["images"] and isinstance(prompt, str):
            raise InputError("--imagine needs a picture to ask about. Add one with --image.")
        imagine(self._model(names, output, hints, sees=True), prompt, options, output, hints, self._shell.user_ns)

    def _preferred(self, options: dict[str, Any]) -> GenerationConfig:
        """The `%config` defaults that suit a cell with these options."""
        usual = self._defaults(raw=options.get("raw", False))
        return GenerationConfig(**{k: usual[k] for k in usual if not ("choices" in options and "penalty" in k)})

    def _chat(self, name: str | None) -> Chat | None:
        if name is None:
            return None
        variables = self._shell.user_ns
        held = variables.get(name, [])
        if not isinstance(held, list) or not all(isinstance(message, dict) for message in held):
            raise InputError(f"{name} holds something other than chat messages. Choose another name for --chat.")
        chat = variables[name] = held if isinstance(held, Chat) else Chat(held)
        return chat

    def _showing(self, options: dict[str, Any]) -> tuple[str, str, bool, str | None]:
        """Take out the options that are the magic's own."""
        take = options.pop
        return (
            take("format", self.format),
            take("by", self.by),
            take("profile", self.profile),
            take("output", None),
        )

    def _defaults(self, *, raw: bool) -> dict[str, Any]:
        names = [name for name in self.trait_names(generation=True) if not (raw and name == "system")]
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _default_source(self) -> str:
        return self.default_model or default_model()

    def _model(self, names: list[str], output: LiveOutput, hints: list[str], *, sees: bool = False) -> LLM:
        if sees:
            return self.shelf.pick_for_images(names, default_model("vlm"), output, hints)
        return self.shelf.pick(LLM, names, self._default_source(), output, hints)

    def _keep(
        self,
        result: ScoredText,
        variables: tuple[str | None, ...],
        view: View,
        output: LiveOutput,
        profile: bool,
    ) -> None:
        self._bind(result, *variables)
        output.finish(view)
        if profile:
            display(result.profile._repr_mimebundle_(), raw=True)


def _listed(prompt: Any) -> list[Any]:
    return [prompt] if isinstance(prompt, str) else list(prompt)


def register(shell: Any) -> None:
    """Add the magics. `%reload_ext` keeps the loaded models, since it finds them in place."""
    if isinstance(shell.magics_manager.registry.get("NbkitMagics"), NbkitMagics):
        return
    shelf, cells = Shelf(shell.user_ns), RawCells(shell)
    for kind in (NbkitMagics, InferMagics, EmbedMagics, BenchMagics):
        shell.register_magics(kind(shell, shelf, cells))
    shell.events.register("pre_run_cell", cells.remember)
    add_completion(shell, shelf, [GENERATE, SCORE, COMPARE, MODEL, UNLOAD, INFER, EMBED, BENCH])
