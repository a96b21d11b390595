"""A direction in a model's residual stream."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nbkit.core import checks
from nbkit.core.identity import ModelInfo
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Direction(Result, format="direction"):
    """A vector to steer with. `LLM.direction` returns one, or make it from a `vector` and a `layer` of your own.

    Attributes:
        vector: The direction, of shape (width,).
        layer: The block after which it is added to the stream.
        model: The `ModelInfo` of the model that it was found in.
        stream_norm: The mean length of the stream at that layer, over the texts that it was found from.

    Examples:
        >>> nbkit.Direction(vector=[0.5] * 576, layer=15).vector.shape
        (576,)
    """

    vector: NDArray[np.float32]
    layer: int
    model: ModelInfo | None = None
    stream_norm: float | None = None
    _signature: NDArray[np.float32] | None = None

    def __post_init__(self) -> None:
        try:
            vector = np.array(self.vector.tolist() if hasattr(self.vector, "tolist") else self.vector, np.float32)
        except (TypeError, ValueError):
            vector = np.empty(0, np.float32)
        if vector.ndim != 1 or not vector.size or not np.isfinite(vector).all():
            checks.refuse("vector", "one row of finite numbers", self.vector)
        object.__setattr__(self, "vector", vector)
        object.__setattr__(self, "layer", checks.whole("layer", self.layer, 0))

    @property
    def norm(self) -> float:
        """The length of `vector`.

        Examples:
            >>> nbkit.Direction(vector=[3, 4], layer=0).norm
            5.0
        """
        return float(np.linalg.norm(self.vector.astype(np.float64)))

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each dimension of the stream.

        Returns:
            The columns `dimension` and `value`.

        Examples:
            >>> nbkit.Direction(vector=[3, 4], layer=0).to_frame()["value"].tolist()
            [3.0, 4.0]
        """
        import pandas as pd

        return pd.DataFrame({"dimension": np.arange(len(self.vector)), "value": self.vector})

    def __repr__(self) -> str:
        return f"<Direction at layer {self.layer}, of length {self.norm:.3g}>"
