"""The attention weights of one text."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nbkit.results.layered import Layered


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Attention(Layered):
    """Where each head looks. `LLM.attention` returns it.

    Attributes:
        weights: The attention from one position to another, after the softmax, of shape (layers, query heads, from,
            to). It is NaN in a layer without attention, and from a position inside an image or a sound.

    Examples:
        >>> llm.attention("Hello world", layers=0).weights[0, 0, 0].tolist()
        [1.0, 0.0]
    """

    weights: NDArray[np.float32]
