"""How likely a model finds a given text."""

from __future__ import annotations

import math
import reprlib
from dataclasses import dataclass

from nbkit.core.tokens import Token
from nbkit.results.scored_text import ScoredText


@dataclass(frozen=True, kw_only=True, repr=False)
class Scores(ScoredText, format="scores"):
    """How likely a model finds a given text, token by token. `LLM.score` returns it.

    A token that nothing precedes has `logprob=None`, and counts in no total.

    Attributes:
        tokens: Each `Token` of the text, with its logprob and alternatives.
        profile: The request's times and token counts.
        model: The `ModelInfo` of the model that ran.
        notes: Remarks that are shown with the result.
        prompt: The prompt that the text followed, or `None`.

    Examples:
        >>> paris = llm.score(" Paris", prompt="The capital of France is", raw=True)
        >>> rome = llm.score(" Rome", prompt="The capital of France is", raw=True)
        >>> paris.logprob > rome.logprob
        True
    """

    prompt: str | None = None

    @property
    def logprob(self) -> float | None:
        """The sum of the scored tokens' logprobs, in nats, or `None` if none was scored.

        Examples:
            >>> llm.score("The cat sat.").logprob > llm.score("The sat cat.").logprob
            True
        """
        logprobs = self._logprobs()
        return sum(logprobs) if logprobs else None

    @property
    def perplexity(self) -> float | None:
        """The exponential of the mean loss per token, or `None` if no token was scored. Lower is likelier.

        Examples:
            >>> llm.score("One, two, three").perplexity < llm.score("One, blue, ran").perplexity
            True
        """
        if (confidence := self.confidence) is None:
            return None
        return 1 / confidence if confidence else math.inf

    def _counted(self) -> list[Token]:
        return self.tokens[1:] if self.tokens and self.tokens[0].logprob is None else self.tokens

    def __repr__(self) -> str:
        return f"Scores({reprlib.repr(self.text)}, tokens={len(self.tokens)}, perplexity={self.perplexity})"
