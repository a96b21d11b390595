"""The numbers reported for a token, from the model's raw logits."""

from __future__ import annotations

import math

from nbkit.core.errors import EngineError
from nbkit.core.tokens import Alternative
from nbkit.decoding.arrays import Array, ArrayOps, Top
from nbkit.decoding.context import Context, overflow_cure
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.engine import Vocabulary


class NotFiniteError(EngineError):
    """Logits that are NaN or infinite."""

    @classmethod
    def under(cls, context: Context) -> NotFiniteError:
        return cls(f"The model's logits are NaN or infinite. {overflow_cure(context)}")


class Measurement:
    """Made on the logits' device. Nothing crosses to the host before `step`."""

    def __init__(self, ops: ArrayOps, logits: Array, token: Array | int, n_top: int, top: Top | None = None) -> None:
        """`top` holds at least `n_top` of the largest logits, if the sampler has found them already."""
        logit = logits[token]
        top = top or ops.top(logits, min(max(n_top, 1), len(logits)))
        self._token = token
        self._scalars = (logit, top[0][0], *ops.totals(logits, logit, top))
        self._top = (top[0][:n_top], top[1][:n_top]) if n_top else ()
        ops.begin(*self._scalars, *self._top)

    def step(self, vocabulary: Vocabulary) -> Step:
        logit, peak, total, weighted, likelier = (scalar.item() for scalar in self._scalars)
        if not math.isfinite(peak + total):
            raise NotFiniteError.under(())
        log_total = math.log(total)
        top = [
            Alternative(other, vocabulary.piece(other).decode(errors="backslashreplace"), value - peak - log_total)
            for value, other in zip(*(column.tolist() for column in self._top), strict=True)
        ]
        token = self._token if isinstance(self._token, int) else self._token.item()
        return Step(
            id=token,
            piece=vocabulary.piece(token),
            logprob=logit - peak - log_total,
            entropy=log_total - weighted / total,
            rank=1 + likelier,
            top=top,
        )


def logprob_among(ops: ArrayOps, masked: Array, token: int) -> float:
    """Renormalised over the logits that are not -inf."""
    shifted = masked - masked.max()
    return float(shifted[token].item() - math.log(ops.exp(shifted).sum().item()))
