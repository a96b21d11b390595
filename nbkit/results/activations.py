"""The residual stream of one text."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nbkit.results.layered import Layered


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Activations(Layered):
    """The residual stream of one text. `LLM.activations` returns it.

    Attributes:
        residual: The stream after each block, before any final norm, of shape (layers, positions, width). It is NaN
            inside an image or a sound.

    Examples:
        >>> llm.activations("Hello world", layers=0).tokens
        ['Hello', ' world']
    """

    residual: NDArray[np.float32]
