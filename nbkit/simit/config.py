"""SIMIT's parameters, and the budget and band that follow from them."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbkit.core import checks
from nbkit.core.config import Validated, build
from nbkit.core.errors import InputError
from nbkit.results.storage import load_document, save_document

_VERSION = 1
_KIND = "simit-config"
_SWITCHES = ("enabled", "use_aba", "diversity", "use_router", "use_critic", "use_filter", "use_examples")


@dataclass(frozen=True, kw_only=True)
class SIMITConfig(Validated):
    """The method's parameters, stage by stage. See docs/simit.md."""

    enabled: bool = True
    use_aba: bool = True
    epsilon: float = 0.14
    A0: float = 0.35
    A1: float = 0.60
    B: float = 0.2
    k_max: int = 4
    synthesis: str = "batch"
    diversity: bool = False
    temperature: float = 0.8
    skills: Sequence[str] | None = None
    use_router: bool = True
    repairs: int = 2
    use_critic: bool = True
    pass_score: int = 50
    rounds: int = 5
    attempts: int = 4
    cheap_attempts: int = 2
    speculative: int = 0
    use_filter: bool = True
    t_low: float = 0.2
    t_high: float = 0.9
    use_examples: bool = True
    max_tokens: int = 128
    time_limit_s: float | None = None

    def __post_init__(self) -> None:
        for name in _SWITCHES:
            self._check(name, checks.flag)
        for name in ("epsilon", "A0", "A1", "t_low", "t_high"):
            self._check(name, checks.real, 0, 1)
        self._check("B", checks.real, 0, 10)
        self._check("k_max", checks.whole, 0, 16)
        self._check("temperature", checks.real, 0, 1000)
        self._check_if_set("skills", _names)
        self._check("repairs", checks.whole, 0, 100)
        self._check("pass_score", checks.whole, 0, 100)
        self._check("rounds", checks.whole, 1, 100)
        self._check("attempts", checks.whole, 1, 100)
        self._check("cheap_attempts", checks.whole, 0, 100)
        self._check("speculative", checks.whole, 0, 100)
        self._check("max_tokens", checks.whole, 1)
        self._check_if_set("time_limit_s", checks.real, 0, 10**9)
        if not isinstance(self.synthesis, str) or self.synthesis not in ("batch", "decomposed"):
            checks.refuse("synthesis", "batch or decomposed", self.synthesis)
        if self.t_low > self.t_high:
            raise InputError(f"t_low ({self.t_low:g}) is above t_high ({self.t_high:g}). Swap them.")

    def thresholds(self) -> dict[int, float]:
        """For each number of examples K, the least confidence at which K is enough."""
        plain = (1 - self.epsilon) * _odds(self.A0)
        helped = {k: self.epsilon * _odds(self.A1 + self.B * math.log(k)) for k in range(1, self.k_max + 1)}
        return {0: 1 - self.epsilon, **{k: plain / (odds + plain) for k, odds in helped.items()}}

    def budget(self, p0: float | None) -> int:
        """How many examples to imagine, given the first answer's confidence."""
        p0 = None if p0 is None else checks.real("p0", p0, 0, 1)
        if not self.enabled:
            return 0
        if p0 is None or not self.use_aba:
            return self.k_max
        return next((k for k, threshold in self.thresholds().items() if p0 >= threshold), self.k_max)

    def in_band(self, c: float | None) -> bool:
        """Whether an example's confidence is from `t_low` to `t_high`, ends included."""
        return c is not None and self.t_low <= c <= self.t_high

    def replace(self, **changes: Any) -> SIMITConfig:
        return build(SIMITConfig, self, changes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this config as versioned JSON."""
        save_document(path, _KIND, _VERSION, vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> SIMITConfig:
        """Read what `save` wrote. A key that is missing has its default, and one that is unknown is an error."""
        document = load_document(path, _KIND, _VERSION)
        try:
            return build(cls, None, {key: document[key] for key in document if key not in ("format", "version")})
        except InputError as error:
            raise InputError(f"In {path}: {error}") from None


def _odds(accuracy: float) -> float:
    clipped = min(max(accuracy, 0.001), 0.999)
    return clipped / (1 - clipped)


def _names(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, (list, tuple)) or not value:
        checks.refuse(name, "a list of one or more skills' names", value)
    return tuple(dict.fromkeys(checks.text(f"Each of {name}", each) for each in value))
