"""What every look inside a model has: the tokens that were read, and the layers that were looked at."""

from __future__ import annotations

from dataclasses import dataclass

from nbkit.core.identity import ModelInfo
from nbkit.results.display import Displayed


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Layered(Displayed):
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

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.layers)} layers × {len(self.tokens)} tokens, {self.model.name}>"
