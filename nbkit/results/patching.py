"""How much of an answer each piece of a model's computation restores."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nbkit.results.layered import Layered


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Patching(Layered):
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
