"""Where in an image an answer came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nbkit.core.identity import ModelInfo
from nbkit.results.profile import ProfilingData

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Occlusion:
    """`token_drops[row, column, i]` is the logprob that token `i` of the answer loses when that cell is covered."""

    image: Image
    tokens: list[str]
    token_drops: NDArray[np.float64]
    model: ModelInfo
    profile: ProfilingData = field(default_factory=ProfilingData)

    @property
    def drops(self) -> NDArray[np.float64]:
        """For each cell, what the whole answer loses, in nats. It is negative where covering helps the answer."""
        return np.asarray(self.token_drops.sum(axis=2))

    def to_frame(self) -> pd.DataFrame:
        """One row a cell: its place in pixels, its drop, and the token that lost most."""
        import pandas as pd

        rows, drops = [], self.drops
        for row, column in np.ndindex(drops.shape):
            left, top, right, bottom = cell_box(self.image.size, drops.shape, row, column)
            place = {"row": row, "column": column, "x": left, "y": top, "width": right - left, "height": bottom - top}
            rows.append({**place, "drop": drops[row, column], "token": self._weakest(row, column)})
        return pd.DataFrame(rows)

    def _weakest(self, row: int, column: int) -> str:
        return self.tokens[int(self.token_drops[row, column].argmax())]

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbkit.results.views.occluding import occlusion_view

        return occlusion_view(self)._repr_mimebundle_()

    def __repr__(self) -> str:
        return f"<Occlusion of {' × '.join(map(str, self.drops.shape))} cells>"


def cell_box(size: tuple[int, int], shape: tuple[int, ...], row: int, column: int) -> tuple[int, int, int, int]:
    """Left, top, right and bottom, in pixels."""
    (width, height), (rows, columns) = size, shape
    return column * width // columns, row * height // rows, (column + 1) * width // columns, (row + 1) * height // rows
