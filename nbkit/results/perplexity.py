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
from nbkit.results.profile import ProfilingData

if TYPE_CHECKING:
    import pandas as pd

PASSAGE_TOKENS = 24
_ENOUGH_CONTEXT = 32


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Perplexity:
    """Every figure is over the tokens that were scored, and is `None` if there are none."""

    last: ClassVar[Perplexity | None] = None
    """The latest result. After an interrupt or an error, it holds what was scored."""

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
        return len(self._ids)

    @property
    def scored_tokens(self) -> int:
        return int(self._scored().sum())

    @property
    def loss(self) -> float | None:
        """The mean over tokens, in nats."""
        return self._mean_loss(0, self.total_tokens)

    @property
    def perplexity(self) -> float | None:
        return None if (loss := self.loss) is None else exp(loss)

    @property
    def bits_per_byte(self) -> float | None:
        """The scored tokens' whole loss over their UTF-8 bytes. Unlike perplexity, it compares across tokenizers."""
        loss, size = self.loss, int(np.asarray(self._sizes)[self._scored()].sum())
        return loss * self.scored_tokens / math.log(2) / size if size and loss is not None else None

    def to_frame(self) -> pd.DataFrame:
        """One row a token. `offset` indexes `text`, and `logprob` is missing where the token was not scored."""
        import pandas as pd

        columns = {
            "id": np.array(self._ids, dtype=np.int64),
            "text": [self.text[start:end] for start, end in itertools.pairwise(self._offsets)],
            "offset": np.array(self._offsets[:-1], dtype=np.int64),
            "logprob": np.array(self._logprobs),
        }
        return pd.DataFrame(columns)

    def passages(self, count: int = 5, *, tokens: int = PASSAGE_TOKENS) -> pd.DataFrame:
        """The most surprising runs of `tokens` tokens, worst first. They do not overlap."""
        import pandas as pd

        spans = self._worst(checks.whole("count", count, 1, 1000), checks.whole("tokens", tokens, 1))
        rows = [
            (start, self._offsets[start], exp(loss), self.text[self._offsets[start] : self._offsets[end]])
            for start, end, loss in spans
        ]
        return pd.DataFrame(rows, columns=["position", "offset", "perplexity", "text"])

    def _scored(self) -> Any:
        return ~np.isnan(self._logprobs)

    def _mean_loss(self, start: int, end: int) -> float | None:
        logprobs = np.asarray(self._logprobs)[start:end]
        known = logprobs[~np.isnan(logprobs)]
        return abs(float(known.mean())) if len(known) else None

    def _worst(self, count: int, length: int) -> list[tuple[int, int, float]]:
        """Starts, ends and mean losses.

        The tokens that open a later window are surprising only for want of context, so they are passed over.
        """
        losses = np.nan_to_num(-np.asarray(self._logprobs), nan=np.nan, posinf=1e6)
        overlap, enough = self.window - self.stride, min(_ENOUGH_CONTEXT, self.window // 4)
        for context in range(overlap, enough):
            losses[self.stride + context :: self.stride] = np.nan
        known = ~np.isnan(losses)
        if not (length := min(length, _longest_run(known))):
            return []
        sums, counts = (np.concatenate([[0], np.cumsum(each)]) for each in (np.where(known, losses, 0), known))
        totals = np.where(counts[length:] - counts[:-length] == length, sums[length:] - sums[:-length], -np.inf)
        spans: list[tuple[int, int, float]] = []
        while len(spans) < count and totals[start := int(totals.argmax())] > -np.inf:
            spans.append((start, start + length, self._mean_loss(start, start + length) or 0.0))
            totals[max(0, start - length + 1) : start + length] = -np.inf
        return spans

    def _tokens(self, start: int, end: int) -> list[Token]:
        offsets, logprobs = self._offsets, self._logprobs
        return [
            Token(self._ids[at], self.text[offsets[at] : offsets[at + 1]], offsets[at], logprobs[at])
            for at in range(start, end)
        ]

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbkit.results.views.surprise import perplexity_view

        return perplexity_view(self)._repr_mimebundle_()

    def __repr__(self) -> str:
        return f"Perplexity({self.perplexity}, bits_per_byte={self.bits_per_byte}, scored_tokens={self.scored_tokens})"


def exp(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


def _longest_run(flags: Any) -> int:
    gaps = np.flatnonzero(np.concatenate([[True], ~flags, [True]]))
    return int(np.diff(gaps).max()) - 1
