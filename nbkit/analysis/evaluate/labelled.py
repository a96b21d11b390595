"""A table with its accepted answers, which turns a frame of answers into an `Evaluation`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from nbkit import metrics
from nbkit.analysis.evaluate import grading, tables
from nbkit.analysis.evaluate.ground_truth import read_ground_truth
from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.metrics.lookup import metric_named
from nbkit.results import baselines
from nbkit.results.evaluation import (
    MOST_GROUPS,
    SHOWN_ROWS,
    THUMBNAIL_SIDE,
    Evaluation,
    Glimpse,
    plain_columns,
    worst_first,
)
from nbkit.views.markup import counted
from nbkit.views.pictures import shrunk

if TYPE_CHECKING:
    import pandas as pd

Shown: TypeAlias = Callable[[int], tuple[str, Sequence[Any]]]
"""The text and the first images of a row's input, by its position."""


class Labels(NamedTuple):
    """The arguments of `evaluate` and `grade` that say what is right, and how rows are grouped."""

    answers: Any
    answers_as: str | None
    metric: str | grading.Metric | None
    options: Any
    by: Any


class Labelled:
    """`frame` is tidied from `given_rows` rows, and `inputs` names the template's columns.

    `predictions` are the columns with answers that exist already.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        given_rows: int,
        labels: Labels,
        inputs: Sequence[str],
        settings: Mapping[str, Any],
        *,
        examples: pd.DataFrame | None = None,
        predictions: Collection[Any] = (),
    ) -> None:
        self._frame, self._inputs, self._labels, self._empty_rows = frame, inputs, labels, given_rows - len(frame)
        metric = None if labels.metric is None else metric_named(labels.metric)
        given = frame.drop(columns=list(predictions))  # or predictions called A and B would be taken for options
        self.truth = read_ground_truth(
            given,
            inputs,
            settings,
            labels.answers,
            labels.answers_as,
            metric,
            labels.options,
            examples,
            written=bool(predictions),
        )
        self._metric_error: Exception | None = None
        if isinstance(by := labels.by, str) and by in frame.index.names and by not in frame.columns:
            frame, given = (each.assign(**{by: each.index.get_level_values(by)}) for each in (frame, given))
        self._columns = plain_columns(given)
        self._grouped_by, self._groups = _grouping(frame, self._columns, labels.by)

    def graded(self, answers: pd.DataFrame, notes: Sequence[str], shown: Shown, **run: Any) -> Evaluation:
        """`answers` has `map`'s columns, and `run` the fields of `Evaluation` that say how they were made."""
        truth = self.truth
        predictions = [truth.prediction(at, x) if isinstance(x, str) else x for at, x in enumerate(answers["output"])]
        rows, self._metric_error = grading.graded(answers, predictions, truth.keys, truth.metric)
        unparsed = grading.unparsed(rows, predictions) if truth.metric is metrics.multiple_choice else None
        notes = [*notes, *grading.caveats(rows)]
        notes += [f"{counted(unparsed, 'answer')} named no option and scored 0."] if unparsed else []
        notes += [f"Skipped {counted(self._empty_rows, 'empty row')}."] if self._empty_rows else []
        name = getattr(truth.metric, "__name__", "score").replace("<lambda>", "score")
        return Evaluation(
            metric="accuracy" if truth.by_likelihood else name,
            unparsed=unparsed,
            reading=f'The column "{self._labels.answers}" was read as {truth.description}.',
            notes=tuple(notes),
            grouped_by=self._grouped_by,
            _rows=self._with_inputs(rows),
            _columns=self._columns,
            _answers=str(tables.column_name(self._frame, self._labels.answers, "answers")),
            _letters=tuple(each if isinstance(each, str) else None for each in predictions)
            if truth.questions
            else None,
            _guesses=self._guesses(rows, run["stop_reason"]),
            _shown={at: self._glimpse(shown, at) for at in worst_first(rows)[:SHOWN_ROWS]},
            **run,
        )

    def require_a_score(self, result: Evaluation) -> Evaluation:
        if result.errors == result.total_rows:
            errors = zip(result.to_frame()["error"], self.truth.keys, strict=True)
            cause = next(error for error, key in errors if not key.error)
            message = f"Every row failed; they are in nbkit.Evaluation.last. The first: {cause}"
            raise InputError(message) from self._metric_error
        return result

    def _guesses(self, rows: pd.DataFrame, reason: StopReason) -> baselines.Guesses | None:
        if grading.is_built_in(metric := self.truth.metric):
            return None
        if reason is StopReason.USER:  # the caller's metric may be what was interrupted
            return {}
        return baselines.guesses(rows["references"], rows["score"].notna().to_numpy(), metric, self._groups)

    def _with_inputs(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The inputs go first, if they hold text or numbers and their names are free."""
        from pandas.api.types import infer_dtype

        for name in reversed(dict.fromkeys(self._inputs)):
            if name in (names := [str(each) for each in self._frame.columns]) and name not in rows:
                cells = self._frame.iloc[:, names.index(name)]
                if name in self._columns and infer_dtype(cells) != "mixed":
                    rows.insert(0, name, cells.copy().set_axis(rows.index))
        return rows

    def _glimpse(self, shown: Shown, at: int) -> Glimpse:
        text, images = shown(at)
        pictures = tuple(shrunk(image, THUMBNAIL_SIDE * 3 // 2) for image in images)
        return Glimpse(text, pictures, self.truth.questions[at].options if self.truth.questions else {})


def _grouping(frame: pd.DataFrame, plain: pd.DataFrame, by: object) -> tuple[str | None, list[Any]]:
    """The column as the frame spells it, and the positions of each group's rows."""
    if by is None:
        return None, []
    if (name := str(tables.column_name(frame, by, "by"))) not in plain:
        raise InputError(f"by needs a column of text, numbers or dates, other than the predictions, and {name} is not.")
    if (count := plain[name].nunique(dropna=False)) > MOST_GROUPS:
        raise InputError(
            f"The limit is {MOST_GROUPS:,} groups, and {name} has {count:,} values. Bin it, as with pd.cut."
        )
    codes = plain[name].factorize(use_na_sentinel=False)[0]
    return name, list(plain.groupby(codes).indices.values())
