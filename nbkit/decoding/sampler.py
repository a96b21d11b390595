"""Picking the next token: penalties and masks, then temperature and top-k, then the filters."""

from __future__ import annotations

import copy
import math
import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from nbkit.core.config import PER_TOKEN_OPTIONS, GenerationConfig, changed_options, is_greedy
from nbkit.core.errors import InputError
from nbkit.core.options import options_of
from nbkit.decoding.arrays import Array, ArrayOps, NumpyOps, Top

_FEW_BANNED = 8
_FEW_LOGITS = 128
NO_TOKEN_LEFT = "No token is left to pick: accept, min_tokens and the constraint rule out all of them. Allow more."


def _top_p(ops: ArrayOps, weights: Array, share: float) -> Array:
    bounds = ops.cumsum(weights)
    return bounds - weights < share * bounds[-1]


def _min_p(ops: ArrayOps, weights: Array, share: float) -> Array:
    return weights >= share


_FILTERS: dict[str, Callable[[ArrayOps, Array, float], Array]] = {"top_p": _top_p, "min_p": _min_p}
"""By option, in the order they apply. Each gets the weights, falling from 1, and says which tokens stay."""


class Sampler:
    """The sampling state of one request. It has its own random numbers and touches no global ones."""

    def __init__(self, config: GenerationConfig, ops: ArrayOps, prompt_ids: Iterable[int] = ()) -> None:
        self._config = config
        self._ops = ops
        self._random = random.Random(config.seed)
        self._seen = set(prompt_ids)
        self._generated: Counter[int] = Counter()
        greedy, declared = is_greedy(config), options_of(GenerationConfig)
        self._temperature = 1.0 if greedy or config.temperature is None else config.temperature
        self._top_k = 1 if greedy else config.top_k
        on = [name for name in _FILTERS if not greedy and getattr(config, name) not in (None, declared[name].off)]
        self._filters = [(_FILTERS[name], getattr(config, name)) for name in on]
        # The short cuts. Each is taken only with the options that it is known to be right for.
        self._needs_order = not set(on) <= {"min_p"}
        self._on_lists = isinstance(ops, NumpyOps) and set(on) <= {"top_p", "min_p"}
        reorders = changed_options(config).intersection(PER_TOKEN_OPTIONS) - {"min_tokens"}
        self._width = None if reorders else self._top_k

    def draw(self, logits: Array, banned: Collection[int], bias: Array | None) -> tuple[Array, Top | None]:
        """The next token. Where only the largest raw logits can be drawn, those are found once, and returned too."""
        if not self._width or bias is not None or len(banned) > _FEW_BANNED:
            return self.pick(self.adjusted(logits, banned, bias)), None
        width = min(max(self._width + len(banned), self._config.top_logprobs), len(logits))
        values, ids = top = self._ops.top(logits, width)
        if self._on_lists and width <= _FEW_LOGITS:
            return self._pick_ranked(values.tolist(), ids.tolist(), banned), top
        for token in banned:
            values = self._ops.where(ids == token, -math.inf, values)
        return self._ops.at(ids, self.pick(values)), top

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
        return position if ids is None else self._ops.at(ids, position)

    def ranked(self, logits: Array, k: int, banned: Collection[int], bias: Array | None) -> list[tuple[float, int]]:
        """For a beam search: up to `k` of the largest values after penalties and masks, each with its token."""
        logits, k, accept = self.adjusted(logits, banned, bias), min(k, len(logits)), self._config.accept
        values, ids = self._ops.read(self._top_accepted(logits, k, accept) if accept else self._ops.top(logits, k))
        return [(value, token) for value, token in zip(values, ids, strict=True) if value > -math.inf]

    def fork(self) -> Sampler:
        """Another that would draw what this one would, and leaves it as it is."""
        other = copy.copy(self)
        vars(other).update(_random=copy.copy(self._random), _seen=set(self._seen), _generated=self._generated.copy())
        return other

    def pass_over(self) -> None:
        """Use up a position's random number, so that those after a given token are what they would have been."""
        self._random.random()

    def record(self, token: int) -> None:
        self._seen.add(token)
        self._generated[token] += 1

    def candidates(self, logits: Array) -> tuple[Array | None, Array]:
        """The ids in the draw (`None` for all, in order) and their unnormalised weights."""
        ops, ids = self._ops, None
        k = min(self._top_k or len(logits), len(logits))
        if (accept := self._config.accept) is not None:
            logits, ids = self._top_accepted(logits, k, accept)
        elif k < len(logits) or self._needs_order:
            logits, ids = ops.top(logits, k)
        weights = ops.exp((logits - logits.max()) / self._temperature)
        for stays, value in self._filters:
            weights = weights * stays(ops, weights, value)
        return ids, weights

    def _pick_ranked(self, values: list[float], ids: list[int], banned: Collection[int]) -> int:
        """`pick`, for a few logits in falling order. A model step leaves the CPU's caches cold, so lists beat numpy."""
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
