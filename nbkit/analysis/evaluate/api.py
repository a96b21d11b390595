"""The scores of models and prompts on labelled rows."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, overload

from nbkit.analysis.evaluate import grading
from nbkit.analysis.evaluate.grid import Grid, tasks_of
from nbkit.analysis.evaluate.labelled import Labels
from nbkit.analysis.evaluate.task import Task
from nbkit.core.config import GenerationConfig, changed_options
from nbkit.core.options import build
from nbkit.core.tables.kinds import as_frame
from nbkit.models.llm import LLM
from nbkit.models.mapping.template import TemplateLike
from nbkit.results.evaluation import Evaluation
from nbkit.results.experiment import Experiment

Source: TypeAlias = str | os.PathLike[str]
Subject: TypeAlias = LLM | Source | tuple[Source, Mapping[str, Any]]


@overload
def evaluate(llm: Subject, frame: Any, template: TemplateLike, **settings: Any) -> Evaluation: ...
@overload
def evaluate(llm: Subject, frame: Any, template: Mapping[str, TemplateLike], **settings: Any) -> Experiment: ...
@overload
def evaluate(
    llm: Mapping[str, Subject], frame: Any, template: TemplateLike | Mapping[str, TemplateLike], **settings: Any
) -> Experiment: ...
def evaluate(
    llm: Subject | Mapping[str, Subject],
    frame: Any,
    template: TemplateLike | Mapping[str, TemplateLike],
    *,
    answers: str = "answer",
    answers_as: str | None = None,
    metric: str | grading.Metric | None = None,
    options: str | Sequence[str] | None = None,
    examples: Any = None,
    shots: int | None = None,
    samples: int | None = None,
    by: str | None = None,
    **settings: Any,
) -> Evaluation | Experiment:
    """Answer a prompt for each row of a frame, and score the answers against a column.

    A multiple-choice set is scored by the log-likelihood of each option's letter, as MMLU is, unless the template
    shows its options. Answers to any other set are generated, greedily unless you pass a temperature. A row that fails
    scores 0. After an interrupt or an error, `Evaluation.last` holds the rows that were finished.

    With a dict of models, of templates or of both, each model runs each template, and the runs are compared with the
    first, row by row. One `checkpoint` covers them all, and `Experiment.last` holds what was finished.

    Args:
        llm: The model, or a dict of them by name. A source, or a pair of a source and `load`'s options, is loaded for
            its own runs and closed before the next.
        frame: The labelled rows: a pandas or Polars frame, a Hugging Face dataset, or a list of dicts.
        template: The prompt, as a text or as chat messages, with `{{column}}` where a row's value goes. Or a dict of
            them by name.
        answers: The column of accepted answers.
        answers_as: How to read that column, where an error says that it is ambiguous: `"text"`, `"lists"` or
            `"decimal_comma"`; for multiple choice, `"letters"`, `"from_0"`, `"from_1"` or `"text"`.
        metric: The name of one of `nbkit.metrics`, or a function of an answer and its list of references that gives
            0 to 1. By default `exact_match`, or the right option in a multiple-choice set.
        options: The column that lists each row's options, or a column for each option. Usual names, such as
            `choices` or `A` to `D`, are found without it.
        examples: Solved rows to put before each multiple-choice question.
        shots: How many of them: 5 with `examples`, and otherwise 0. Without `examples`, they come from `frame`.
        samples: Draw this many answers for each row, up to 1,000, and score their majority. They vote on the option
            that each names; on its last number, if the references are numbers and the metric is `contains` or your
            own; or else on the whole answer. `vote_on` overrides that. It does not go with log-likelihood.
        by: A column whose groups the view scores one by one, as the result's `by` does.
        **settings: Any keyword of `LLM.map`, such as `images`, `choices`, `max_tokens` or `checkpoint`.

    Returns:
        The score with its 95% interval, the calibration, and every row. With a dict, an `Experiment` of those.

    Examples:
        >>> capitals = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Rome"]})
        >>> result = nbkit.evaluate(llm, capitals, "The capital of {{country}}?", metric="contains", max_tokens=10)
        >>> result.score, result.total_rows
        (1.0, 2)
        >>> prompts = {"question": "The capital of {{country}}?", "order": "Name the capital of {{country}}."}
        >>> experiment = nbkit.evaluate(llm, capitals, prompts, metric="contains", max_tokens=10)
        >>> experiment.summary["score"].to_dict()
        {'question': 1.0, 'order': 1.0}
    """
    frame, labels, settings = (
        as_frame(frame),
        Labels(answers, answers_as, metric, options, by),
        _with_config(**settings),
    )
    settings = {"samples": samples, **settings}
    checkpoint = settings.pop("checkpoint", None)
    tasks = tasks_of(template, lambda each: Task(frame, each, labels, settings, examples=examples, shots=shots))
    return Grid(llm, tasks).run(checkpoint)


def _with_config(config: object = None, **settings: Any) -> dict[str, Any]:
    """Turn what `config` sets into keywords, so that a run stays greedy and its `choices` are checked as usual."""
    whole = build(GenerationConfig, config, {})
    return {**{name: getattr(whole, name) for name in sorted(changed_options(whole))}, **settings}
