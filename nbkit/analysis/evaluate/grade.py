"""The score of answers that are in the table already."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np

from nbkit.analysis.evaluate import grading, tables
from nbkit.analysis.evaluate.grid import by_name
from nbkit.analysis.evaluate.labelled import Labelled, Labels
from nbkit.core.errors import InputError
from nbkit.core.tables.kinds import as_frame
from nbkit.core.tokens import StopReason
from nbkit.metrics.values import as_text, is_missing
from nbkit.results.evaluation import Evaluation
from nbkit.results.experiment import Experiment

if TYPE_CHECKING:
    import pandas as pd

_Several: TypeAlias = Mapping[str, str] | list[str] | tuple[str, ...]
_OF_MAP = ["confidence", "stop_reason", "generated_tokens", "error"]
_MISSING = 'The prediction is missing. If it was "None", "NA" or empty, read the file with keep_default_na=False.'


@overload
def grade(
    frame: Any,
    *,
    predictions: _Several,
    answers: str = ...,
    answers_as: str | None = ...,
    metric: str | grading.Metric | None = ...,
    options: str | Sequence[str] | None = ...,
    by: str | None = ...,
) -> Experiment: ...
@overload
def grade(
    frame: Any,
    *,
    predictions: str = ...,
    answers: str = ...,
    answers_as: str | None = ...,
    metric: str | grading.Metric | None = ...,
    options: str | Sequence[str] | None = ...,
    by: str | None = ...,
) -> Evaluation: ...
def grade(
    frame: Any,
    *,
    predictions: str | _Several = "output",
    answers: str = "answer",
    answers_as: str | None = None,
    metric: str | grading.Metric | None = None,
    options: str | Sequence[str] | None = None,
    by: str | None = None,
) -> Evaluation | Experiment:
    """Score answers that you have already, as `evaluate` scores a model's. No model is needed.

    A missing prediction scores 0. If the table has the columns that `LLM.map` made with `output`, its confidences
    and errors are used too.

    Args:
        frame: The rows, in any kind of table that `evaluate` takes.
        predictions: The column of answers to score. Several, as a list or as a dict from names, are compared with
            the first.
        answers: The column of accepted answers.
        answers_as: How to read that column, as for `evaluate`.
        metric: The name of one of `nbkit.metrics`, or a function of an answer and its list of references that gives
            0 to 1. By default `exact_match`, or the right option in a multiple-choice set.
        options: The columns of a multiple-choice set's options, as for `evaluate`.
        by: A column whose groups the view scores one by one.

    Returns:
        An `Evaluation`, or an `Experiment` for a list or a dict of columns.

    Examples:
        >>> sheet = pd.DataFrame({"output": ["paris", "Milan"], "answer": ["Paris", "Rome"]})
        >>> nbkit.grade(sheet).score
        0.5
    """
    whole = as_frame(frame)
    frame = tables.tidied(whole, None, "frame")
    named = {name: name for name in map(str, predictions)} if isinstance(predictions, (list, tuple)) else predictions
    columns = {run: tables.column_name(frame, name, "predictions") for run, name in by_name(named, "columns").items()}
    if (labelled := tables.column_name(frame, answers, "answers")) in columns.values():
        raise InputError(f"predictions and answers both name the column {answers}. Name another for one of them.")
    labels = Labels(answers, answers_as, metric, options, by)
    table = Labelled(frame, len(whole), labels, [], {}, predictions=columns.values())
    texts = _first_text_column(frame, [*columns.values(), labelled, "output", *_OF_MAP])

    def shown(at: int) -> tuple[str, list[Any]]:
        return "" if is_missing(texts[at]) else texts[at], []

    runs = {}
    for name, column in columns.items():
        Evaluation.last = table.graded(
            _as_answers(frame, column, answers), [], shown, model=None, stop_reason=StopReason.COMPLETED, time_s=None
        )
        runs[name] = table.require_a_score(Evaluation.last)
    return runs[""] if "" in runs else Experiment.of(runs)


def _as_answers(frame: pd.DataFrame, name: object, answers: object) -> pd.DataFrame:
    """A column of predictions, in the form that `map` gives."""
    import pandas as pd

    outputs = [None if is_missing(cell) else _text(cell) for cell in tables.predictions(frame, name, answers)]
    columns: dict[str, Any] = {"output": outputs, **dict.fromkeys(_OF_MAP, [None] * len(outputs))}
    if name == "output" and all(list(frame.columns).count(each) == 1 for each in _OF_MAP):
        columns |= {each: [None if tables.is_blank(cell) else cell for cell in frame[each]] for each in _OF_MAP}
    pairs = zip(outputs, columns["error"], strict=True)
    columns["error"] = [str(error) if error else _MISSING if output is None else None for output, error in pairs]
    rows = pd.DataFrame(columns, dtype=object)
    confidence, tokens = (pd.to_numeric(rows[each], errors="coerce") for each in ("confidence", "generated_tokens"))
    rows = rows.assign(confidence=confidence.astype("float64"), generated_tokens=tokens.round().astype("Int64"))
    return rows.set_axis(frame.index)


def _text(cell: object) -> str:
    if isinstance(cell, (Mapping, list, tuple, np.ndarray)):
        return json.dumps(cell, ensure_ascii=False, default=lambda part: np.asarray(part).tolist())
    return cell if isinstance(cell, str) else as_text("A prediction", cell)


def _first_text_column(frame: pd.DataFrame, taken: Sequence[Any]) -> list[Any]:
    """The view shows it beside each answer, since it is most likely the question."""
    from pandas.api.types import infer_dtype

    others = (cells for name, cells in frame.items() if name not in taken)
    return next((cells.tolist() for cells in others if infer_dtype(cells) == "string"), [""] * len(frame))
