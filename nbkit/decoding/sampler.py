"""Picking the next token: penalties and masks, then temperature, top-k, top-p and min-p."""

from __future__ import annotations

import math
import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.decoding.arrays import Array, ArrayOps, NumpyOps, Top

# Below this, dividing float32 logits by the temperature overflows, and the result is greedy anyway.
_GREEDY_BELOW = 1e-6
_FEW_BANNED = 8
_FEW_LOGITS = 128
NO_TOKEN_LEFT = "No token is left to pick: accept, min_tokens and the constraint rule out all of them. Allow more."


class Sampler:
    """The sampling state of one request. It has its own random numbers and touches no global ones."""

    def __init__(self, config: GenerationConfig, ops: ArrayOps, prompt_ids: Iterable[int]) -> None:
        self._config = config
        self._ops = ops
        self._random = random.Random(config.seed)
        self._seen = set(prompt_ids)
        self._generated: Counter[int] = Counter()
        self._greedy = (config.temperature is not None and config.temperature < _GREEDY_BELOW) or config.top_p == 0
        self._temperature = 1.0 if self._greedy or config.temperature is None else config.temperature
        penalises = config.repetition_penalty != 1 or config.presence_penalty or config.frequency_penalty
        self._width = None if penalises or config.accept else 1 if self._greedy else config.top_k

    def draw(self, logits: Array, banned: Collection[int], bias: Array | None) -> tuple[Array, Top | None]:
        """The next token. Where only the largest raw logits can be drawn, those are found once, and returned too."""
        if not self._width or bias is not None or len(banned) > _FEW_BANNED:
            return self.pick(self.adjusted(logits, banned, bias)), None
        width = min(max(self._width + len(banned), self._config.top_logprobs), len(logits))
        values, ids = top = self._ops.top(logits, width)
        if isinstance(self._ops, NumpyOps) and width <= _FEW_LOGITS:
            return self._pick_ranked(values.tolist(), ids.tolist(), banned), top
        for token in banned:
            values = self._ops.where(ids == token, -math.inf, values)
        return ids[self.pick(values)], top

    def adjusted(self, logits: Array, banned: Collection[int] = (), bias: Array | None = None) -> Array:
        """The logits after penalties and masks."""
        return self.masked(self._penalised(logits), banned, bias)

    def masked(self, logits: Array, banned: Collection[int], bias: Array | None) -> Array:
        if banned:
            logits = self._ops.put(logits, self._ops.array(list(banned), integer=True), -math.inf)
        return logits if bias is None else logits + self._ops.array(bias)

    def pick(self, logits: Array) -> Array:
        """The next token, still on the logits' device. `accept` is the only thing that needs the host."""
        ids, weights = self.candidates(logits)
        bounds = self._ops.cumsum(weights)
        # The strict comparison passes over weights of zero, at either end.
        position = (bounds < (1 - self._random.random()) * bounds[-1]).sum()
        return position if ids is None else ids[position]

    def pass_over(self) -> None:
        """Use up a position's random number, so that those after a given token are what they would have been."""
        self._random.random()

    def record(self, token: int) -> None:
        self._seen.add(token)
        self._generated[token] += 1

    def candidates(self, logits: Array) -> tuple[Array | None, Array]:
        """The ids in the draw (`None` for all, in order) and their unnormalised weights."""
        config, ops = self._config, self._ops
        k = 1 if self._greedy else min(config.top_k or len(logits), len(logits))
        nucleus = config.top_p is not None and 0 < config.top_p < 1
        ids = None
        if config.accept is not None:
            logits, ids = self._top_accepted(logits, k, config.accept)
        elif k < len(logits) or nucleus:
            logits, ids = ops.top(logits, k)
        weights = ops.exp((logits - logits.max()) / self._temperature)
        if nucleus:
            bounds = ops.cumsum(weights)
            weights = weights * (bounds - weights < config.top_p * bounds[-1])
        if config.min_p:
            weights = weights * (weights >= config.min_p)
        return ids, weights

    def _pick_ranked(self, values: list[float], ids: list[int], banned: Collection[int]) -> int:
        """`pick`, for a few logits in falling order. With the caches that a model leaves cold, lists beat numpy."""
        config = self._config
        allowed = [at for at, token in enumerate(ids) if token not in banned][: self._width] or [0]
        peak, bounds = values[allowed[0]], [0.0]
        weights = [math.exp((values[at] - peak) / self._temperature) for at in allowed]
        enough = config.top_p * sum(weights) if config.top_p else math.inf
        for weight in weights:
            if bounds[-1] >= enough or weight < (config.min_p or 0):
                break
            bounds.append(bounds[-1] + weight)
        return ids[allowed[bisect_left(bounds, (1 - self._random.random()) * bounds[-1], 1) - 1]]

    def _penalised(self, logits: Array) -> Array:
        config, ops = self._config, self._ops
        if (factor := config.repetition_penalty) != 1 and self._seen:
            ids = ops.array(list(self._seen), integer=True)
            seen = logits[ids]
            logits = ops.put(logits, ids, ops.where(seen > 0, seen / factor, seen * factor))
        if (config.presence_penalty or config.frequency_penalty) and self._generated:
            ids = ops.array(list(self._generated), integer=True)
            counts = ops.array(list(self._generated.values()))
            penalties = config.presence_penalty + config.frequency_penalty * counts
            logits = ops.put(logits, ids, logits[ids] - penalties)
        return logits

    def _top_accepted(self, logits: Array, k: int, accept: Callable[[int], bool]) -> tuple[Array, Array]:
        """Ask `accept` about the likeliest tokens first, and only until `k` have passed."""
        accepted: list[int] = []
        asked: set[int] = set()
        while len(accepted) < k and len(asked) < len(logits):
            width = min(len(logits), max(2 * k, 16 * len(asked), 64))
            for token in self._ops.top(logits, width)[1].tolist():
                if token not in asked and len(accepted) < k:
                    asked.add(token)
                    if accept(token):
                        accepted.append(token)
        if not accepted:
            raise InputError(NO_TOKEN_LEFT)
        ids = self._ops.array(accepted, integer=True)
        return logits[ids], ids
