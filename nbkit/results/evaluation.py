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
from nbkit.results.rows import NOT_DONE

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

BINS = 10
SHOWN_ROWS = 30


def cut_off(rows: pd.DataFrame) -> Any:
    """Which of the scored rows ran out of tokens."""
    return (
        rows["stop_reason"].isin([StopReason.LENGTH.value, StopReason.CONTEXT.value]) & rows["score"].notna()
    ).to_numpy()


class Glimpse(NamedTuple):
    """What the table shows of a row's input. `pictures` is HTML, and `options` are by letter."""

    text: str
    pictures: str
    options: Mapping[str, str]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Evaluation:
    """A row that the model failed on scores 0. One that cannot be scored, or was not reached, counts in no figure."""

    last: ClassVar[Evaluation | None] = None
    """The latest result. After an interrupt or an error, it holds the rows that were finished."""

    metric: str
    model: ModelInfo
    stop_reason: StopReason
    time_s: float
    unparsed: int | None = None
    """The multiple-choice answers that name no option. `None` under any other metric."""
    reading: str = ""
    """How the column of answers was read, as a sentence."""
    notes: tuple[str, ...] = ()
    _rows: pd.DataFrame
    _method: str = ""
    _shown: Mapping[int, Glimpse] = field(default_factory=dict)
    """By position, in the table's order."""

    @property
    def score(self) -> float | None:
        """The mean over the scored rows."""
        return float(self._scores().mean()) if self.scored_rows else None

    @property
    def interval(self) -> intervals.Interval | None:
        """The score's 95% confidence interval, as `low` and `high`."""
        return self._interval[0]

    @property
    def total_rows(self) -> int:
        return len(self._rows)

    @property
    def scored_rows(self) -> int:
        return len(self._scores())

    @property
    def errors(self) -> int:
        """The rows that failed, or could not be scored."""
        return int(self._failed().sum())

    @property
    def truncated(self) -> int:
        """The scored answers that `max_tokens` or the end of the context cut off."""
        return int(cut_off(self._rows).sum())

    @property
    def calibration_error(self) -> float | None:
        """The gap between confidence and score in each of ten bins, averaged over the rows."""
        bins = self.calibration().dropna()
        return float(np.average(abs(bins["score"] - bins["confidence"]), weights=bins["rows"])) if len(bins) else None

    def to_frame(self) -> pd.DataFrame:
        """Every row, in the order and on the index of the frame that was evaluated."""
        return self._rows.copy()

    def mistakes(self) -> pd.DataFrame:
        """The answers that scored below 1, the confident ones first."""
        rows = self._rows.iloc[self._order()]
        return rows[(rows["score"] < 1).to_numpy() & rows["error"].isna().to_numpy()].copy()

    def calibration(self, *, bins: int = BINS) -> pd.DataFrame:
        """The answers in equal bins of confidence: `low`, `high`, `rows`, and their mean `confidence` and `score`."""
        import pandas as pd

        edges = np.arange(checks.whole("bins", bins, 1, 1000) + 1) / bins
        known = self._rows.loc[self._rows["error"].isna().to_numpy(), ["confidence", "score"]].dropna()
        groups = known.groupby(np.searchsorted(edges[1:-1], known["confidence"], side="right"))
        counts = groups.size().reindex(range(bins), fill_value=0)
        return pd.DataFrame({"low": edges[:-1], "high": edges[1:], "rows": counts}).join(groups.mean())

    def plot(self, *, bins: int = BINS) -> Figure:
        """The calibration plot, as a plotly figure."""
        from nbkit.results.views.calibration import calibration_bundle
        from nbkit.results.views.chart import Chart

        return Chart.of(calibration_bundle(self.calibration(bins=bins)))

    @cached_property
    def _interval(self) -> tuple[intervals.Interval | None, str]:
        return intervals.interval(self._scores()) if self.scored_rows else (None, "")

    def _scores(self) -> Any:
        return self._rows["score"].dropna().to_numpy()

    def _failed(self) -> Any:
        return (self._rows["error"].notna() & (self._rows["error"] != NOT_DONE)).to_numpy()

    def _order(self) -> list[int]:
        """Positions: mistakes by confidence × shortfall, then errors, then right answers from the least sure."""
        score, confidence = self._rows["score"].to_numpy(), self._rows["confidence"].fillna(0).to_numpy()
        kind = np.select([self._failed(), score < 1, score == 1], [1, 0, 2], 3)
        within = np.select([kind == 0, kind == 2], [confidence * (score - 1), confidence], 0)
        return [int(at) for at in np.lexsort((within, kind)) if kind[at] < 3]

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbkit.results.views.report import evaluation_view

        return evaluation_view(self)._repr_mimebundle_()

    def __repr__(self) -> str:
        cut = f", truncated={self.truncated}" if self.truncated else ""
        return f"Evaluation({self.metric}={self.score}, scored_rows={self.scored_rows}, errors={self.errors}{cut})"
