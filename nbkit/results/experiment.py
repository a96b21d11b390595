"""Several evaluations of the same rows, each compared with the first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from nbkit.core import checks
from nbkit.core.errors import InputError, did_you_mean
from nbkit.results import intervals, paired_tests
from nbkit.results.display import draw
from nbkit.results.evaluation import Evaluation, groups, question_columns, rows_of, shareable_run, template_columns
from nbkit.results.pairing import Pairs, paired
from nbkit.results.redaction import redacted, shareable
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

_DIFFERENCE = ["delta", "delta_low", "delta_high", "wins", "losses", "p_value", "p_uncorrected", "paired_rows"]
_COUNTS = ("wins", "losses", "paired_rows", "rows_needed", "rows")


class Paired(NamedTuple):
    """The rows that a run and the reference both scored, and the run's score minus the reference's in each."""

    pairs: Pairs
    deltas: Any


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Experiment(Result, format="experiment"):
    """Several runs on the same rows, each compared with the first. `nbkit.evaluate` returns it for a dict.

    `experiment[name]` is a run's `Evaluation`.

    Attributes:
        last: The latest result of `nbkit.evaluate`, on the class. After an interrupt, it holds what was finished.
        runs: Each run's `Evaluation` by name, the reference first.
        on: The columns that pair the rows, or `None` if they were found.
        notes: Remarks that are shown with the result.

    Examples:
        >>> frame = pd.DataFrame({"answer": "y", "old": list("n" * 9 + "y" * 11), "new": list("y" * 18 + "nn")})
        >>> runs = {name: nbkit.grade(frame, predictions=name) for name in ("old", "new")}
        >>> nbkit.Experiment.of(runs)
        Experiment(exact_match: old=0.55, new=0.9)
    """

    last: ClassVar[Experiment | None] = None

    runs: Mapping[str, Evaluation]
    on: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    _pairs: Mapping[str, Pairs] | None = None
    """As they were when it was saved, since the columns that told them may have been left out."""

    @classmethod
    def of(cls, runs: Mapping[str, Evaluation], *, on: str | Sequence[str] | None = None) -> Experiment:
        """Compare evaluations that you already have.

        Rows are paired by what they hold, so a run may be on a reordered frame, or on part of it. Runs with different
        metrics or references, or whose rows cannot be matched, are refused.

        Args:
            runs: Evaluations by name. The first is the reference.
            on: The column or columns that identify a row, or `"index"`. It is needed where the inputs themselves
                differ between the runs, as when each has its own retrieved passage.

        Examples:
            >>> frame = pd.DataFrame({"id": [1, 2, 3], "answer": ["a", "b", "c"], "output": ["a", "b", "a"]})
            >>> runs = {"before": nbkit.grade(frame), "after": nbkit.grade(frame[::-1].assign(output="c"))}
            >>> nbkit.Experiment.of(runs, on="id").summary.loc["after", ["wins", "losses"]].tolist()
            [1, 2]
        """
        if not isinstance(runs, Mapping) or not runs:
            checks.refuse("runs", 'a dict of evaluations by name, such as {"before": a, "after": b}', runs)
        for name, run in runs.items():
            if not isinstance(run, Evaluation):
                checks.refuse(f"The run {name!r}", "an Evaluation, from nbkit.evaluate or nbkit.grade", run)
        if len(named := {str(name): run for name, run in runs.items()}) < len(runs):
            raise InputError(f"Two of the runs {list(runs)!r} have the same name as text. Rename one.")
        columns = (on,) if isinstance(on, str) else on
        if columns is not None and not (isinstance(columns, (list, tuple)) and columns):
            checks.refuse("on", 'the name of a column, a list of them, or "index"', on)
        experiment = cls(runs=named, on=columns and tuple(map(str, columns)))
        paired_rows(experiment)
        return experiment

    @property
    def reference(self) -> str:
        """The name of the first run, with which the others are compared.

        Examples:
            >>> frame = pd.DataFrame({"answer": "y", "old": list("n" * 9 + "y" * 11), "new": list("y" * 18 + "nn")})
            >>> experiment = nbkit.Experiment.of({run: nbkit.grade(frame, predictions=run) for run in ("old", "new")})
            >>> experiment.reference
            'old'
        """
        return next(iter(self.runs))

    @property
    def summary(self) -> pd.DataFrame:
        """A DataFrame with a row for each run, by name, the reference first.

        `score`, its 95% interval as `low` and `high`, and `baseline` are over the run's own scored `rows`, and `time_s`
        is its time. The rest compare it with the reference on the `paired_rows` that both scored: the mean difference
        `delta` with its 95% interval as `delta_low` and `delta_high`; the rows that it `wins` and `losses`; `p_value`
        after Holm's correction, and `p_uncorrected`; and, unless `p_value` is under 0.05, about how many rows in all
        would settle it, as `rows_needed`.

        Examples:
            >>> frame = pd.DataFrame({"answer": "y", "old": list("n" * 9 + "y" * 11), "new": list("y" * 18 + "nn")})
            >>> experiment = nbkit.Experiment.of({run: nbkit.grade(frame, predictions=run) for run in ("old", "new")})
            >>> experiment.summary.loc["new", ["delta", "wins", "losses", "p_value"]].astype(float).round(4).tolist()
            [0.35, 9.0, 2.0, 0.0654]
        """
        return self._summary.copy()

    def flips(self, name: str | None = None) -> pd.DataFrame:
        """The rows on which a run and the reference scored differently, in the reference's order and on its index.

        Args:
            name: The run. With only two, it can be left out.

        Returns:
            The template's columns, or without a template the frame's; `references`; `output_NAME` and `score_NAME` for
            the reference and for the run; and `delta`, which is positive where the run did better.

        Examples:
            >>> frame = pd.DataFrame({"answer": "y", "old": list("n" * 9 + "y" * 11), "new": list("y" * 18 + "nn")})
            >>> experiment = nbkit.Experiment.of({run: nbkit.grade(frame, predictions=run) for run in ("old", "new")})
            >>> experiment.flips("new")[["output_old", "output_new", "delta"]].values.tolist()[-1]
            ['y', 'n', -1.0]
        """
        import pandas as pd

        name, first = self._other(name), self[self.reference]
        pairs, deltas = self._paired[name]
        ours, theirs = pairs.reference[deltas != 0], pairs.other[deltas != 0]
        inputs = question_columns(first)
        columns = {each: inputs[each].iloc[ours] for each in template_columns(first) or inputs}
        columns["references"] = rows_of(first)["references"].iloc[ours]
        for column in ("output", "score"):
            for run, at in ((self.reference, ours), (name, theirs)):
                columns[f"{column}_{run}"] = rows_of(self[run])[column].iloc[at]
        frame = pd.DataFrame({each: cells.reset_index(drop=True) for each, cells in columns.items()})
        frame = frame.rename(columns={"delta": "delta_"})
        return frame.assign(delta=deltas[deltas != 0]).set_axis(rows_of(first).index[ours])

    def by(self, column: str) -> pd.DataFrame:
        """Each run's difference from the reference in each group of rows, as a DataFrame on the run and the group.

        Args:
            column: A column of the reference's frame, as for `Evaluation.by`.

        Returns:
            `reference_score` and `score` on the group's paired rows, and the columns of `summary` that compare them.
            Holm's correction is over all the groups of all the runs.

        Examples:
            >>> frame = pd.DataFrame({"answer": "y", "old": list("n" * 9 + "y" * 11), "new": list("y" * 18 + "nn")})
            >>> experiment = nbkit.Experiment.of({run: nbkit.grade(frame, predictions=run) for run in ("old", "new")})
            >>> experiment.by("answer").loc[("new", "y"), ["reference_score", "score"]].tolist()
            [0.55, 0.9]
        """
        import pandas as pd

        labels, members = groups(first := self[self.reference], column)
        scores, parts, means = rows_of(first)["score"].to_numpy(float), [], []
        for pairs, deltas in self._paired.values():
            spread = np.full(len(scores), np.nan)
            spread[pairs.reference] = deltas
            for rows in (each[~np.isnan(spread[each])] for each in members):
                parts.append(spread[rows])
                means.append([scores[rows].mean(), (scores[rows] + spread[rows]).mean()] if len(rows) else [None, None])
        index = pd.MultiIndex.from_product([pd.Index(list(self._paired), name="run"), labels])
        both = pd.DataFrame(means, columns=["reference_score", "score"], dtype=float)
        return _with_counts(both.join(_compared(parts))).set_axis(index)

    def to_frame(self) -> pd.DataFrame:
        """Every row of every run as one DataFrame: a column `run`, then those of `Evaluation.to_frame`.

        Examples:
            >>> frame = pd.DataFrame({"answer": "y", "old": list("n" * 9 + "y" * 11), "new": list("y" * 18 + "nn")})
            >>> experiment = nbkit.Experiment.of({run: nbkit.grade(frame, predictions=run) for run in ("old", "new")})
            >>> experiment.to_frame().groupby("run")["score"].mean().to_dict()
            {'new': 0.9, 'old': 0.55}
        """
        import pandas as pd

        frame = pd.concat([rows_of(run) for run in self.runs.values()]).rename(columns={"run": "run_"})
        frame.insert(0, "run", np.repeat(list(self.runs), [run.total_rows for run in self.runs.values()]))
        return frame

    def plot(self) -> Figure:
        """Each run's difference from the reference with its 95% interval, as a plotly figure.

        Examples:
            >>> frame = pd.DataFrame({"answer": "y", "old": list("n" * 9 + "y" * 11), "new": list("y" * 18 + "nn")})
            >>> experiment = nbkit.Experiment.of({run: nbkit.grade(frame, predictions=run) for run in ("old", "new")})
            >>> [round(x) for trace in experiment.plot().data for x in trace.x]
            [35]
        """
        return draw(self, "plot")

    def __getitem__(self, name: str) -> Evaluation:
        if str(name) not in self.runs:
            hint = did_you_mean(str(name), list(self.runs)) or f" The runs are {', '.join(self.runs)[:400]}."
            raise _NoSuchRun(f"There is no run called {name!r}.{hint}")
        return self.runs[str(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_paired", "_summary")}

    def __repr__(self) -> str:
        scores = (f"{name}={run.score and round(run.score, 4)}" for name, run in self.runs.items())
        return f"Experiment({self[self.reference].metric}: {', '.join(scores)})"

    def _check(self) -> None:
        if not self.runs or self.on == ():
            raise ValueError("it has no runs, or nothing to pair them by")
        for name, pairs in (self._pairs or {}).items():
            for run, places in ((self.runs[self.reference], pairs.reference), (self.runs[name], pairs.other)):
                fits = places.dtype.kind == "i" and places.shape == (len(pairs.reference),)
                if not fits or np.isin(np.arange(run.total_rows), places).sum() != len(places):
                    raise ValueError("its pairs are not rows of its runs")
        paired_rows(self)

    def _other(self, name: str | None) -> str:
        others = list(self.runs)[1:]
        if name is None and len(others) == 1:
            return others[0]
        if name is None or (self[name] and str(name) == self.reference):
            cure = f"Name one of {', '.join(others)[:400]}." if others else "There is no other run."
            raise InputError(f"flips compares a run with the reference, {self.reference}. {cure}")
        return str(name)

    @cached_property
    def _paired(self) -> dict[str, Paired]:
        found, first = {}, self[self.reference]
        for name, run in list(self.runs.items())[1:]:
            both_runs = {self.reference: first, name: run}
            ours, theirs, blind = self._pairs[name] if self._pairs else paired(both_runs, self.on)
            scores = rows_of(first)["score"].to_numpy(float)[ours], rows_of(run)["score"].to_numpy(float)[theirs]
            deltas = paired_tests.differences(*scores)
            both = ~np.isnan(deltas)
            found[name] = Paired(Pairs(ours[both], theirs[both], blind), deltas[both])
        return found

    @cached_property
    def _summary(self) -> pd.DataFrame:
        import pandas as pd

        lines = [
            [run.score, *(run.interval or (None, None)), run.scored_rows, run.baseline, run.time_s]
            for run in self.runs.values()
        ]
        own = pd.DataFrame(lines, columns=["score", "low", "high", "rows", "baseline", "time_s"], dtype=float)
        compared = _compared([each.deltas for each in self._paired.values()]).set_axis(own.index[1:])
        whole = own.iloc[:, :3].join(compared).join(own.iloc[:, 3:])
        return _with_counts(whole).set_axis(pd.Index(list(self.runs), name="run"))


class _NoSuchRun(InputError, KeyError):
    __str__ = InputError.__str__


def paired_rows(experiment: Experiment) -> dict[str, Paired]:
    """For each run but the reference."""
    return experiment._paired  # noqa: SLF001


def _compared(parts: Sequence[Any]) -> pd.DataFrame:
    """A row for each array of differences. Those that are not empty are one family for Holm's correction."""
    import pandas as pd

    tested = {at: paired_tests.p_value(deltas) for at, deltas in enumerate(parts) if len(deltas)}
    corrected = dict(zip(tested, paired_tests.holm(list(tested.values())), strict=True))
    lines: list[list[Any]] = [[None] * 7 + [0, None]] * len(parts)
    for at, p_value in corrected.items():
        deltas = parts[at]
        needed = None if p_value < paired_tests.ALPHA else paired_tests.rows_needed(deltas, len(tested))
        counts = (deltas > 0).sum(), (deltas < 0).sum()
        lines[at] = [deltas.mean(), *intervals.bootstrap(deltas), *counts, p_value, tested[at], len(deltas), needed]
    return pd.DataFrame(lines, columns=[*_DIFFERENCE, "rows_needed"], dtype=float)


def _with_counts(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype({name: "Int64" for name in _COUNTS if name in frame})


@shareable.register
def _shareable(experiment: Experiment) -> Experiment:
    return replace(
        experiment,
        runs={redacted(name): shareable_run(run, experiment.on or ()) for name, run in experiment.runs.items()},
        notes=tuple(map(redacted, experiment.notes)),
        _pairs={redacted(name): each.pairs for name, each in paired_rows(experiment).items()},
    )
