"""A model's score on labelled rows."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nbkit import metrics
from nbkit.analysis.evaluating import grading
from nbkit.analysis.evaluating.exam import Examples
from nbkit.analysis.evaluating.options import Question, column, read_questions, usual_columns
from nbkit.analysis.evaluating.sittings import Generating, Weighing
from nbkit.analysis.partial import keeping_partial
from nbkit.core import checks, placeholders
from nbkit.core.constraints import CONSTRAINTS
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.tokens import StopReason
from nbkit.models.llm import LLM
from nbkit.models.mapping.prompts import ImageFile, RowPrompts, as_frame
from nbkit.results.evaluation import SHOWN_ROWS, Evaluation, Glimpse
from nbkit.results.views.live import passing_progress
from nbkit.results.views.markup import counted
from nbkit.results.views.pictures import thumbnail

if TYPE_CHECKING:
    import pandas as pd

_SHOTS, _MOST_SHOTS = 5, 1000
_THUMBNAILS, _THUMBNAIL_SIDE = 2, 80
_AS_TEXT = 'The answers were compared as text. To compare option letters, pass metric="multiple_choice".'
_FOR_OPTIONS = (metrics.exact_match, metrics.multiple_choice)


def evaluate(
    llm: LLM,
    frame: pd.DataFrame,
    template: str,
    *,
    answers: str = "answer",
    metric: str | grading.Metric = "exact_match",
    options: str | Sequence[str] | None = None,
    examples: pd.DataFrame | None = None,
    shots: int | None = None,
    **settings: Any,
) -> Evaluation:
    """Answer `template` for each row, and score that against the `answers` column. Other keywords are `LLM.map`'s.

    A multiple-choice set is scored by log-likelihood, after `shots` solved `examples`. Its options are in the columns
    that `options` names; or else in `choices`, `options` or `A` to `D`, if the template leaves those out.
    After an interrupt or an error, `Evaluation.last` holds the rows that were finished.
    """
    if not isinstance(llm, LLM):
        checks.refuse("llm", "a language model from nbkit.load", llm)
    function, started = metrics._named(metric), time.perf_counter()
    frame = _with_rows(frame, "frame")
    prompts = RowPrompts(frame, template, llm._reader(), images=settings.get("images"))
    labels = column(frame, answers, "answers")
    used = [piece.name for piece in placeholders.split(template, map(str, frame.columns)) if not isinstance(piece, str)]
    columns, weighed = _option_columns(frame, used, answers, options, function, settings)
    function = metrics.multiple_choice if weighed else function
    questions = read_questions(frame, columns, answers, "frame") if columns else []
    keys = [grading.Key([each.answer] if each.answer else [], each.error) for each in questions]
    keys = keys or [grading.key_of(label, function) for label in labels]
    if all(key.error for key in keys):
        raise InputError(f"No row can be scored. {keys[0].error}")
    sitting: Generating | Weighing
    if weighed:
        solved = _examples(llm, frame, examples, shots, template, columns, answers)
        sitting = Weighing(llm, frame, template, settings, prompts, questions, solved)
    elif examples is not None or shots:
        raise InputError(
            "examples and shots are for sets that are scored by log-likelihood. Name the options' columns with "
            "options=, or write the examples into the template."
        )
    else:
        sitting = Generating(llm, frame, template, settings)
    failures: list[Exception | None] = []

    def result(reason: StopReason) -> Evaluation | None:
        if (given := sitting.answers()) is None:
            return None
        rows, raised = grading.graded(given, keys, function)
        failures.append(raised)
        unparsed = grading.unparsed(rows) if function is metrics.multiple_choice and not weighed else None
        notes = [*prompts.hints, *sitting.notes, *grading.accounts(rows)]
        notes += [f"{counted(unparsed, 'answer')} named no option and scored 0."] if unparsed else []
        notes += [_AS_TEXT] if function is metrics.exact_match and usual_columns(frame, answers) else []
        evaluation = Evaluation(
            metric="accuracy" if weighed else getattr(function, "__name__", "score").replace("<lambda>", "score"),
            model=llm.info,
            stop_reason=reason,
            time_s=time.perf_counter() - started,
            unparsed=0 if weighed else unparsed,
            notes=tuple(notes),
            _rows=_with_inputs(rows, frame, used),
            _method=sitting.method,
        )
        shown = evaluation._order()[:SHOWN_ROWS]
        return replace(evaluation, _shown={at: _glimpse(llm, prompts, questions, at) for at in shown})

    with keeping_partial(Evaluation, result), passing_progress():
        sitting.run()
    Evaluation.last = whole = result(StopReason.COMPLETED)
    assert whole is not None
    if whole.errors == whole.total_rows:
        cause = next(error for error, key in zip(whole._rows["error"], keys, strict=True) if not key.error)
        raise InputError(f"Every row failed; they are in nbkit.Evaluation.last. The first: {cause}") from failures[-1]
    return whole


def _with_rows(given: Any, name: str) -> pd.DataFrame:
    if not len(frame := as_frame(given, name)):
        raise InputError(f"{name} has no rows. Give some.")
    return frame


def _option_columns(
    frame: pd.DataFrame, used: list[str], answers: str, options: Any, metric: grading.Metric, settings: dict[str, Any]
) -> tuple[list[Any], bool]:
    """The columns of a multiple-choice set, and whether it is scored by log-likelihood."""
    if isinstance(settings.get("choices"), str):
        raise InputError("choices lists the answers that every row may get. Name a column of options with options=.")
    if options is None:
        columns = usual_columns(frame, answers)
    else:
        columns = list(options) if isinstance(options, (list, tuple)) else [options]
    generated = any(str(name) in used for name in columns) or any(settings.get(c) is not None for c in CONSTRAINTS)
    if columns and not generated and metric in _FOR_OPTIONS:
        return columns, True
    if options is not None and (not columns or metric is not metrics.multiple_choice):
        raise InputError('options is for multiple-choice sets. Pass metric="multiple_choice" with it, or leave it out.')
    return (columns if metric is metrics.multiple_choice else []), False


def _examples(
    llm: LLM, frame: pd.DataFrame, examples: Any, shots: Any, template: str, columns: list[Any], answers: str
) -> Examples | None:
    """Without `examples`, the shots are the frame's other rows."""
    default = 0 if examples is None else _SHOTS
    if not (count := default if shots is None else checks.whole("shots", shots, 0, _MOST_SHOTS)):
        return None
    source = frame if examples is None else _with_rows(examples, "examples")
    questions = read_questions(source, columns, answers, "examples")
    return Examples(source, RowPrompts(source, template, llm._reader()), questions, count)


def _with_inputs(rows: pd.DataFrame, frame: pd.DataFrame, used: list[str]) -> pd.DataFrame:
    """The template's columns go first, if they hold text or numbers and their names are free."""
    from pandas.api.types import infer_dtype

    for name in reversed(dict.fromkeys(used)):
        cells = frame.iloc[:, [str(each) for each in frame.columns].index(name)]
        if name not in rows and infer_dtype(cells) not in ("mixed", "bytes"):
            rows.insert(0, name, cells.array.copy())
    return rows


def _glimpse(llm: LLM, prompts: RowPrompts, questions: Sequence[Question], at: int) -> Glimpse:
    """What cannot be read is left out: the row's error says why."""
    pictures = []
    with suppress(NbkitError):
        for part in [part for part in prompts.own_parts(at) if not isinstance(part, str)][:_THUMBNAILS]:
            image = part.opened(llm._max_pixels) if isinstance(part, ImageFile) else part
            pictures.append(thumbnail(image, _THUMBNAIL_SIDE))
    return Glimpse("\n".join(prompts.texts(at)), "".join(pictures), questions[at].options if questions else {})
