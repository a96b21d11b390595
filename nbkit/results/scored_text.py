"""What a generation and a scored text have in common: tokens with their numbers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import Token
from nbkit.results.profile import ProfilingData
from nbkit.results.views.markup import View

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True, repr=False)
class ScoredText(ABC):
    tokens: list[Token]
    profile: ProfilingData
    model: ModelInfo
    notes: tuple[str, ...] = ()
    """Remarks that are shown under the result."""

    @cached_property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def confidence(self) -> float | None:
        """The geometric mean of the tokens' probabilities."""
        logprobs = self._logprobs()
        return math.exp(sum(logprobs) / len(logprobs)) if logprobs else None

    def to_frame(self) -> pd.DataFrame:
        """One row a token."""
        import numpy as np
        import pandas as pd

        kinds: dict[str, Any] = {
            "id": "Int64",
            "text": str,
            "offset": "int64",
            "logprob": "float64",
            "entropy": "float64",
            "rank": "Int64",
            "time_s": "float64",
            "top": object,
        }
        frame = pd.DataFrame(
            {name: pd.Series([getattr(t, name) for t in self.tokens], dtype=kind) for name, kind in kinds.items()}
        )
        frame.insert(4, "probability", np.exp(frame["logprob"]))
        return frame

    @abstractmethod
    def heatmap(self, by: str = "probability") -> View:
        """The tokens, tinted by "probability", "entropy" or "rank"."""

    def _logprobs(self) -> list[float]:
        """All that count towards a total; or none, if any of them is unknown."""
        logprobs = [token.logprob for token in self._counted()]
        known = [logprob for logprob in logprobs if logprob is not None]
        return known if len(known) == len(logprobs) else []

    def _counted(self) -> list[Token]:
        return self.tokens

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return self.heatmap()._repr_mimebundle_()

    def __str__(self) -> str:
        return self.text
