"""What every look inside a model has: the tokens that were read, and the layers that were looked at."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nbkit.core.identity import ModelInfo
from nbkit.results.codec import require_shape
from nbkit.results.display import draw
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd

MEDIA = "[media]"
"""The text of each position inside an image or a sound."""
Layers: TypeAlias = int | Iterable[int] | None
Positions: TypeAlias = int | slice | Iterable[int] | None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Layered(Result):
    """Numbers by layer, for one text.

    Attributes:
        tokens: The text of the token at each position. Bytes that make no whole character are escaped.
        ids: The id of each token.
        layers: The layer that each index of the first axis stands for.
        model: The `ModelInfo` of the model that ran.
        answer_start: If the text was a `Generation`, the position of its answer's first token.
    """

    tokens: list[str]
    ids: list[int]
    layers: tuple[int, ...]
    model: ModelInfo
    answer_start: int | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        """List the inherited fields in the subclass's help too."""
        super().__init_subclass__(**options)
        if cls.__doc__ and Layered.__doc__:
            heading = "Attributes:\n"
            inherited = inspect.cleandoc(Layered.__doc__).partition(heading)[2]
            cls.__doc__ = inspect.cleandoc(cls.__doc__).replace(heading, f"{heading}{inherited}\n", 1)

    def show(self, *, layers: Layers = None, positions: Positions = None) -> Any:
        """The view of some layers and tokens. A view is at most 500 kB, and says what it leaves out.

        Args:
            layers: One layer or several, by the model's own numbers. By default, as many as fit.
            positions: One position, several, or a slice of them. Negative ones count from the end. By default, as
                many as fit: of the answer, if the text was a `Generation`.

        Returns:
            A static view that a notebook displays. Its `html` has no scripts, and its `text` is plain.

        Examples:
            >>> view = llm.lens("The capital of France is").show(layers=range(20, 30), positions=slice(-2, None))
            >>> "Paris" in view.text, "capital" in view.text
            (True, False)
        """
        return draw(self, layers=layers, positions=positions)

    def _check(self) -> None:
        require_shape("ids", self.ids, len(self.tokens))
        require_shape("tokens", self.tokens, None)
        if min(self.layers, default=-1) < 0:
            raise ValueError("its layers are missing or negative")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.layers)} layers × {len(self.tokens)} tokens, {self.model.label}>"


def by_position(result: Layered, **columns: NDArray[Any]) -> pd.DataFrame:
    """A row for each layer and position. Each of `columns` is of shape (layers, positions), or (positions,)."""
    return by_layer(result, position=np.arange(len(result.tokens)), token=np.array(result.tokens, object), **columns)


def by_layer(result: Layered, **columns: NDArray[Any]) -> pd.DataFrame:
    """A row for each cell of arrays that broadcast to (layers, anything)."""
    import pandas as pd

    arrays = np.broadcast_arrays(np.array(result.layers)[:, None], *columns.values())
    return pd.DataFrame({name: array.flatten() for name, array in zip(["layer", *columns], arrays, strict=True)})
