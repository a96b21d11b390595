"""What a model would say after each of its layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nbkit.results.codec import require_shape
from nbkit.results.display import draw
from nbkit.results.layered import Layered, by_position

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Lens(Layered, format="lens"):
    """The logit lens of one text. `LLM.lens` returns it.

    Inside an image or a sound, its numbers are NaN, its ranks 0, its ids -1 and its texts empty.

    Attributes:
        targets: The token that is measured at each position: `track`, or else the next one. Where no token of text
            follows, it is the model's own likeliest.
        track: The token that is followed at every position, if any.
        logprobs: The target's log probability, of shape (layers, positions).
        ranks: Its rank, where 1 is the likeliest.
        entropy: The entropy of the whole distribution, in nats.
        top_tokens: The text of the five likeliest tokens, of shape (layers, positions, 5).
        top_ids: Their ids.
        top_logprobs: Their log probabilities.

    Examples:
        >>> lens = llm.lens("The capital of France is")
        >>> lens.targets[-2:], int(lens.ranks[-1, -1])
        ([' is', ' Paris'], 1)
    """

    targets: list[str]
    track: str | None
    logprobs: NDArray[np.float64]
    ranks: NDArray[np.int64]
    entropy: NDArray[np.float64]
    top_tokens: NDArray[np.object_]
    top_ids: NDArray[np.int64]
    top_logprobs: NDArray[np.float64]

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each layer and position.

        Returns:
            The columns `layer`, `position` and `token`; `target`, with its `logprob`, `probability` and `rank`;
            `entropy` (nats); and `top`, the likeliest token, with its `top_probability`. Inside an image or a sound,
            the numbers are missing.

        Examples:
            >>> frame = llm.lens("The capital of France is").to_frame()
            >>> frame.iloc[-1][["token", "top"]].tolist()
            [' is', ' Paris']
        """
        frame = by_position(
            self,
            target=np.array(self.targets, object),
            logprob=self.logprobs,
            probability=np.exp(self.logprobs),
            rank=self.ranks,
            entropy=self.entropy,
            top=self.top_tokens[..., 0],
            top_probability=np.exp(self.top_logprobs[..., 0]),
        )
        return frame.assign(rank=frame["rank"].astype("Int64").mask(frame["rank"] == 0))

    def plot(self, position: int = -1) -> Figure:
        """A plotly figure of how one prediction forms: the probability of the target and its rivals, by layer.

        A rival's line has gaps where it is not among the five likeliest tokens.

        Args:
            position: The position of the token after which the prediction is made. By default, the last.

        Examples:
            >>> llm.lens("The capital of France is").plot().data[0].name
            '␣Paris'
        """
        return draw(self, "plot", position=position)

    def _check(self) -> None:
        super()._check()
        require_shape("targets", self.targets, len(self.tokens))
        for name in ("logprobs", "ranks", "entropy"):
            require_shape(name, getattr(self, name), len(self.layers), len(self.tokens))
        for name in ("top_tokens", "top_ids", "top_logprobs"):
            require_shape(name, getattr(self, name), *self.logprobs.shape, self.top_ids.shape[-1] or None)
        if not all(isinstance(token, str) for token in self.top_tokens.flat):
            raise TypeError("one of top_tokens is not text")
