"""The numbers reported for a token, from the model's raw logits."""

from __future__ import annotations

import math

from nbkit.core.errors import EngineError
from nbkit.core.tokens import Alternative
from nbkit.decoding.arrays import Array, ArrayOps
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.transcript import Step


class Measurement:
    """Made on the logits' device. Nothing crosses to the host before `step`."""

    def __init__(self, ops: ArrayOps, logits: Array, token: Array | int, n_top: int) -> None:
        logit = logits[token]
        self._token = token
        self._scalars = (logit, *ops.totals(logits, logit))
        self._top = ops.top(logits, min(n_top, len(logits))) if n_top else ()
        ops.begin(*self._scalars, *self._top)

    def step(self, vocabulary: Vocabulary) -> Step:
        logit, peak, total, weighted, likelier = (scalar.item() for scalar in self._scalars)
        if not math.isfinite(peak):
            raise EngineError("The model's logits are NaN or infinite. Load it in float32, or check its weights.")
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
