"""How surprised a model is by a long text."""

from __future__ import annotations

import itertools
import math
from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nbkit.core import checks
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import Token
from nbkit.results.codec import require_shape
from nbkit.results.profile import ProfilingData
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd

PASSAGE_TOKENS = 24
_ENOUGH_CONTEXT = 32


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Perplexity(Result, format="perplexity"):
    """How well a model predicts a long text. `nbkit.perplexity` returns it.

    Every figure is over the tokens that were scored, and is `None` if there are none.

    Attributes:
        last: The latest result, on the class. After an interrupt or an error, it holds what was scored.
        text: The text.
        window: The most tokens that the model read at a time.
        stride: The number of tokens from the start of one window to the start of the next.
        model: The `ModelInfo` of the model that ran.
        profile: Times and token counts, summed over the windows.
        notes: Remarks that are shown with the result.

    Examples:
        >>> result = nbkit.perplexity(llm, "One, two, three, four, banana, six.", window=8, stride=4)
        >>> result.window, result.stride, result.scored_tokens
        (8, 4, 11)
    """

    last: ClassVar[Perplexity | None] = None

    text: str
    window: int
    stride: int
    model: ModelInfo
    profile: ProfilingData
    notes: tuple[str, ...] = ()
    _ids: array[int]
    _offsets: array[int]
    _sizes: array[int]
    _logprobs: array[float]
    """NaN where a token was not scored."""

    @property
    def total_tokens(self) -> int:
        """The number of tokens in the text.

        Examples:
            >>> result = nbkit.perplexity(llm, "One, two, three, four, banana, six.")
            >>> result.total_tokens
            12
        """
        return len(self._ids)

    @property
    def scored_tokens(self) -> int:
        """The number of tokens that count in the figures. A token that nothing precedes in its window does not.

        Examples:
            >>> result = nbkit.perplexity(llm, "One, two, three, four, banana, six.")
            >>> result.scored_tokens, result.total_tokens
            (11, 12)
        """
        return int(self._scored().sum())

    @property
    def loss(self) -> float | None:
        """The mean negative logprob per token, in nats.

        Examples:
            >>> result = nbkit.perplexity(llm, "One, two, three, four, banana, six.")
            >>> bool(np.isclose(result.loss, -result.to_frame()["logprob"].mean()))
            True
        """
        return mean_loss(self, 0, self.total_tokens)

    @property
    def perplexity(self) -> float | None:
        """The exponential of `loss`. It compares only between models with the same tokenizer.

        Examples:
            >>> result = nbkit.perplexity(llm, "One, two, three, four, banana, six.")
            >>> bool(np.isclose(result.perplexity, np.exp(result.loss)))
            True
        """
        return None if (loss := self.loss) is None else exp(loss)

    @property
    def bits_per_byte(self) -> float | None:
        """The total loss in bits over the scored tokens' UTF-8 bytes. It compares across tokenizers.

        Examples:
            >>> result = nbkit.perplexity(llm, "One, two, three, four, banana, six.")
            >>> result.bits_per_byte < nbkit.perplexity(llm, "xq7 zvk0 pwj").bits_per_byte
            True
        """
        loss, size = self.loss, int(np.asarray(self._sizes)[self._scored()].sum())
        return loss * self.scored_tokens / math.log(2) / size if size and loss is not None else None

    def to_frame(self) -> pd.DataFrame:
        """The tokens as a DataFrame, one row each.

        Returns:
            The columns `id`, `text`, `offset` (into `text`) and `logprob`, which is missing for an unscored token.

        Examples:
            >>> result = nbkit.perplexity(llm, "One, two, three, four, banana, six.")
            >>> frame = result.to_frame()
            >>> frame.loc[frame["logprob"].idxmin(), "text"]
            ' banana'
        """
        import pandas as pd

        ids, offsets = np.array(self._ids, dtype=np.int64), np.array(self._offsets[:-1], dtype=np.int64)
        texts = [self.text[start:end] for start, end in itertools.pairwise(self._offsets)]
        return pd.DataFrame({"id": ids, "text": texts, "offset": offsets, "logprob": np.array(self._logprobs)})

    def passages(self, count: int = 5, *, tokens: int = PASSAGE_TOKENS) -> pd.DataFrame:
        """The runs of tokens with the highest loss, as a DataFrame, worst first. They do not overlap.

        Args:
            count: The most passages to return, up to 1,000.
            tokens: The length of a passage. It is shortened if no run of scored tokens is that long.

        Returns:
            The columns `position` (in tokens), `offset` (into `text`), `perplexity` and `text`.

        Examples:
            >>> result = nbkit.perplexity(llm, "One, two, three, four, banana, six.")
            >>> result.passages(1, tokens=1)[["position", "text"]].values.tolist()
            [[8, ' banana']]
        """
        import pandas as pd

        spans = worst_passages(self, checks.whole("count", count, 1, 1000), checks.whole("tokens", tokens, 1))
        rows = [
            (start, self._offsets[start], exp(loss), self.text[self._offsets[start] : self._offsets[end]])
            for start, end, loss in spans
        ]
        return pd.DataFrame(rows, columns=["position", "offset", "perplexity", "text"])

    def _scored(self) -> Any:
        return ~np.isnan(self._logprobs)

    def _check(self) -> None:
        require_shape("offsets", self._offsets, self.total_tokens + 1)
        require_shape("sizes", self._sizes, self.total_tokens)
        require_shape("logprobs", self._logprobs, self.total_tokens)
        if not 0 < self.stride <= self.window:
            raise ValueError("its stride does not fit its window")

    def __repr__(self) -> str:
        return f"Perplexity({self.perplexity}, bits_per_byte={self.bits_per_byte}, scored_tokens={self.scored_tokens})"


def mean_loss(result: Perplexity, start: int, end: int) -> float | None:
    """In nats, over the scored tokens from `start` up to `end`."""
    logprobs = np.asarray(result._logprobs)[start:end]  # noqa: SLF001
    known = logprobs[~np.isnan(logprobs)]
    return abs(float(known.mean())) if len(known) else None


def worst_passages(result: Perplexity, count: int, length: int) -> list[tuple[int, int, float]]:
    """The start, end and mean loss of the `count` runs of `length` tokens with the highest loss.

    The first tokens of a later window have a high loss only because they lack context, so they are left out.
    """
    losses = np.nan_to_num(-np.asarray(result._logprobs), nan=np.nan, posinf=1e6)  # noqa: SLF001
    overlap, enough = result.window - result.stride, min(_ENOUGH_CONTEXT, result.window // 4)
    for context in range(overlap, enough):
        losses[result.stride + context :: result.stride] = np.nan
    known = ~np.isnan(losses)
    if not (length := min(length, _longest_run(known))):
        return []
    sums, counts = (np.concatenate([[0], np.cumsum(each)]) for each in (np.where(known, losses, 0), known))
    totals = np.where(counts[length:] - counts[:-length] == length, sums[length:] - sums[:-length], -np.inf)
    spans: list[tuple[int, int, float]] = []
    while len(spans) < count and totals[start := int(totals.argmax())] > -np.inf:
        spans.append((start, start + length, mean_loss(result, start, start + length) or 0.0))
        totals[max(0, start - length + 1) : start + length] = -np.inf
    return spans


def tokens_between(result: Perplexity, start: int, end: int) -> list[Token]:
    ids, offsets, logprobs = result._ids, result._offsets, result._logprobs  # noqa: SLF001
    texts = {at: result.text[offsets[at] : offsets[at + 1]] for at in range(start, end)}
    return [Token(ids[at], text, offsets[at], logprobs[at]) for at, text in texts.items()]


def exp(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


def _longest_run(flags: Any) -> int:
    gaps = np.flatnonzero(np.concatenate([[True], ~flags, [True]]))
    return int(np.diff(gaps).max()) - 1
