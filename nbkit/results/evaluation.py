"""A model's answers to labelled rows, and their score."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from nbkit.core import checks
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.identity import ModelInfo
from nbkit.core.tables.headers import matching
from nbkit.core.tokens import StopReason
from nbkit.results import baselines, intervals
from nbkit.results.confusion import Confusion, classified, counted
from nbkit.results.display import draw
from nbkit.results.redaction import redacted, shareable, with_shareable_fields
from nbkit.results.rows import NOT_DONE
from nbkit.results.saving import Result
from nbkit.results.stored_values import pictures_in

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image
    from plotly.graph_objects import Figure

BINS = 10
_MOST_LABELS = 100
SHOWN_ROWS = 30
MOST_GROUPS = 1000
THUMBNAIL_SIDE = 80


def cut_off(rows: pd.DataFrame) -> Any:
    """Which of the scored rows ran out of tokens."""
    ran_out = rows["stop_reason"].isin([StopReason.LENGTH.value, StopReason.CONTEXT.value])
    return (ran_out & rows["score"].notna()).to_numpy()


def failed(rows: pd.DataFrame) -> Any:
    """Which rows have an error, other than not having been reached."""
    return (rows["error"].notna() & (rows["error"] != NOT_DONE)).to_numpy()


def worst_first(rows: pd.DataFrame) -> list[int]:
    """Row positions: mistakes by confidence × shortfall, then errors, then right answers from the least confident."""
    score, confidence = rows["score"].to_numpy(), rows["confidence"].fillna(0).to_numpy()
    kind = np.select([failed(rows), score < 1, score == 1], [1, 0, 2], 3)
    within = np.select([kind == 0, kind == 2], [confidence * (score - 1), confidence], 0)
    return [int(at) for at in np.lexsort((within, kind)) if kind[at] < 3]


def plain_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy of the columns that hold text, numbers or dates, named by strings, and with the rows numbered from 0."""
    from pandas.api.types import infer_dtype

    def is_plain(cells: pd.Series[Any]) -> bool:
        if infer_dtype(cells) not in ("mixed", "mixed-integer", "bytes", "unknown-array"):
            return True
        return all(isinstance(cell, (str, int, float)) for cell in cells.dropna())

    named = frame.set_axis(list(map(str, frame.columns)), axis=1)
    named = named.loc[:, ~named.columns.duplicated()]
    return named[[name for name in named.columns if is_plain(named[name])]].reset_index(drop=True).copy()


class Glimpse(NamedTuple):
    """What the view shows of a row's input. `pictures` are small copies, and `options` are keyed by letter."""

    text: str
    pictures: tuple[Image, ...]
    options: Mapping[str, str]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Evaluation(Result, format="evaluation"):
    """A model's answers to labelled rows, and their score. `nbkit.evaluate` returns it.

    A row that the model failed on scores 0. One that cannot be scored, or was not reached, counts in no figure.

    Attributes:
        last: The latest result, on the class. After an interrupt or an error, it holds the rows that were finished.
        metric: The name of the metric.
        model: The `ModelInfo` of the model that ran, or `None` for answers that were given to `nbkit.grade`.
        stop_reason: `completed`, or else `user` or `error`.
        time_s: How long the run took, in seconds, or `None` if no model ran.
        unparsed: The number of multiple-choice answers that name no option. `None` under any other metric.
        reading: How the column of answers was read, as a sentence.
        notes: Remarks that are shown with the result.
        samples: How many answers voted in each row, or `None` without a vote.
        prompt: The template, as text or chat messages, or `None` if it is not known.
        config: The `GenerationConfig` that the rows were answered under, or `None` if it is not known.
        grouped_by: The column whose groups the view shows, or `None`.

    Examples:
        >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Milan"]})
        >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
        >>> result
        Evaluation(exact_match=0.5, scored_rows=2, errors=0)
    """

    last: ClassVar[Evaluation | None] = None

    metric: str
    model: ModelInfo | None
    stop_reason: StopReason
    time_s: float | None
    unparsed: int | None = None
    reading: str = ""
    notes: tuple[str, ...] = ()
    samples: int | None = None
    prompt: str | list[dict[str, Any]] | None = None
    config: GenerationConfig | None = None
    grouped_by: str | None = None
    _rows: pd.DataFrame
    _method: str = ""
    _shown: Mapping[int, Glimpse] = field(default_factory=dict)
    """By position, in the table's order."""
    _columns: pd.DataFrame | None = None
    """The `plain_columns` of the frame that was evaluated."""
    _answers: str | None = None
    """Which of them holds the accepted answers."""
    _dropped: tuple[str, ...] = ()
    """The names of those that `save` left out."""
    _letters: tuple[str | None, ...] | None = None
    """In a multiple-choice set, the option that each answer was taken to name."""
    _guesses: baselines.Guesses | None = None
    """Under the caller's own metric, which is not kept, what it gave to the commonest references."""

    @property
    def score(self) -> float | None:
        """The mean over the scored rows, from 0 to 1, or `None` if there are none.

        Examples:
            >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Milan"]})
            >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
            >>> result.score
            0.5
        """
        return float(self._scores().mean()) if self.scored_rows else None

    @property
    def interval(self) -> intervals.Interval | None:
        """The score's 95% confidence interval, as `low` and `high`, or `None` if no row was scored.

        It is Wilson's for scores of 0 or 1, for equal scores and for under 30 rows. Otherwise it is a seeded bootstrap.

        Examples:
            >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Milan"]})
            >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
            >>> round(result.interval.low, 2), round(result.interval.high, 2)
            (0.09, 0.91)
        """
        return self._interval[0]

    @property
    def baseline(self) -> float | None:
        """The score of always giving the commonest reference, on the scored rows and under the same metric.

        It is `None` if no row was scored, or if a metric of your own could not score that answer.

        Examples:
            >>> frame = pd.DataFrame({"topic": list("aabb"), "answer": ["yes", "yes", "yes", "no"]})
            >>> result = nbkit.grade(frame.assign(output=["yes", "no", "yes", "no"]))
            >>> result.baseline
            0.75
        """
        return self._baseline[1]

    @property
    def total_rows(self) -> int:
        """The number of rows, whether scored or not.

        Examples:
            >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", None]})
            >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
            >>> result.total_rows
            2
        """
        return len(self._rows)

    @property
    def scored_rows(self) -> int:
        """The number of rows that count in the score.

        Examples:
            >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", None]})
            >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
            >>> result.scored_rows
            1
        """
        return len(self._scores())

    @property
    def errors(self) -> int:
        """The number of rows that failed or could not be scored. The frame's `error` column says why.

        Examples:
            >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", None]})
            >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
            >>> result.errors
            1
        """
        return int(failed(self._rows).sum())

    @property
    def truncated(self) -> int:
        """The number of scored answers that `max_tokens` or the end of the context cut off.

        Examples:
            >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Milan"]})
            >>> nbkit.evaluate(llm, frame, "Describe {{country}}.", max_tokens=1).truncated
            2
        """
        return int(cut_off(self._rows).sum())

    @property
    def calibration_error(self) -> float | None:
        """The expected calibration error (ECE), or `None` if no answer has a confidence.

        It is the gap between mean confidence and mean score in each of ten bins, weighted by the bins' rows.

        Examples:
            >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Milan"]})
            >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
            >>> 0 < result.calibration_error < 1
            True
        """
        bins = self.calibration().dropna()
        return float(np.average(abs(bins["score"] - bins["confidence"]), weights=bins["rows"])) if len(bins) else None

    def to_frame(self) -> pd.DataFrame:
        """Every row as a DataFrame, in the order and on the index of the frame that was evaluated.

        Returns:
            The template's text columns; `output`, `references` (the accepted answers), `score`, `confidence`,
            `stop_reason`, `generated_tokens` and `error`; and any other column that `LLM.map` would add.

        Examples:
            >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Milan"]})
            >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
            >>> result.to_frame()[["country", "output", "score"]].values.tolist()
            [['France', 'Paris', 1.0], ['Italy', 'Rome', 0.0]]
        """
        return self._rows.copy()

    def mistakes(self) -> pd.DataFrame:
        """The rows of `to_frame` that have no error and scored below 1, by descending confidence × (1 − score).

        Examples:
            >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Milan"]})
            >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
            >>> result.mistakes()[["output", "references"]].values.tolist()
            [['Rome', ['Milan']]]
        """
        rows = self._rows.iloc[worst_first(self._rows)]
        return rows[(rows["score"] < 1).to_numpy() & rows["error"].isna().to_numpy()].copy()

    def by(self, column: str) -> pd.DataFrame:
        """The score in each group of rows, as a DataFrame on the column's sorted values.

        Args:
            column: Any column of text, numbers or dates in the frame that was evaluated, or else one of `to_frame`.
                Rows where it is missing are a group too.

        Returns:
            The columns `rows` (those scored), `score`, its 95% interval as `low` and `high`, and `baseline`, which is
            for the group's own commonest reference.

        Examples:
            >>> frame = pd.DataFrame({"topic": list("aabb"), "answer": ["yes", "yes", "yes", "no"]})
            >>> result = nbkit.grade(frame.assign(output=["yes", "no", "yes", "no"]))
            >>> result.by("topic")[["rows", "score", "baseline"]].values.tolist()
            [[2.0, 0.5, 1.0], [2.0, 1.0, 0.5]]
        """
        import pandas as pd

        (labels, members), scores, lines = groups(self, column), self._rows["score"].to_numpy(float), []
        for rows in (each[~np.isnan(scores[each])] for each in members):
            figures = [scores[rows].mean(), *intervals.interval(scores[rows])[0]] if len(rows) else [None] * 3
            lines.append([len(rows), *figures, self._baselines.on(rows)[1]])
        names = ["rows", "score", "low", "high", "baseline"]
        return pd.DataFrame(lines, labels, names, dtype=float).astype({"rows": int})

    def confusion(self, *, by: str | None = None) -> Confusion:
        """Which class was answered for which, with each class's precision and recall.

        Args:
            by: A column, as for `by`, to count each of its groups apart.

        Examples:
            >>> frame = pd.DataFrame({"topic": list("aabb"), "answer": ["yes", "yes", "yes", "no"]})
            >>> result = nbkit.grade(frame.assign(output=["yes", "no", "yes", "no"]))
            >>> result.confusion().to_frame().loc["no", ["precision", "recall"]].tolist()
            [0.5, 1.0]
        """
        parts = None if by is None else groups(self, by)
        return counted(classified(self._rows, self._baselines, self._letters), parts, self.model)

    def calibration(self, *, bins: int = BINS) -> pd.DataFrame:
        """The answers grouped by confidence, as a DataFrame with a row for each bin.

        Args:
            bins: The number of equal bins between 0 and 1, up to 1,000.

        Returns:
            The columns `low` and `high` (the bin's edges), `rows` (a count), and the means `confidence` and `score`,
            which are missing in an empty bin.

        Examples:
            >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Milan"]})
            >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
            >>> result.calibration(bins=2)[["low", "high", "rows"]].values.tolist()
            [[0.0, 0.5, 0.0], [0.5, 1.0, 2.0]]
        """
        import pandas as pd

        edges = np.arange(checks.whole("bins", bins, 1, 1000) + 1) / bins
        known = self._rows.loc[self._rows["error"].isna().to_numpy(), ["confidence", "score"]].dropna()
        groups = known.groupby(np.searchsorted(edges[1:-1], known["confidence"], side="right"))
        counts = groups.size().reindex(range(bins), fill_value=0)
        return pd.DataFrame({"low": edges[:-1], "high": edges[1:], "rows": counts}).join(groups.mean())

    def plot(self, *, bins: int = BINS) -> Figure:
        """The calibration plot, as a plotly figure: mean score against mean confidence.

        Args:
            bins: The number of equal bins between 0 and 1, up to 1,000.

        Examples:
            >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Milan"]})
            >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
            >>> [trace.name for trace in result.plot(bins=5).data]
            ['calibrated', 'bins, sized by rows']
        """
        return draw(self, "plot", bins=bins)

    @cached_property
    def _interval(self) -> tuple[intervals.Interval | None, str]:
        return intervals.interval(self._scores()) if self.scored_rows else (None, "")

    @cached_property
    def _baselines(self) -> baselines.Baselines:
        metric = "multiple_choice" if self._method else self.metric
        return baselines.Baselines(self._rows["references"], metric, self._guesses)

    @cached_property
    def _baseline(self) -> tuple[str | None, float | None]:
        return self._baselines.on(np.flatnonzero(self._rows["score"].notna()))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_baselines", "_baseline")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release kept a row's pictures as HTML."""
        old = {at: each for at, each in state["_shown"].items() if isinstance(each.pictures, str)}
        new = {at: each._replace(pictures=pictures_in(each.pictures)) for at, each in old.items()}
        vars(self).update(state, _shown={**state["_shown"], **new})

    def _check(self) -> None:
        from pandas.api.types import is_float_dtype

        rows, size = self._rows, len(self._rows)
        needed = ["output", "references", "score", "confidence", "stop_reason", "error"]
        needed += ["agreement", "voters"] * bool(self.samples)
        if lacking := [name for name in needed if list(rows.columns).count(name) != 1]:
            raise ValueError(f"its rows need one column called {lacking[0]}")
        if not all(is_float_dtype(rows[name]) for name in ("score", "confidence")):
            raise ValueError("a score or a confidence is not a number")
        if not size or not rows["score"].dropna().between(0, 1).all() or (rows["confidence"] < 0).any():
            raise ValueError("it has no rows, or a score or a confidence is out of range")
        if not all(isinstance(each, list) for each in rows["references"]):
            raise ValueError("a row's references are not a list")
        sizes = [len(each) for each in (self._columns, self._letters) if each is not None]
        if any(each != size for each in sizes) or not all(0 <= at < size for at in self._shown):
            raise ValueError("its parts have different numbers of rows")
        if self._guesses and {len(each) for each in self._guesses.values()} != {len(self._baselines.lists)}:
            raise ValueError("its baseline does not fit its references")
        if self.grouped_by is not None and self.grouped_by not in input_columns(self):
            raise ValueError("the column that it is grouped by is missing")

    def _scores(self) -> Any:
        return self._rows["score"].dropna().to_numpy()

    def __repr__(self) -> str:
        cut = f", truncated={self.truncated}" if self.truncated else ""
        return f"Evaluation({self.metric}={self.score}, scored_rows={self.scored_rows}, errors={self.errors}{cut})"


def view_details(evaluation: Evaluation) -> tuple[Mapping[int, Glimpse], str, str]:
    """What only the view needs.

    Returns:
        The inputs of the rows that it lists, by position and in its order; how options were scored by their
        likelihood, or "" where the answers were generated; and the interval's method, "Wilson" or "bootstrap".
    """
    return evaluation._shown, evaluation._method, evaluation._interval[1]  # noqa: SLF001


def commonest_reference(evaluation: Evaluation) -> str | None:
    """The answer that `baseline` always gives."""
    return evaluation._baseline[0]  # noqa: SLF001


def rows_of(evaluation: Evaluation) -> pd.DataFrame:
    """What `to_frame` copies. It must not be changed."""
    return evaluation._rows  # noqa: SLF001


def template_columns(evaluation: Evaluation) -> list[str]:
    """The columns that the model was shown, as far as they were kept."""
    names = list(rows_of(evaluation).columns)
    return names[: names.index("output")]


def input_columns(evaluation: Evaluation) -> dict[str, pd.Series[Any]]:
    """What was kept of the frame that was evaluated. Take cells by position."""
    rows, others = rows_of(evaluation), evaluation._columns  # noqa: SLF001
    shown = {name: rows[name] for name in template_columns(evaluation)}
    return shown | ({} if others is None else {name: others[name] for name in others.columns})


def question_columns(evaluation: Evaluation) -> dict[str, pd.Series[Any]]:
    """The `input_columns` without the accepted answers, unless the template showed those."""
    hidden = {evaluation._answers} - {*template_columns(evaluation)}  # noqa: SLF001
    return {name: cells for name, cells in input_columns(evaluation).items() if name not in hidden}


def column_of(evaluation: Evaluation, name: object, keyword: str) -> pd.Series[Any]:
    """A column of the frame that was evaluated, or else of the result, or else a level of the index."""
    if not isinstance(name, (str, int)):
        checks.refuse(keyword, "the name of a column", name)
    rows = rows_of(evaluation)
    levels = {
        str(each): rows.index.get_level_values(at).to_series() for at, each in enumerate(rows.index.names) if each
    }
    own = {each: rows[each] for each in rows.columns if each not in ("references", "value", "tool_calls")}
    found = levels | own | input_columns(evaluation)
    spelt = matching({*found, *evaluation._dropped}, str(name))  # noqa: SLF001
    if len(spelt) != 1 or spelt[0] not in found:
        if len(spelt) == 1:
            raise InputError(
                f"{keyword} names {name!r}, a column that save left out, since the prompt did not use it. "
                "Use the evaluation that was saved, or put the column in the frame's index or in by= before saving."
            )
        kept = ", ".join(list(input_columns(evaluation))[:20])[:400]
        hint = did_you_mean(str(name), list(found)) or (kept and f" It has {kept}.")
        raise InputError(f"{keyword} names {name!r}, but the evaluation has no such column of text or numbers.{hint}")
    return found[spelt[0]]


def groups(evaluation: Evaluation, column: object) -> tuple[pd.Index[Any], list[Any]]:
    """The column's values in order, and the positions of each one's rows."""
    import pandas as pd

    cells = column_of(evaluation, column, "by")
    try:
        codes, labels = pd.factorize(cells, sort=True, use_na_sentinel=False)
    except TypeError:  # values that have no order among them
        codes, labels = pd.factorize(cells, use_na_sentinel=False)
    if len(labels) > MOST_GROUPS:
        raise InputError(
            f"The column {column!r} has {len(labels):,} different values, and the limit is {MOST_GROUPS:,} groups. "
            "Choose another, or bin it first, as with pd.cut."
        )
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return pd.Index(labels, name=str(column)), members


def _holds_labels(cells: pd.Series[Any]) -> bool:
    """Most of its values must recur, since a column of remarks that is mostly blank has few values too."""
    counts = [count for count in cells.value_counts() if count]
    return 2 <= len(counts) <= _MOST_LABELS and 2 * counts.count(1) < len(counts)


@shareable.register(Evaluation)
def shareable_run(evaluation: Evaluation, on: Collection[str] = ()) -> Evaluation:
    """Of the columns that no prompt used, only labels that can group rows stay, since the rest may be private.

    Graded answers had no prompt. Their other columns stand for the question, and their view shows them.
    """
    rows, columns, dropped = rows_of(evaluation).copy(), evaluation._columns, evaluation._dropped  # noqa: SLF001
    errors = rows["error"]
    rows["error"] = errors.map(redacted, na_action="ignore").astype(errors.dtype)
    if columns is not None and evaluation.model is not None:
        needed = {*template_columns(evaluation), *on, evaluation.grouped_by, evaluation._answers}  # noqa: SLF001
        private = [name for name in columns.columns if name not in needed and not _holds_labels(columns[name])]
        columns, dropped = columns.drop(columns=private), (*dropped, *private)
    public: Evaluation = with_shareable_fields(evaluation)
    return replace(public, _rows=rows, _columns=columns, _dropped=dropped)
