"""How much of an answer each piece of a model's computation restores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.results.codec import require_shape
from nbkit.results.layered import Layered, by_layer, by_position

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Patching(Layered, format="patching"):
    """The effects of activation patching. `LLM.patch` returns it. Its `tokens` are the corrupted text's.

    Attributes:
        clean_tokens: The tokens of the clean text.
        by: `"layer"` or `"head"`.
        answer: The token that the clean text leads to.
        foil: The token that it is measured against.
        effects: (lead - `corrupted_lead`) / (`clean_lead` - `corrupted_lead`) with each piece patched in, of shape
            (layers, positions) or (layers, heads). It is NaN where there is no such head, or it was not reached.
        clean_lead: The logit of `answer` minus that of `foil`, after the clean text.
        corrupted_lead: The same after the corrupted text.
        complete: Whether every piece was reached.

    Examples:
        >>> result = llm.patch("The capital of France is", "The capital of Italy is", " Paris", " Rome", layers=0)
        >>> result.clean_lead > 0 > result.corrupted_lead
        True
    """

    clean_tokens: list[str]
    by: str
    answer: str
    foil: str
    effects: NDArray[np.float64]
    clean_lead: float
    corrupted_lead: float
    complete: bool = True

    def top_heads(self, n: int = 5, *, negative: bool = False) -> list[tuple[int, int]]:
        """The heads that restore most of the answer, as `LLM.without_heads` takes them. It needs `by="head"`.

        Args:
            n: The most heads to list. One whose effect has the other sign is never listed.
            negative: Whether to list those that work most against the answer instead.

        Returns:
            (layer, head) pairs, the strongest first.

        Examples:
            >>> texts = "The capital of France is", "The capital of Italy is"
            >>> heads = llm.patch(*texts, " Paris", " Rome", by="head", layers=[22, 23]).top_heads(2)
            >>> len(heads), len(llm.without_heads(heads).info.changes)
            (2, 1)
        """
        if self.by != "head":
            raise InputError("This was patched by layer, so it has no heads. Patch with by='head', or use to_frame().")
        signed = -self.effects if checks.flag("negative", negative) else self.effects
        return [(self.layers[row], head) for row, head in largest(signed, checks.whole("n", n, 1))]

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each piece. `nlargest(5, "effect")` then gives the strongest.

        Returns:
            The columns `layer`; `head`, or else `position`, `token` and `clean_token`; and `effect`, which is missing
            where there is no such head, or it was not reached.

        Examples:
            >>> result = llm.patch("The capital of France is", "The capital of Italy is", " Paris", " Rome", layers=0)
            >>> result.to_frame().nlargest(1, "effect")[["token", "clean_token"]].values.tolist()
            [[' Italy', ' France']]
        """
        if self.by == "head":
            return by_layer(self, head=np.arange(self.effects.shape[1]), effect=self.effects)
        return by_position(self, clean_token=np.array(self.clean_tokens, object), effect=self.effects)

    def _check(self) -> None:
        super()._check()
        if self.by not in ("layer", "head"):
            raise ValueError("it is patched neither by layer nor by head")
        require_shape("clean_tokens", self.clean_tokens, len(self.tokens))
        require_shape("effects", self.effects, len(self.layers), None if self.by == "head" else len(self.tokens))


def largest(values: NDArray[np.float64], most: int) -> list[tuple[int, int]]:
    """The row and column of the largest values above 0, the largest first."""
    order = np.argsort(-values, axis=None, kind="stable")[:most]  # NaN sorts last
    return [divmod(int(index), values.shape[1]) for index in order if values.flat[index] > 0]
