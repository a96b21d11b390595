"""`%%evaluate`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbkit import metrics
from nbkit.analysis.evaluate.grid import Grid, tasks_of
from nbkit.analysis.evaluate.labelled import Labels
from nbkit.analysis.evaluate.task import Task
from nbkit.core import interrupts, placeholders
from nbkit.core.config import PROMPT_OPTIONS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.options import options_of
from nbkit.core.tables.kinds import as_frame
from nbkit.magics.arguments import Command, Flag
from nbkit.magics.cell import Cell
from nbkit.magics.flags import LITERAL, PROMPT_FLAGS, flags_of, variable_name
from nbkit.magics.map import images_meant, refuse_columns_in_system
from nbkit.magics.variables import value_named
from nbkit.models.llm import LLM
from nbkit.models.mapping.prompts import shows_pictures
from nbkit.results.display import draw
from nbkit.results.evaluation import Evaluation
from nbkit.results.experiment import Experiment

_BODY = "cell"

EVALUATE = Command(
    "%%evaluate",
    "[MODEL ...] --over FRAME [options]",
    [
        Flag("-o --output NAME", "Store the `Evaluation` or `Experiment` in this variable.", variable_name),
        Flag("--over FRAME", "The labelled rows. Each fills in the body's `{{column}}`."),
        Flag("--answers COLUMN", "The column of accepted answers. Default: `answer`."),
        Flag("--answers-as READING", "How to read that column, where an error asks for it."),
        Flag("--metric METRIC", "The name of one of `nbkit.metrics`, or of a variable with your own function."),
        Flag("--prompts A B ...", "Also run the templates in these variables: each holds one, or a dict.", many=True),
        Flag("--by COLUMN", "Also score each group of rows that share a value of this column."),
        Flag("--options COLUMN ...", "The columns of a multiple-choice set's options.", many=True),
        Flag("--examples FRAME", "Solved rows to put before each multiple-choice question."),
        Flag("--shots N", "How many of them.", int),
        Flag("--samples N", "Score the majority of this many answers to each row.", int),
        Flag("--checkpoint FILE", "Keep the finished rows of every run in this file, and resume from it."),
        *flags_of(GenerationConfig, options_of(GenerationConfig).keys() - PROMPT_OPTIONS),
        *(flag for flag in PROMPT_FLAGS if flag is not LITERAL),
    ],
    most_positionals=16,
)


def evaluate(cell: Cell) -> None:
    """Run the cell's text on every row of a labelled table, and score the answers. Several runs are compared.

    Each MODEL is a variable or a source; without any, the current model is used. Of several, a source that is not
    loaded is loaded only for its own runs. The first model on the cell's own text is the reference.
    Answers are greedy unless the line gives a temperature. The result is also in _evaluation.
    """
    variables = cell.variables
    if (over := cell.take("over")) is None:
        raise InputError("%%evaluate needs labelled rows. Add --over FRAME --answers COLUMN.")
    if cell.variable == over:
        raise InputError(f"-o {over} would replace the frame with its score. Choose another name.")
    if len(set(cell.names)) < len(cell.names):
        raise InputError("A model is named twice. Name each once, as in: %%evaluate full q4 --over rows")
    frame, templates = as_frame(value_named("--over", over, variables)), _templates(cell)
    metric = cell.take("metric")
    if metric is not None and metric not in metrics.__all__ and metric.strip("{} ") in variables:
        metric = value_named("--metric", metric, variables)
    labels = Labels(
        cell.take("answers", "answer"), cell.take("answers_as"), metric, cell.take("options"), cell.take("by")
    )
    examples, shots, checkpoint = cell.take("examples"), cell.take("shots"), cell.take("checkpoint")
    examples = examples and value_named("--examples", examples, variables)
    columns = [str(column) for column in frame.columns]
    images = [image for word in cell.take("images", ()) for image in images_meant(word, columns, variables)]
    refuse_columns_in_system(cell.options.get("system", ""), columns)
    cell.fill_options()
    settings = {"samples": cell.take("samples"), "images": images or None}
    system = cell.config(["system"]).system
    settings |= {**({} if system is None else {"system": system}), **cell.options}

    def task(template: Any) -> Task:
        return Task(frame, template, labels, settings, examples=examples, shots=shots, variables=variables)

    tasks = tasks_of(templates, task)
    with cell.replacing("_evaluation"):
        grid = Grid(_models(cell, sees=bool(images) or shows_pictures(frame, cell.body)), tasks)
        kind = Experiment if grid.compares else Evaluation
        earlier = kind.last
        try:
            grid.run(checkpoint and placeholders.fill(checkpoint, variables))
        finally:
            with interrupts.held():
                if (result := kind.last) is not None and result is not earlier:
                    cell.keep("_evaluation", result)
                    cell.show(draw(replace(result, notes=(*cell.hints, *result.notes))))


def _models(cell: Cell, *, sees: bool) -> object:
    if len(cell.names) < 2:
        return cell.language_model(sees=sees)
    models = cell.models
    return {name: models.find(name, LLM) if models.matching(name) else models.named(name) for name in cell.names}


def _templates(cell: Cell) -> object:
    if not (words := cell.take("prompts")):
        return cell.body
    templates: dict[str, Any] = {_BODY: cell.body}
    for word in words:
        held = value_named("--prompts", word, cell.variables)
        for name, template in held.items() if isinstance(held, Mapping) else [(word.strip("{} "), held)]:
            if str(name) in templates:
                raise InputError(f"Two prompts are called {name}, where the cell's own is {_BODY}. Rename one.")
            templates[str(name)] = template
    return templates
