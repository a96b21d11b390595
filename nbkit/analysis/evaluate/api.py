"""A model's score on labelled rows."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbkit import metrics
from nbkit.analysis.evaluate import grading, tables
from nbkit.analysis.evaluate.ground_truth import read_ground_truth
from nbkit.analysis.evaluate.methods import by_generation, by_likelihood
from nbkit.analysis.evaluate.mmlu_prompt import FewShotExamples
from nbkit.analysis.evaluate.options import Question
from nbkit.core import checks, interrupts
from nbkit.core.config import GenerationConfig, changed_options
from nbkit.core.errors import InputError
from nbkit.core.options import build
from nbkit.core.tokens import StopReason
from nbkit.metrics.lookup import metric_named
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.models.mapping.prompts import RowPrompts
from nbkit.models.partial import keeping
from nbkit.models.seeding import checked_count
from nbkit.results.evaluation import SHOWN_ROWS, Evaluation, Glimpse, worst_first
from nbkit.views.live import passing_progress
from nbkit.views.markup import counted
from nbkit.views.pictures import thumbnail

if TYPE_CHECKING:
    import pandas as pd

_SHOTS, _MOST_SHOTS = 5, 1000
_THUMBNAILS, _THUMBNAIL_SIDE = 2, 80


def evaluate(
    llm: LLM,
    frame: pd.DataFrame,
    template: str,
    *,
    answers: str = "answer",
    answers_as: str | None = None,
    metric: str | grading.Metric | None = None,
    options: str | Sequence[str] | None = None,
    examples: pd.DataFrame | None = None,
    shots: int | None = None,
    samples: int | None = None,
    **settings: Any,
) -> Evaluation:
    """Answer a prompt for each row of a frame, and score the answers against a column.

    A multiple-choice set is scored by the log-likelihood of each option's letter, as MMLU is, unless the template
    shows its options. Answers to any other set are generated, greedily unless you pass a temperature. A row that fails
    scores 0. After an interrupt or an error, `Evaluation.last` holds the rows that were finished.

    Args:
        llm: The model.
        frame: The labelled rows.
        template: The prompt, with `{{column}}` where a row's value goes.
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
        **settings: Any keyword of `LLM.map`, such as `images`, `choices`, `max_tokens` or `checkpoint`.

    Returns:
        The score with its 95% interval, the calibration, and every row.

    Examples:
        >>> capitals = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Rome"]})
        >>> result = nbkit.evaluate(llm, capitals, "The capital of {{country}}?", metric="contains", max_tokens=10)
        >>> result.score, result.total_rows
        (1.0, 2)
    """
    if not isinstance(llm, LLM):
        checks.refuse("llm", "a language model from nbkit.load", llm)
    started, given_rows, reader = time.perf_counter(), frame, client_of(llm).reader()
    frame, settings = tables.tidied(frame, template, "frame"), _with_config(**settings)
    samples = None if samples is None else checked_count("samples", samples)
    settings = {"samples": samples, **settings}
    prompts = RowPrompts(frame, template, reader, images=settings.get("images"))
    used = tables.template_columns(template, frame)
    count = (0 if examples is None else _SHOTS) if shots is None else checks.whole("shots", shots, 0, _MOST_SHOTS)
    source = tables.tidied(examples, template, "examples") if examples is not None and count else None
    metric = None if metric is None else metric_named(metric)
    truth = read_ground_truth(frame, used, settings, answers, answers_as, metric, options, source)
    if truth.by_likelihood:
        source, solved = (frame, truth.questions) if source is None else (source, truth.examples)
        pool = FewShotExamples(source, RowPrompts(source, template, reader), solved, count) if count else None
        method = by_likelihood(llm, frame, template, settings, prompts, truth.questions, pool)
    elif examples is not None or shots:
        raise InputError(
            "examples and shots are for sets that are scored by log-likelihood. Name the options' columns with "
            "options=, or write the examples into the template."
        )
    else:
        method = by_generation(llm, frame, template, settings, truth)
    metric_error: Exception | None = None

    @interrupts.watched()  # the caller's metric, or a picture's download, may hang
    def result(reason: StopReason) -> Evaluation | None:
        nonlocal metric_error
        if (given := method.answers()) is None:
            return None
        predictions = [truth.prediction(at, x) if isinstance(x, str) else x for at, x in enumerate(given["output"])]
        rows, metric_error = grading.graded(given, predictions, truth.keys, truth.metric)
        unparsed = grading.unparsed(rows, predictions) if truth.metric is metrics.multiple_choice else None
        notes = [*prompts.hints, *method.notes, *grading.caveats(rows)]
        notes += [f"{counted(unparsed, 'answer')} named no option and scored 0."] if unparsed else []
        notes += [f"Skipped {counted(empty, 'empty row')}."] if (empty := len(given_rows) - len(frame)) else []
        name = getattr(truth.metric, "__name__", "score").replace("<lambda>", "score")
        return Evaluation(
            metric="accuracy" if truth.by_likelihood else name,
            model=llm.info,
            stop_reason=reason,
            time_s=time.perf_counter() - started,
            unparsed=unparsed,
            reading=f'The column "{answers}" was read as {truth.description}.',
            notes=tuple(notes),
            samples=samples,
            _rows=_with_inputs(rows, frame, used),
            _method=method.name,
            _shown={at: _glimpse(prompts, truth.questions, at) for at in worst_first(rows)[:SHOWN_ROWS]},
        )

    with keeping(result, lambda last: setattr(Evaluation, "last", last), show=True) as kept, passing_progress():
        method.run()
    if (whole := kept.result).errors == whole.total_rows:
        cause = next(error for error, key in zip(whole.to_frame()["error"], truth.keys, strict=True) if not key.error)
        raise InputError(f"Every row failed; they are in nbkit.Evaluation.last. The first: {cause}") from metric_error
    return whole


def _with_config(config: object = None, **settings: Any) -> dict[str, Any]:
    """Turn what `config` sets into keywords, so that a run stays greedy and its `choices` are checked as usual."""
    whole = build(GenerationConfig, config, {})
    return {**{name: getattr(whole, name) for name in sorted(changed_options(whole))}, **settings}


def _with_inputs(rows: pd.DataFrame, frame: pd.DataFrame, used: list[str]) -> pd.DataFrame:
    """The template's columns go first, if they hold text or numbers and their names are free."""
    from pandas.api.types import infer_dtype

    for name in reversed(dict.fromkeys(used)):
        cells = frame.iloc[:, [str(each) for each in frame.columns].index(name)]
        if name not in rows and infer_dtype(cells) not in ("mixed", "bytes"):
            rows.insert(0, name, cells.copy().set_axis(rows.index))
    return rows


def _glimpse(prompts: RowPrompts, questions: Sequence[Question], at: int) -> Glimpse:
    """A row's input, for the view."""
    pictures = "".join(thumbnail(image, _THUMBNAIL_SIDE) for image in prompts.images(at, _THUMBNAILS))
    return Glimpse("\n".join(prompts.texts(at)), pictures, questions[at].options if questions else {})
