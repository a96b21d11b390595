"""How likely a model finds a given text."""

from __future__ import annotations

import math
import reprlib
from dataclasses import dataclass

from nbkit.core.tokens import Token
from nbkit.results.scored_text import ScoredText
from nbkit.results.views.markup import View


@dataclass(frozen=True, kw_only=True, repr=False)
class Scores(ScoredText):
    """A scored text. A token that nothing precedes has `logprob=None` and counts in no total."""

    prompt: str | None = None

    @property
    def logprob(self) -> float | None:
        """The sum over the scored tokens."""
        logprobs = self._logprobs()
        return sum(logprobs) if logprobs else None

    @property
    def perplexity(self) -> float | None:
        confidence = self.confidence
        if confidence is None:
            return None
        return 1 / confidence if confidence else math.inf

    def heatmap(self, by: str = "probability") -> View:
        from nbkit.results.views.cards import scores_view

        return scores_view(self, by)

    def _counted(self) -> list[Token]:
        return self.tokens[1:] if self.tokens and self.tokens[0].logprob is None else self.tokens

    def __repr__(self) -> str:
        return f"Scores({reprlib.repr(self.text)}, tokens={len(self.tokens)}, perplexity={self.perplexity})"
