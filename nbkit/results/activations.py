"""The residual stream of one text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nbkit.results.codec import require_shape
from nbkit.results.layered import Layered, by_position

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Activations(Layered, format="activations"):
    """The residual stream of one text. `LLM.activations` returns it.

    Attributes:
        residual: The stream after each block, before any final norm, of shape (layers, positions, width). It is NaN
            inside an image or a sound.

    Examples:
        >>> llm.activations("Hello world", layers=0).tokens
        ['Hello', ' world']
    """

    residual: NDArray[np.float32]

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each layer and position.

        Returns:
            The columns `layer`, `position`, `token` and `norm`, the length of the stream there. The rows are in the
            order of `residual.reshape(-1, width)`.

        Examples:
            >>> llm.activations("Hello world", layers=3).to_frame()[["layer", "position", "token"]].values.tolist()
            [[3, 0, 'Hello'], [3, 1, ' world']]
        """
        return by_position(self, norm=np.array([np.linalg.norm(layer, axis=-1) for layer in self.residual]))

    def _check(self) -> None:
        super()._check()
        require_shape("residual", self.residual, len(self.layers), len(self.tokens), None)
