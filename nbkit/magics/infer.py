"""`%infer`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from nbkit.core import progress
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.files import user_path
from nbkit.magics.arguments import Command, Flag
from nbkit.magics.cell import Cell
from nbkit.magics.flags import PROFILE_FLAGS, flags_of, output_flag
from nbkit.media import reading
from nbkit.media.images import MAX_PIXELS, open_image
from nbkit.models.base import Model, client_of, open_models
from nbkit.models.cv import CVModel
from nbkit.models.loading import default_model, load
from nbkit.results.vision import picture_format, require_other_file
from nbkit.tasks.vision.options import InferOptions
from nbkit.views.vision import vision_view

_TASKS = ("classify", "detect", "segment", "ocr", "embed-image", "custom")

INFER = Command(
    "%infer",
    "[MODEL] IMAGE [options]",
    [
        output_flag("CVResults"),
        Flag("--task TASK", f"One of {', '.join(_TASKS)}.", choices=_TASKS),
        *flags_of(InferOptions),
        Flag("--save FILE", "Write the annotated image to this PNG, JPEG or WebP file."),
        *PROFILE_FLAGS,
    ],
    most_positionals=2,
)


def infer(cell: Cell) -> None:
    """Draw a vision model's labels, boxes, masks or text on an image.

    IMAGE is a variable, a path or a URL. MODEL is a source, or a variable that holds a model or a function of yours;
    without it the current vision model is used, or else the task's default one. The result is also in _results.
    """
    names, task, path, profile = cell.names, cell.take("task"), cell.take("save"), cell.setting("profile")
    # What is wrong with the line is refused before any download.
    usage = "%infer needs an image, after the model if there is one: %infer [MODEL] photo.jpg"
    given, asked = required_media(cell, names.pop() if names else None, usage), InferOptions(**cell.options)
    if task is not None:
        asked.require_fit(task)
    if path is not None:
        picture_format(path)
        require_other_file(path, reading.file_of(given))
    limits = (client_of(model).max_pixels or 0 for model in open_models() if isinstance(model, CVModel))
    image = open_image(given, max_pixels=max([MAX_PIXELS, *limits]))  # the model applies its own
    with cell.replacing("_results"):
        model = cell.models.use(_named(cell, names[0], task) if names else _current_or_default(cell, task))
        with cell.output.showing_progress(cell.hints):
            progress.report(progress.Progress(f"Running {model.info.name}"))
            results = replace(model.infer(image, **cell.options), _source=reading.file_of(given))
    cell.keep("_results", results)
    cell.show(vision_view(results, cell.hints), profile and results.profile)
    if path is not None:
        results.save(path)


def required_media(cell: Cell, name: str | None, usage: str) -> object:
    """A line magic's last word. `usage` is the error if there is none, or if it names a model."""
    if name is None or isinstance(cell.variables.get(name), Model):
        raise InputError(usage)
    return media_named(name, cell.variables)


def media_named(name: str, variables: Mapping[str, object]) -> object:
    """A variable's value, or else a path or a URL."""
    if name in variables:
        return variables[name]
    if reading.is_url(name) or os.path.exists(user_path(name)):  # noqa: PTH110
        return name
    hint = did_you_mean(name[:100], [known for known in variables if not known.startswith("_")])
    raise InputError(f"There is no variable or file called {name[:300]}.{hint or ' Check the spelling.'}")


def _named(cell: Cell, name: str, task: str | None) -> CVModel:
    value = cell.variables.get(name)
    if value is None and name in _TASKS and not os.path.isdir(name):  # noqa: PTH112
        raise InputError(f"{name} is a task, not a model. Write --task {name}.")
    if callable(value) and not hasattr(value, "config"):
        model = load(value)  # anew each time, since the function may have been edited
    elif task is None or isinstance(value, Model):
        model = cell.models.find(name, CVModel)
    else:
        model = _loaded_for(task, value if isinstance(value, str) else name) or cell.models.open(name, {"task": task})
    assert isinstance(model, CVModel)
    if task not in (None, model.task):
        raise InputError(f"{name} was loaded for the task {model.task}, not {task}. Leave out --task, or {name}.")
    return model


def _current_or_default(cell: Cell, task: str | None) -> CVModel:
    """A default is not made current, so that one cell's --task does not change what the next one means."""
    current = cell.models.current(CVModel)
    if current is not None and task in (None, current.task):
        return current
    if task == "custom":
        raise InputError("A custom task needs your function before the image: %infer my_function photo.jpg")
    wanted = task or "classify"
    source = None if task == "ocr" else default_model(wanted)
    cell.hints.append(
        f"No model was chosen, so this uses {source or 'the models of rapidocr'}. Pick another with %model"
        + ("." if task else ", or another task with --task detect, segment, ocr or embed-image.")
    )
    with cell.output.showing_progress(cell.hints):
        model = _loaded_for(wanted, source) or cell.models.open(None, {"task": wanted})
    assert isinstance(model, CVModel)
    return model


def _loaded_for(task: str, source: str | None) -> CVModel | None:
    models = (model for model in open_models()[::-1] if isinstance(model, CVModel))
    return next((model for model in models if (model.task, model.info.source) == (task, source)), None)
