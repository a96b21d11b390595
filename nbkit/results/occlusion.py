"""Where in an image an answer came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nbkit.core.identity import ModelInfo
from nbkit.results.codec import require_shape
from nbkit.results.profile import ProfilingData
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Occlusion(Result, format="occlusion"):
    """Which parts of an image an answer depends on. `VLM.occlusion` returns it.

    Each cell of a grid was covered in turn, and the same answer scored again.

    Attributes:
        image: The image, uncovered.
        tokens: The text of each token of the answer.
        token_drops: The logprob, in nats, that each token loses when a cell is covered. Its shape is
            (rows, columns, tokens), and it is NaN for a cell that was not reached.
        model: The `ModelInfo` of the model that ran.
        profile: The time that it took, and why it ended.

    Examples:
        >>> gen = vlm.generate("What animal is this?", images="cat.png", detail="low", max_tokens=2, temperature=0)
        >>> result = vlm.occlusion(gen, grid=(1, 2))
        >>> result.token_drops.shape
        (1, 2, 2)
    """

    image: Image
    tokens: list[str]
    token_drops: NDArray[np.float64]
    model: ModelInfo
    profile: ProfilingData = field(default_factory=ProfilingData)

    @property
    def drops(self) -> NDArray[np.float64]:
        """The logprob that the whole answer loses, in nats, of shape (rows, columns). Negative where covering helps.

        Examples:
            >>> gen = vlm.generate("What animal is this?", images="cat.png", detail="low", max_tokens=2, temperature=0)
            >>> result = vlm.occlusion(gen, grid=(1, 2))
            >>> result.drops.shape
            (1, 2)
        """
        return np.asarray(self.token_drops.sum(axis=2))

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each cell.

        Returns:
            The columns `row` and `column` (from 0); `x`, `y`, `width` and `height` (pixels); `drop` (nats); and
            `token`, the one that lost most.

        Examples:
            >>> gen = vlm.generate("What animal is this?", images="cat.png", detail="low", max_tokens=2, temperature=0)
            >>> result = vlm.occlusion(gen, grid=(1, 2))
            >>> result.to_frame()[["row", "column"]].values.tolist()
            [[0, 0], [0, 1]]
        """
        import pandas as pd

        rows, drops = [], self.drops
        for row, column in np.ndindex(drops.shape):
            left, top, right, bottom = cell_box(self.image.size, drops.shape, row, column)
            place = {"row": row, "column": column, "x": left, "y": top, "width": right - left, "height": bottom - top}
            rows.append({**place, "drop": drops[row, column], "token": most_affected(self, row, column)})
        return pd.DataFrame(rows)

    def _check(self) -> None:
        require_shape("token_drops", self.token_drops, None, None, len(self.tokens))
        require_shape("tokens", self.tokens, None)

    def __repr__(self) -> str:
        return f"<Occlusion of {' × '.join(map(str, self.drops.shape))} cells>"


def most_affected(occlusion: Occlusion, row: int, column: int) -> str:
    """The token of the answer that loses most when this cell is covered."""
    return occlusion.tokens[int(occlusion.token_drops[row, column].argmax())]


def cell_box(size: tuple[int, int], shape: tuple[int, ...], row: int, column: int) -> tuple[int, int, int, int]:
    """Left, top, right and bottom, in pixels."""
    (width, height), (rows, columns) = size, shape
    return column * width // columns, row * height // rows, (column + 1) * width // columns, (row + 1) * height // rows
