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
    """Made on the logits' device. Nothing crosses to the host before `step`, which reads all of it at once."""

    def __init__(
        self,
        ops: ArrayOps,
        logits: Array,
        token: Array | int,
        n_top: int,
        top: Top | None = None,
        masked: Array | None = None,
    ) -> None:
        """`top` holds at least `n_top` of the largest logits, if the sampler has found them already.

        `masked` are the logits that a constraint leaves, among which the token gets a second logprob.
        """
        logit = ops.at(logits, token)
        values, ids = top = top or ops.top(logits, min(max(n_top, 1), len(logits)))
        self._ops, self._token, self._n_top = ops, token, n_top
        shown = max(n_top, 1)
        self._arrays = [logit, *ops.totals(logits, logit, top), values[:shown], ids[:shown]]
        if masked is not None:
            shifted = masked - masked.max()
            self._arrays += [ops.at(shifted, token), ops.exp(shifted).sum()]
        if not isinstance(token, int):
            self._arrays.append(token)
        ops.begin(*self._arrays)

    def step(self, vocabulary: Vocabulary) -> Step:
        numbers = self._ops.read(self._arrays)
        token = self._token if isinstance(self._token, int) else numbers.pop()
        logit, total, weighted, likelier, values, ids, *among = numbers
        if not math.isfinite((peak := values[0]) + total):
            raise NotFiniteError.under(())
        log_total = math.log(total)
        top = [
            Alternative(other, vocabulary.piece(other).decode(errors="backslashreplace"), value - peak - log_total)
            for value, other in zip(values[: self._n_top], ids, strict=False)
        ]
        return Step(
            id=token,
            piece=vocabulary.piece(token),
            logprob=logit - peak - log_total,
            entropy=log_total - weighted / total,
            rank=1 + likelier,
            top=top,
            constrained_logprob=among[0] - math.log(among[1]) if among and math.isfinite(among[0]) else None,
        )
