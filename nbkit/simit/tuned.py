"""What tuning found."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from nbkit.results.codec import require_shape
from nbkit.results.saving import Result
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
class Tuning(Result, format="tuning"):
    """The config that `SIMIT.tune` found, and how it did in a real run on the held-out rows.

    Attributes:
        metric: The metric's name.
        tuning_rows: How many rows the search used.

    Examples:
        >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
        >>> frame = pd.DataFrame({"image": "cat.png", "question": ["Is it a cat?"] * 2, "answer": "yes"})
        >>> tuning = simit.tune(frame, trials=1, detail="low")
        >>> tuning.metric, tuning.tuning_rows
        ('exact_match', 1)
    """

    metric: str
    tuning_rows: int
    _best: Trial
    _trials: list[Trial]
    _held_out: list[HeldOut]

    @property
    def config(self) -> SIMITConfig:
        """The best config. It has `enabled=False` if nothing beat the plain answer.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> frame = pd.DataFrame({"image": "cat.png", "question": ["Is it a cat?"] * 2, "answer": "yes"})
            >>> tuning = simit.tune(frame, trials=1, detail="low")
            >>> tuning.config.enabled
            False
        """
        return self._best.config

    @property
    def score(self) -> float:
        """The mean score of the held-out rows, with the best config.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> frame = pd.DataFrame({"image": "cat.png", "question": ["Is it a cat?"] * 2, "answer": "yes"})
            >>> tuning = simit.tune(frame, trials=1, detail="low")
            >>> tuning.score
            1.0
        """
        return fmean(row.score for row in self._held_out)

    @property
    def plain_score(self) -> float:
        """The mean score of the held-out rows' first answers, which had no examples.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> frame = pd.DataFrame({"image": "cat.png", "question": ["Is it a cat?"] * 2, "answer": "yes"})
            >>> tuning = simit.tune(frame, trials=1, detail="low")
            >>> tuning.score - tuning.plain_score  # what imagining gained
            0.0
        """
        return fmean(row.plain_score for row in self._held_out)

    @property
    def cost(self) -> float:
        """The mean budget of a held-out question, in examples.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> frame = pd.DataFrame({"image": "cat.png", "question": ["Is it a cat?"] * 2, "answer": "yes"})
            >>> tuning = simit.tune(frame, trials=1, detail="low")
            >>> tuning.cost
            0.0
        """
        return fmean(row.budget for row in self._held_out)

    @property
    def tuning_score(self) -> float:
        """The mean score of the rows that were tuned on, which is optimistic.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> frame = pd.DataFrame({"image": "cat.png", "question": ["Is it a cat?"] * 2, "answer": "yes"})
            >>> tuning = simit.tune(frame, trials=1, detail="low")
            >>> tuning.tuning_score
            1.0
        """
        return self._best.score

    @property
    def trials(self) -> pd.DataFrame:
        """One row a trial, after one for the plain answer and one for the config that tuning began with.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> frame = pd.DataFrame({"image": "cat.png", "question": ["Is it a cat?"] * 2, "answer": "yes"})
            >>> tuning = simit.tune(frame, trials=1, detail="low")
            >>> tuning.trials["enabled"].tolist()
            [False, True, True]
        """
        import pandas as pd

        names = ("enabled", *TUNED)
        rows = [[*(getattr(config, name) for name in names), *figures] for config, *figures in self._trials]
        return pd.DataFrame(rows, columns=[*names, *Trial._fields[1:]])

    def to_frame(self) -> pd.DataFrame:
        """The held-out rows, under their own labels, each with both answers and their scores.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> frame = pd.DataFrame({"image": "cat.png", "question": ["Is it a cat?"] * 2, "answer": "yes"})
            >>> tuning = simit.tune(frame, trials=1, detail="low")
            >>> tuning.to_frame()["answer"].tolist()
            ['Yes']
        """
        import pandas as pd

        labels = pd.Index([row.label for row in self._held_out])
        return pd.DataFrame([row[1:] for row in self._held_out], index=labels, columns=list(HeldOut._fields[1:]))

    def _check(self) -> None:
        require_shape("trials", self._trials, None)
        require_shape("held_out", self._held_out, None)

    def __repr__(self) -> str:
        return f"Tuning({self.metric}: {self.plain_score:.3f} plain, {self.score:.3f} tuned, on held-out rows)"


def summary(tuning: Tuning) -> list[tuple[int, str, float, float, float]]:
    """For each side of the split: its size, its name, the plain score, the tuned score and the mean budget."""
    best, plain, held_out = tuning._best, tuning._trials[0], tuning._held_out  # noqa: SLF001
    return [
        (len(held_out), "held out", tuning.plain_score, tuning.score, tuning.cost),
        (tuning.tuning_rows, "tuned on", plain.score, best.score, best.cost),
    ]
