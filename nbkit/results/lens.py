"""What a model would say after each of its layers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nbkit.results.layered import Layered


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Lens(Layered):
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
