"""What an experiment found, in words. A difference is called real only where its corrected p-value is under 0.05."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbkit.results.paired_tests import ALPHA
from nbkit.views.graded_rows import flat, share
from nbkit.views.markup import BLUE, GREY, ORANGE, counted

_MOST_NAMED = 4


class Difference(NamedTuple):
    """A row of `Experiment.summary` or `Experiment.by`. What is missing is NaN, or 0 for a count."""

    delta: float
    low: float
    high: float
    wins: int
    losses: int
    p_value: float
    rows: int
    rows_needed: int

    @classmethod
    def each(cls, frame: Any) -> list[Difference]:
        names = ["delta", "delta_low", "delta_high", "wins", "losses", "p_value", "paired_rows", "rows_needed"]
        counts = {name: frame[name].fillna(0).astype(int) for name in names if frame[name].dtype == "Int64"}
        return [cls(*row) for row in frame[names].assign(**counts).itertuples(index=False)]

    @property
    def real(self) -> bool:
        return self.p_value < ALPHA

    @property
    def colour(self) -> str:
        return GREY if not self.real else BLUE if self.delta > 0 else ORANGE

    @property
    def size(self) -> str:
        return points(self.delta, "+") if self.rows else "–"

    @property
    def interval(self) -> str:
        return f"{points(self.low, '+')} to {points(self.high, '+')}" if self.wins or self.losses else ""

    @property
    def tally(self) -> str:
        return f"{self.wins:,} won, {self.losses:,} lost" if self.rows else ""

    @property
    def chance(self) -> str:
        if not self.rows:
            return ""
        if self.p_value < 0.001:
            return "p < 0.001"
        digits = 2 if self.p_value >= 0.1 else 3
        return f"p = {min(self.p_value, ALPHA - 0.001) if self.real else self.p_value:.{digits}f}"

    @property
    def finding(self) -> str:
        if not self.rows:
            return "no row to compare"
        if self.real:
            return "better" if self.delta > 0 else "worse"
        return f"unclear: needs about {self.rows_needed:,} rows" if self.rows_needed else "no difference seen"


def points(value: float, sign: str = "") -> str:
    """A difference of scores, in percentage points. A tiny one keeps a digit."""
    digits = 1 if abs(value) < 1e-9 else min(6, max(1, -math.floor(math.log10(100 * abs(value)))))
    return "0.0" if abs(value) < 1e-9 else f"{100 * value:{sign}.{digits}f}".replace("-", "−")


def run_name(name: str) -> str:
    return flat(name, 60) or "(blank)"


def verdict(reference: str, score: float, others: dict[str, Difference], written: Callable[[str], str]) -> str:
    """One sentence. `score` is the reference's, and `written` sets a run's name as text or as HTML."""
    first, compared = written(reference), {name: each for name, each in others.items() if each.rows}
    if not compared:
        start = f"{first} has no scored row" if math.isnan(score) else f"{first} scores {share(score)}"
        return f"{start}, and {'no other run has scored the same rows' if others else 'is the only run'}."
    if len(compared) == 1:
        return next(_of_two(first, written(name), each) for name, each in compared.items())
    ranked = sorted(compared, key=lambda name: -abs(compared[name].delta))
    if not any(each.real for each in compared.values()):
        start, needed = f"No run is clearly better or worse than {first}", compared[ranked[0]].rows_needed
        return (
            start
            + f"; about {needed:,} rows would settle {written(ranked[0])}, the furthest from it" * bool(needed)
            + "."
        )
    clauses: list[str] = []
    for finding in ("better", "worse"):
        if names := [written(name) for name in ranked if compared[name].finding == finding]:
            clauses.append(f"{_are(names)} {finding}" + f" than {first}" * (not clauses))
    if unclear := [written(name) for name in ranked if not compared[name].real]:
        clauses.append(f"{_are(unclear)} not clearly different")
    return "; ".join(clauses) + "."


def _of_two(first: str, name: str, found: Difference) -> str:
    rows, size = counted(found.rows, "row"), f"{points(abs(found.delta))} points"
    if found.real:
        return f"{name} is {found.finding} than {first}, by {size} on {rows}."
    if found.rows_needed:
        start = f"{name} scores {size} {'above' if found.delta > 0 else 'below'} {first}"
        return f"{start}, but on {rows} that may be chance: about {found.rows_needed:,} rows would settle it."
    if found.wins:
        return f"{name} scores the same as {first}, though they differ on {found.wins + found.losses:,} of {rows}."
    return f"{name} scores the same as {first} on {'each of ' * (found.rows > 1)}{rows}."


def listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def _are(names: Sequence[str]) -> str:
    return f"{listed(names)} {'is' if len(names) == 1 else 'are'}"
