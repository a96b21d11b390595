"""The numbers reported for a token, from the model's raw logits."""

from __future__ import annotations

import math

from nbkit.core.errors import EngineError
from nbkit.core.tokens import Alternative
from nbkit.decoding.arrays import Array, ArrayOps
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.transcript import Step

# exp(-80) is nothing beside 1 in float32. The floor keeps out slow denormals, and 0 × -inf.
_FLOOR = -80.0


class Distribution:
    def __init__(self, ops: ArrayOps, logits: Array) -> None:
        self._ops = ops
        self._logits = logits
        self._peak = float(logits.max())
        if not math.isfinite(self._peak):
            raise EngineError(
                "The model's logits are NaN or infinite. Load it in float32 or bfloat16, or check its weights."
            )
        shifted = ops.at_least(logits - self._peak, _FLOOR)
        weights = ops.exp(shifted)
        total = float(weights.sum())
        self._log_total = math.log(total)
        self._entropy = self._log_total - float((weights * shifted).sum()) / total

    def step(self, token: int, n_top: int, vocabulary: Vocabulary) -> Step:
        logit = self._logits[token]
        return Step(
            id=token,
            piece=vocabulary.piece(token),
            logprob=self._logprob(float(logit)),
            entropy=self._entropy,
            rank=1 + int((self._logits > logit).sum()),
            top=self._top(n_top, vocabulary) if n_top else [],
        )

    def _top(self, count: int, vocabulary: Vocabulary) -> list[Alternative]:
        logits, ids = self._ops.top(self._logits, min(count, len(self._logits)))
        return [
            Alternative(token, vocabulary.piece(token).decode(errors="backslashreplace"), self._logprob(logit))
            for token, logit in zip(ids.tolist(), logits.tolist(), strict=True)
        ]

    def _logprob(self, logit: float) -> float:
        return logit - self._peak - self._log_total
