"""The best answers of a beam search."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, overload

from nbkit.core.config import GenerationConfig
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason, Token
from nbkit.results.profile import ProfilingData
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True, repr=False)
class Beam:
    """One of the answers that a beam search found.

    Attributes:
        answer: Its text after any thought, as `Generation.answer` has it.
        score: What the search ranks by: `logprob` after any penalties, over its length to the power `length_penalty`.
            Under a constraint, each token's logprob is renormalised over the allowed tokens.
        logprob: The model's own log-probability of all its tokens, in nats, with any that ended or stopped it.
        stop_reason: Why it ended.
        tokens: Each generated `Token`, without the end token.
        end_token: The token that ended it, if one did.

    Examples:
        >>> best = llm.generate("One, two, three,", raw=True, max_tokens=3, beams=2).beams[0]
        >>> best.text, round(best.logprob / best.score)
        (' four, five', 3)
    """

    answer: str
    score: float
    logprob: float
    stop_reason: StopReason
    tokens: list[Token]
    end_token: Token | None = None

    @property
    def text(self) -> str:
        """The tokens' texts, joined, with any thought.

        Examples:
            >>> llm.generate("One, two, three,", raw=True, max_tokens=3, beams=2).beams[0].text
            ' four, five'
        """
        return "".join(token.text for token in self.tokens)

    def __repr__(self) -> str:
        return f"Beam({reprlib.repr(self.text)}, score={self.score:.4g}, logprob={self.logprob:.4g})"


@dataclass(frozen=True, kw_only=True, repr=False)
class Beams(Result, Sequence[Beam], format="beams"):
    """The best answers of a beam search, as a sequence of `Beam`, the best first. `Generation.beams` has it.

    A notebook shows each with its score, from where it leaves the better ones.

    Attributes:
        found: The answers. There are fewer than `beams` if a constraint allows no more.
        prompt: The text as the model saw it, after the chat template.
        config: The options that the search ran with.
        model: The `ModelInfo` of the model that ran.
        profile: The request's times, and why it ended.

    Examples:
        >>> gen = llm.generate("One, two, three,", raw=True, max_tokens=3, beams=4)
        >>> len(gen.beams), gen.beams[0].text == gen.text, gen.beams[0].score > gen.beams[1].score
        (4, True, True)
    """

    found: tuple[Beam, ...]
    prompt: str
    config: GenerationConfig
    model: ModelInfo
    profile: ProfilingData = field(default_factory=ProfilingData)

    def __len__(self) -> int:
        return len(self.found)

    @overload
    def __getitem__(self, index: int) -> Beam: ...

    @overload
    def __getitem__(self, index: slice) -> list[Beam]: ...

    def __getitem__(self, index: int | slice) -> Beam | list[Beam]:
        return list(self.found[index]) if isinstance(index, slice) else self.found[index]

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each answer, the best first.

        Returns:
            The columns `answer`, `score`, `logprob`, `generated_tokens` and `stop_reason`.

        Examples:
            >>> beams = llm.generate("One, two, three,", raw=True, max_tokens=3, beams=2).beams
            >>> beams.to_frame().loc[0, ["answer", "stop_reason"]].tolist()
            [' four, five', 'length']
        """
        import pandas as pd

        rows = [(each.answer, each.score, each.logprob, len(each.tokens), each.stop_reason.value) for each in self]
        kinds: dict[str, Any] = {"answer": str, "score": float, "logprob": float}
        kinds |= {"generated_tokens": "int64", "stop_reason": str}
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)

    def __repr__(self) -> str:
        best = f": the best is {reprlib.repr(self[0].answer)}" if self else ""
        return f"<Beams of {len(self)}{best}>"
