"""`%%score` and `%%compare`."""

from __future__ import annotations

from IPython.core.magic import magics_class

from nbkit.analysis.compare import compare
from nbkit.core.config import GenerationConfig, build
from nbkit.core.errors import InputError
from nbkit.core.messages import checked_prompt
from nbkit.magics.cells import filled, filled_prompt, take_images
from nbkit.magics.commands import COMPARE, SCORE
from nbkit.magics.declaring import NotebookMagics, magic
from nbkit.magics.variables import resolve
from nbkit.magics.watching import cell_output, watch
from nbkit.models.llm import LLM
from nbkit.results.views.cards import scores_view
from nbkit.results.views.comparing import comparison_view


@magics_class
class ScoringMagics(NotebookMagics):
    @magic(COMPARE)
    def compare(self, line: str, cell: str) -> None:
        with cell_output() as output:
            names, options = COMPARE.parse(line)
            resolve(options, self._shell.user_ns)
            fill = filled if options.get("text") else filled_prompt
            body, hints = fill(self.cells.body(cell), options, self._shell.user_ns)
            if images := take_images(options, self._shell.user_ns):
                if options.get("text"):
                    raise InputError("--image goes with a prompt, and --text makes the body a text. Leave one out.")
                body = checked_prompt(body, images)
            if len(set(names)) < max(2, len(names)):
                raise InputError("%%compare needs two or more different models, as in: %%compare full q4")
            variable, given = options.pop("output", None), "text" if options.pop("text", False) else "prompt"
            defaults = self.settings.preferred(options, ["system"]) if given == "prompt" else {}
            build(GenerationConfig, None, options)  # so that a bad value is refused before any download
            with self._replacing("_comparison", variable) as begin:
                models = {name: self.shelf.find(name, LLM) for name in names}
                for model in models.values():  # all get the same prompt, so what one cannot take, none gets
                    defaults = self.settings.taken_by(model, defaults, {})
                begin()
                comparison = compare(models, **{given: body}, **defaults, **options)
            self._bind(comparison, "_comparison", variable)
            output.finish(comparison_view(comparison, hints))

    @magic(SCORE)
    def score(self, line: str, cell: str) -> None:
        with cell_output() as output:
            names, options = SCORE.parse(line)
            resolve(options, self._shell.user_ns)
            text, hints = filled(self.cells.body(cell), options, self._shell.user_ns)
            _, by, profile, variable = self.settings.showing(options)
            prompt, echo = options.pop("prompt", None), options.pop("echo", False)
            images = take_images(options, self._shell.user_ns)
            defaults = self.settings.preferred(options, ["top_logprobs", *(["system"] if prompt is not None else [])])
            build(GenerationConfig, None, options)
            with self._replacing("_scores", variable) as begin:
                model = self._language_model(names, output, hints, sees=bool(images) or isinstance(prompt, list))
                config = GenerationConfig(**self.settings.taken_by(model, defaults, options), **options)
                job = model._start_scoring(text, prompt, config, echo, images)
                begin()

            def keep() -> None:
                scores = job.result()
                self._keep(scores, ("_scores", variable), scores_view(scores, by, hints), output, profile)

            watch(job, output, None, hints, keep)
