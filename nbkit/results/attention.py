"""The attention weights of one text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nbkit.results.codec import require_shape
from nbkit.results.display import draw
from nbkit.results.layered import MEDIA, Layered, Positions, by_layer

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Attention(Layered, format="attention"):
    """Where each head looks. `LLM.attention` returns it.

    Attributes:
        weights: The attention from one position to another, after the softmax, of shape (layers, query heads, from,
            to). It is NaN in a layer without attention, and from a position inside an image or a sound.

    Examples:
        >>> llm.attention("Hello world", layers=0).weights[0, 0, 0].tolist()
        [1.0, 0.0]
    """

    weights: NDArray[np.float32]

    def head(self, layer: int, head: int, *, positions: Positions = None) -> Any:
        """One head over the text, and its weights from token to token.

        Args:
            layer: The layer, by the model's own number.
            head: The head in that layer, counted from 0.
            positions: The tokens whose attention is shown, as in `show`.

        Returns:
            A static view that a notebook displays. Its `html` has no scripts, and its `text` is plain.

        Examples:
            >>> llm.attention("The capital of France is", layers=12).head(12, 3).text.splitlines()[0]
            'Head 12.3'
        """
        return draw(self, "head", layer=layer, head=head, positions=positions)

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each head, and scores for the well-known kinds of head.

        Returns:
            The columns `layer` and `head`; the mean weight on the `first` token, on the token's `own` position and
            on the `previous` token; `induction`, the mean weight from a repeated token on what followed its latest
            earlier copy; and the mean `entropy` of the weights (nats). The first token, which sees only itself, is
            in no mean. A score is missing if no token has it.

        Examples:
            >>> frame = llm.attention("one two three one two three", layers=[3, 4]).to_frame()
            >>> len(frame), list(frame.columns)
            (18, ['layer', 'head', 'first', 'own', 'previous', 'induction', 'entropy'])
        """
        sources = attending(self, range(len(self.tokens)))
        entropy = np.full(self.weights.shape[:2], np.nan)
        for cell in np.ndindex(entropy.shape) if sources else ():
            weights = self.weights[cell][sources]
            entropy[cell] = np.sum(-weights * np.log(np.where(weights > 0, weights, 1)), axis=1).mean()
        frame = by_layer(self, head=np.arange(self.weights.shape[1]), **head_scores(self, sources), entropy=entropy)
        return frame[heads_present(self).ravel()].reset_index(drop=True)

    def _check(self) -> None:
        super()._check()
        require_shape("weights", self.weights, len(self.layers), None, len(self.tokens), len(self.tokens))


def heads_present(attention: Attention) -> NDArray[np.bool_]:
    """Of shape (layers, heads)."""
    source = next((at for at, token in enumerate(attention.tokens) if token != MEDIA), 0)
    return ~np.isnan(attention.weights[:, :, source, 0])


def attending(attention: Attention, positions: Iterable[int]) -> list[int]:
    """Those of `positions` that have weights, and a choice of where to look."""
    return [at for at in positions if at and attention.tokens[at] != MEDIA]


def head_scores(attention: Attention, sources: list[int]) -> dict[str, NDArray[np.float64]]:
    """Each head's mean weight from `sources` on each kind of target, of shape (layers, heads)."""
    latest: dict[int, int] = {}
    after_copy = {}
    for at, token in enumerate(attention.ids):
        if token in latest:
            after_copy[at] = latest[token] + 1
        latest[token] = at

    def mean(targets: dict[int, int]) -> NDArray[np.float64]:
        if not targets:
            return np.full(attention.weights.shape[:2], np.nan)
        rows, columns = list(targets), list(targets.values())
        return np.array([layer[:, rows, columns].mean(axis=1, dtype=float) for layer in attention.weights])

    return {
        "first": mean(dict.fromkeys(sources, 0)),
        "own": mean({at: at for at in sources}),
        "previous": mean({at: at - 1 for at in sources}),
        "induction": mean({at: after_copy[at] for at in sources if at in after_copy}),
    }
