"""`%infer`."""

from __future__ import annotations

import os
from dataclasses import replace

from IPython.core.magic import magics_class
from IPython.display import display

from nbkit.backends.vision.options import SEGMENTATIONS, THRESHOLDS, TOP_LABELS, InferOptions
from nbkit.core import media, progress
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.files import user_path
from nbkit.core.images import MAX_PIXELS, open_image
from nbkit.magics.arguments import Command, Option
from nbkit.magics.commands import GENERATE, variable_name
from nbkit.magics.declaring import NotebookMagics, magic
from nbkit.magics.watching import cell_output
from nbkit.models.base import Model, open_models
from nbkit.models.cv import CVModel
from nbkit.models.loading import default_model, load
from nbkit.results.views.live import LiveOutput
from nbkit.results.vision import picture_format, require_other_file

_TASKS = ("classify", "detect", "segment", "ocr", "embed-image", "custom")
_USUAL_THRESHOLDS = ", ".join(f"{task} {threshold}" for task, threshold in THRESHOLDS.items())

INFER = Command(
    "%infer",
    "[MODEL] IMAGE [options]",
    """
    Draw a vision model's labels, boxes, masks or text on an image.

    IMAGE is a variable, a path or a URL. MODEL is a source, or a variable that holds a model or a function of yours;
    without it the current vision model is used, or else the task's default one. The result is also in _results.
    """,
    [
        Option(("-o", "--output"), "Store the CVResults in this variable.", "NAME", variable_name),
        Option(("--task",), f"{', '.join(_TASKS)}.", "TASK", choices=_TASKS),
        Option(("--top-k",), f"Keep the K surest results (classify {TOP_LABELS}).", "K", int),
        Option(("--threshold",), f"The least confidence that is kept ({_USUAL_THRESHOLDS}).", "P", float),
        Option(("--segmentation",), f"{', '.join(SEGMENTATIONS)}.", "KIND", choices=SEGMENTATIONS),
        Option(("--save",), "Write the annotated image to this PNG, JPEG or WebP file.", "FILE"),
        *(GENERATE.flags[flag] for flag in ("--profile", "--no-profile")),
    ],
    most_positionals=2,
)


@magics_class
class InferMagics(NotebookMagics):
    @magic(INFER)
    def infer(self, line: str) -> None:
        from nbkit.results.views.findings import findings_view

        with cell_output() as output:
            names, options = INFER.parse(line)
            variable, task, path = (options.pop(name, None) for name in ("output", "task", "save"))
            profile = options.pop("profile", self.settings.profile)
            # What is wrong with the line is refused before any download.
            given, asked = self._image(names.pop() if names else None), InferOptions(**options)
            if task is not None:
                asked.require_fit(task)
            if path is not None:
                picture_format(path)
                require_other_file(path, media.file_of(given))
            limits = (model._max_pixels or 0 for model in open_models() if isinstance(model, CVModel))
            image = open_image(given, max_pixels=max([MAX_PIXELS, *limits]))  # the model applies its own
            hints: list[str] = []
            with self._replacing("_results", variable):
                model = self._named(names[0], task) if names else self._usual(task, output, hints)
                self.shelf.use(model)
                with output.showing_progress(hints):
                    progress.report(progress.Progress(f"Running {model.info.name}"))
                    results = replace(model.infer(image, **options), _source=media.file_of(given))
            self._bind(results, "_results", variable)
            output.finish(findings_view(results, hints))
            if profile:
                display(results.profile._repr_mimebundle_(), raw=True)
            if path is not None:
                results.save(path)

    def _image(self, name: str | None) -> object:
        variables = self._shell.user_ns
        if name is None or isinstance(variables.get(name), Model):
            raise InputError("%infer needs an image, after the model if there is one: %infer [MODEL] photo.jpg")
        if name in variables:
            return variables[name]
        if media.is_url(name) or os.path.exists(user_path(name)):  # noqa: PTH110
            return name
        hint = did_you_mean(name[:100], [known for known in variables if not known.startswith("_")])
        raise InputError(f"There is no variable or file called {name[:300]}.{hint or ' Check the spelling.'}")

    def _named(self, name: str, task: str | None) -> CVModel:
        value = self._shell.user_ns.get(name)
        if value is None and name in _TASKS and not os.path.isdir(name):  # noqa: PTH112
            raise InputError(f"{name} is a task, not a model. Write --task {name}.")
        if callable(value) and not hasattr(value, "config"):
            model = load(value)  # anew each time, since the function may have been edited
        elif task is None or isinstance(value, Model):
            model = self.shelf.find(name, CVModel)
        else:
            model = self._loaded_for(task, value if isinstance(value, str) else name)
            model = model or self.shelf.open(name, {"task": task})
        assert isinstance(model, CVModel)
        if task not in (None, model.task):
            raise InputError(f"{name} was loaded for the task {model.task}, not {task}. Leave out --task, or {name}.")
        return model

    def _usual(self, task: str | None, output: LiveOutput, hints: list[str]) -> CVModel:
        """A default is not made current, so that one cell's --task does not change what the next one means."""
        current = self.shelf.current(CVModel)
        if current is not None and task in (None, current.task):
            return current
        if task == "custom":
            raise InputError("A custom task needs your function before the image: %infer my_function photo.jpg")
        source = None if task == "ocr" else default_model(task or "classify")
        hints.append(
            f"No model was chosen, so this uses {source or 'the models of rapidocr'}. Pick another with %model"
            + ("." if task else ", or another task with --task detect, segment, ocr or embed-image.")
        )
        with output.showing_progress(hints):
            loaded = self._loaded_for(task or "classify", source) if source else None
            model = loaded or self.shelf.open(None, {"task": task or "classify"})
        assert isinstance(model, CVModel)
        return model

    def _loaded_for(self, task: str, source: str) -> CVModel | None:
        models = (model for model in open_models()[::-1] if isinstance(model, CVModel))
        return next((model for model in models if (model.task, model.info.source) == (task, source)), None)
