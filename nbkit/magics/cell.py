"""One run of a magic: its parsed line, its output, and the steps that every magic shares."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from IPython.display import display

from nbkit.core import interrupts, placeholders
from nbkit.core.config import DRAW_OPTIONS, GenerationConfig, with_temperature
from nbkit.core.errors import EngineError, InputError, NbkitError
from nbkit.core.filled import joined
from nbkit.core.options import build, derive
from nbkit.decoding.beam_job import BeamJob
from nbkit.decoding.jobs import GenerationJob, Job
from nbkit.magics.arguments import Command
from nbkit.magics.settings import CONFIGURABLE, NbkitMagics
from nbkit.magics.variables import images_named, resolve
from nbkit.media.parts import Opened, PartReader
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.models.loading import default_model
from nbkit.views.live import FRAME_S, LiveOutput
from nbkit.views.markup import View, counted
from nbkit.views.pictures import gallery
from nbkit.views.scales import Scale
from nbkit.views.streaming import StreamingView, progress_view

_CPU_FRAME_S = 0.2  # each frame takes some milliseconds from the model's own cores


class Cell:
    """A magic takes its own flags out of `options`, and what is left there are the options of its config.

    Attributes:
        names: The positional arguments.
        variable: The name that `-o` gave.
        hints: Remarks to show with the result.
    """

    def __init__(
        self, notebook: NbkitMagics, command: Command, line: str, body: str | None, output: LiveOutput
    ) -> None:
        self.notebook, self.models, self.output = notebook, notebook.models, output
        self.variables: dict[str, Any] = notebook.shell.user_ns
        self.names, self.options = command.parse(line)
        self.body = "" if body is None else notebook.raw_cells.body(body)
        resolve(self.options, self.variables)
        self.variable: str | None = self.take("output")
        self.literal: bool = self.take("literal", False)
        if "strength" in self.options and "steer" not in self.options:
            raise InputError("--strength says how hard to steer. Add --steer DIRECTION.")
        self._direction, self._strength = self.take("steer"), self.take("strength", 1.0)
        self.hints: list[str] = []
        self._defaults: dict[str, Any] = {}

    def take(self, name: str, default: Any = None) -> Any:
        return self.options.pop(name, default)

    def setting(self, name: str) -> Any:
        """Take a flag that `%config` has the default for."""
        return self.take(name, getattr(self.notebook, name))

    def refuse_with(self, flag: str, others: Collection[str]) -> None:
        """Refuse any of the `others` that is on, since it does not go with `flag`."""
        for name in others:
            if self.take(name):
                raise InputError(f"--{name} and --{flag} do not go together. Leave one of them out.")

    def images(self) -> list[Any]:
        return [image for word in self.take("images", ()) for image in images_named(word, self.variables)]

    def prompt(self, *, text_only: bool = False) -> Any:
        """The body, filled in: a text, or a list of parts if it has images. It fills in the options too."""
        self.fill_options()
        self.hint_at_braces()
        if self.literal:
            return self.body
        return placeholders.fill_text(self.body, self.variables) if text_only else self._filled(self.body)

    def fill_options(self) -> None:
        if "system" in self.options and not self.literal:
            self.options["system"] = placeholders.fill(self.options["system"], self.variables)
        if "prompt" in self.options and not self.literal:
            self.options["prompt"] = self._filled(self.options["prompt"])

    def hint_at_braces(self) -> None:
        """Say so if the body has braces that look meant as a placeholder, but are not one."""
        if not self.literal and (hint := placeholders.hint(self.body, self.variables)):
            self.hints.append(hint)

    def _filled(self, text: str) -> Any:
        parts = placeholders.fill_parts(text, self.variables)
        return joined(parts) if all(isinstance(part, str) for part in parts) else parts

    def config(self, defaults: Collection[str] = CONFIGURABLE) -> GenerationConfig:
        """Check the options, over those `defaults` that `%config` sets. Call it before any model is loaded."""
        self._defaults = self.notebook.defaults_for(self.options, defaults)
        try:
            base = GenerationConfig(**self._defaults)
        except InputError as error:
            raise InputError(f"In %config NbkitMagics, {error} Set it again, or to None.") from None
        return build(GenerationConfig, base, self.options)

    def fitted(self, config: GenerationConfig, model: LLM, *, refusing: bool = True) -> GenerationConfig:
        """`config` without the `%config` defaults that the model cannot honour. The cell's own are refused."""
        if not self._defaults:
            return config
        wanted = with_temperature(config)
        settled = client_of(model).settle(wanted, self.options if refusing else ())
        left_out = [name for name in self._defaults if getattr(settled, name) != getattr(wanted, name)]
        if wanted.temperature == 0 and settled.top_k == 1:  # greedy by other means
            left_out = [name for name in left_out if name not in DRAW_OPTIONS]
        self.notebook.report_left_out(model, left_out, f"{model.info.name} on {model.info.backend} does not take")
        return derive(config, **{name: CONFIGURABLE[name].default for name in left_out})

    def language_model(self, *, sees: bool) -> LLM:
        """The model that the line names, or else the current one, or else the default. It is loaded if need be.

        Under `--steer`, this is a variant of it, which lasts for as long as something refers to it.
        """
        model = self._chosen_model(sees=sees)
        return model if self._direction is None else model.with_steering(self._direction, self._strength)

    def _chosen_model(self, *, sees: bool) -> LLM:
        preferred = self.notebook.default_model
        if not sees:
            return self.models.pick(LLM, self.names, preferred or default_model(), self.output, self.hints)
        if preferred and not self.names:  # it may be one that sees
            self.models.pick(LLM, self.names, preferred, self.output, [])
        return self.models.pick_for_images(self.names, default_model("vlm"), self.output, self.hints)

    @contextmanager
    def replacing(self, *names: str | None) -> Iterator[Callable[[], None]]:
        """If the block's work is cut short, delete the earlier results in these variables and in `-o`'s.

        Call what it yields when the work begins. Until then, a cell that is refused leaves them as they were.
        """
        earlier = {name: self.variables[name] for name in (*names, self.variable) if name in self.variables}

        def forget() -> None:
            while earlier:
                name, value = earlier.popitem()
                if self.variables.get(name) is value:
                    self.variables.pop(name, None)

        try:
            yield forget
        except BaseException as error:
            if isinstance(error, EngineError) or not isinstance(error, NbkitError):
                forget()
            raise

    def watch(self, job: Job, keep: Callable[[], None], scale: Scale | None = None) -> None:
        """Draw a job until it ends. `keep` runs on what there is, before an interrupt or error is raised."""
        try:
            pictures = gallery(job.images if isinstance(job, GenerationJob) else [])
            view = StreamingView(job.model, scale, self.hints, pictures)
            while not job.wait(_CPU_FRAME_S if job.model.device == "cpu" else FRAME_S):
                self.output.update(_answer_so_far(job, view) or progress_view(job.progress(), self.hints, pictures))
        finally:
            with interrupts.held():
                job.cancel()
                if job.tokens or job.error is None:
                    keep()
        if job.error is not None:
            raise job.error

    def keep(self, name: str, result: object) -> None:
        """Leave a result in the magic's own variable, and in `-o`'s."""
        self.variables.update(dict.fromkeys(filter(None, (name, self.variable)), result))

    def show(self, view: View, chart: object = None) -> None:
        """End the live output with this view, and display any chart under it."""
        self.output.finish(view)
        if chart:
            display(chart)


def _answer_so_far(job: Job, view: StreamingView) -> View | None:
    if isinstance(job, BeamJob) and job.count:
        settled, tentative = job.leading()
        return view.of(settled, f"searching with {counted(job.config.beams or 1, 'beam')}", tentative)
    if isinstance(job, GenerationJob) and job.tokens:
        return view.of(job.tokens, "scoring the fields’ options" if job.ending else "generating")
    return None


def with_images(images: list[Any], prompt: Any, reader: PartReader) -> list[Any]:
    """The parts of a prompt, after these images, which are opened now and not again."""
    opened = [Opened(part["image"]) for part in reader.images(images)]
    return [*opened, *([prompt] if isinstance(prompt, str) else prompt)]
