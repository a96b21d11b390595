"""A model's answers to labelled rows, and their score."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from nbkit.core import checks
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.results import intervals
from nbkit.results.display import Displayed, draw
from nbkit.results.rows import NOT_DONE

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

BINS = 10
SHOWN_ROWS = 30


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


class Glimpse(NamedTuple):
    """What the view shows of a row's input. `pictures` is HTML, and `options` are keyed by letter."""

    text: str
    pictures: str
    options: Mapping[str, str]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Evaluation(Displayed):
    """A model's answers to labelled rows, and their score. `nbkit.evaluate` returns it.

    A row that the model failed on scores 0. One that cannot be scored, or was not reached, counts in no figure.

    Attributes:
        last: The latest result, on the class. After an interrupt or an error, it holds the rows that were finished.
        metric: The name of the metric.
        model: The `ModelInfo` of the model that ran.
        stop_reason: `completed`, or else `user` or `error`.
        time_s: How long the run took, in seconds.
        unparsed: The number of multiple-choice answers that name no option. `None` under any other metric.
        reading: How the column of answers was read, as a sentence.
        notes: Remarks that are shown with the result.
        samples: How many answers voted in each row, or `None` without a vote.

    Examples:
        >>> frame = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Milan"]})
        >>> result = nbkit.evaluate(llm, frame, "Capital of {{country}}?", choices=["Paris", "Rome", "Milan"])
        >>> result
        Evaluation(exact_match=0.5, scored_rows=2, errors=0)
    """

    last: ClassVar[Evaluation | None] = None

    metric: str
    model: ModelInfo
    stop_reason: StopReason
    time_s: float
    unparsed: int | None = None
    reading: str = ""
    notes: tuple[str, ...] = ()
    samples: int | None = None
    _rows: pd.DataFrame
    _method: str = ""
    _shown: Mapping[int, Glimpse] = field(default_factory=dict)
    """By position, in the table's order."""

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
