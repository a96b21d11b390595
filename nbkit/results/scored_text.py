"""What a generation and a scored text have in common: tokens with their numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import Token
from nbkit.results.display import draw
from nbkit.results.profile import ProfilingData
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True, repr=False)
class ScoredText(Result):
    """The base of `Generation` and `Scores`."""

    tokens: list[Token]
    profile: ProfilingData
    model: ModelInfo
    notes: tuple[str, ...] = ()
    """Remarks that are shown under the result."""

    @cached_property
    def text(self) -> str:
        """The tokens' texts, joined. A generation's includes any thought, with its markers.

        Examples:
            >>> scores = llm.score("The cat sat on the mat.")
            >>> scores.text
            'The cat sat on the mat.'
        """
        return "".join(token.text for token in self.tokens)

    @property
    def confidence(self) -> float | None:
        """The geometric mean of the scored tokens' probabilities, or `None` if the backend gives no logprobs.

        Examples:
            >>> scores = llm.score("The cat sat on the mat.")
            >>> round(scores.confidence * scores.perplexity, 6)
            1.0
        """
        logprobs = self._logprobs()
        return math.exp(sum(logprobs) / len(logprobs)) if logprobs else None

    def to_frame(self) -> pd.DataFrame:
        """The tokens as a DataFrame, one row each.

        Returns:
            The columns `id`, `text`, `offset` (into `text`), `logprob`, `probability`, `entropy` (nats), `rank`
            (1 is the likeliest), `time_s` and `top` (a list of `Alternative`). An unknown value is missing.

        Examples:
            >>> scores = llm.score("The cat sat on the mat.")
            >>> scores.to_frame()["text"].tolist()
            ['The', ' cat', ' sat', ' on', ' the', ' mat', '.']
        """
        import pandas as pd

        kinds: dict[str, Any] = {"id": "Int64", "text": str, "offset": "int64", "logprob": float, "entropy": float}
        kinds |= {"rank": "Int64", "time_s": float, "top": object}
        columns = {name: pd.Series([getattr(t, name) for t in self.tokens], dtype=kinds[name]) for name in kinds}
        frame = pd.DataFrame(columns)
        frame.insert(4, "probability", np.exp(frame["logprob"]))
        return frame

    def heatmap(self, by: str = "probability") -> Any:
        """The tokens as tinted text, with each token's alternatives on hover.

        Args:
            by: What the tint shows: `"probability"`, `"entropy"` or `"rank"`.

        Returns:
            A static view that a notebook displays. Its `html` has no scripts, and its `text` is plain.

        Examples:
            >>> scores = llm.score("The cat sat on the mat.")
            >>> view = scores.heatmap(by="entropy")
            >>> "5+ nats" in view.html
            True
        """
        return draw(self, by=by)

    def _logprobs(self) -> list[float]:
        """All that count towards a total; or none, if any of them is unknown."""
        logprobs = [token.logprob for token in self._counted()]
        known = [logprob for logprob in logprobs if logprob is not None]
        return known if len(known) == len(logprobs) else []

    def _counted(self) -> list[Token]:
        return self.tokens

    def __str__(self) -> str:
        return self.text
