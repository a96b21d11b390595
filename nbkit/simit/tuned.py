"""What tuning found."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from nbkit.results.views import markup
from nbkit.results.views.cards import footer
from nbkit.results.views.markup import View, counted, escape, visible
from nbkit.simit.config import SIMITConfig

if TYPE_CHECKING:
    import pandas as pd

TUNED = ("epsilon", "A0", "A1", "B", "t_low", "t_high")


class Trial(NamedTuple):
    config: SIMITConfig
    score: float
    cost: float
    examples: float


class HeldOut(NamedTuple):
    label: Any
    plain_answer: str
    answer: str
    plain_score: float
    score: float
    budget: int
    examples: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning:
    """`score`, `plain_score` and `cost` come from really running the rows that were not tuned on."""

    metric: str
    tuning_rows: int
    _best: Trial
    _trials: list[Trial]
    _held_out: list[HeldOut]

    @property
    def config(self) -> SIMITConfig:
        return self._best.config

    @property
    def score(self) -> float:
        return fmean(row.score for row in self._held_out)

    @property
    def plain_score(self) -> float:
        """Of the first answers."""
        return fmean(row.plain_score for row in self._held_out)

    @property
    def cost(self) -> float:
        """The mean budget of a question."""
        return fmean(row.budget for row in self._held_out)

    @property
    def tuning_score(self) -> float:
        """On the rows that were tuned on, so it flatters."""
        return self._best.score

    @property
    def trials(self) -> pd.DataFrame:
        """One row a trial, after one for the plain answer and one for the config that tuning began with."""
        import pandas as pd

        names = ("enabled", *TUNED)
        rows = [[*(getattr(config, name) for name in names), *figures] for config, *figures in self._trials]
        return pd.DataFrame(rows, columns=[*names, *Trial._fields[1:]])

    def to_frame(self) -> pd.DataFrame:
        """The rows that were not tuned on, under their own labels."""
        import pandas as pd

        labels = pd.Index([row.label for row in self._held_out])
        return pd.DataFrame([row[1:] for row in self._held_out], index=labels, columns=list(HeldOut._fields[1:]))

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        sides = {
            f"{counted(len(self._held_out), 'row')} held out": (self.plain_score, self.score, self.cost),
            f"{counted(self.tuning_rows, 'row')} tuned on": (self._trials[0].score, self.tuning_score, self._best.cost),
        }
        head = [self.metric, "plain", "tuned", "mean budget"]
        rows = [[side, f"{plain:.3f}", f"{tuned:.3f}", f"{cost:.2f}"] for side, (plain, tuned, cost) in sides.items()]
        drawn = [
            [side, *(f"{markup.bar(float(n), colour, width='120px')} {n}" for n, colour in pairs), cost]
            for side, plain, tuned, cost in rows
            for pairs in [((plain, "#9aa1a9"), (tuned, markup.BLUE))]
        ]
        found = " · ".join(f"{name} {getattr(self.config, name):.3g}" for name in TUNED)
        line = found if self.config.enabled else "Nothing that was allowed beat the plain answer, so imagining is off."
        html = markup.card(markup.table([[f"<b>{escape(cell)}</b>" for cell in head], *drawn]), footer(line))
        return View(html, visible(f"{markup.aligned([head, *rows])}\n\n{line}"))._repr_mimebundle_()

    def __repr__(self) -> str:
        return f"Tuning({self.metric}: {self.plain_score:.3f} plain, {self.score:.3f} tuned, on held-out rows)"
