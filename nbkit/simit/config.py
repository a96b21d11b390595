"""SIMIT's parameters, and the budget and band that follow from them."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.options import Options, build, option
from nbkit.results.saving import FORMATS, Format
from nbkit.results.storage import load_document, save_document

_VERSION = 1
_KIND = "simit-config"


def _names(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, (list, tuple)) or not value:
        checks.refuse(name, "a list of one or more skills' names", value)
    return tuple(dict.fromkeys(checks.text(f"Each of {name}", each) for each in value))


@dataclass(frozen=True, kw_only=True)
class SIMITConfig(Options):
    """SIMIT's parameters, stage by stage. The defaults are the published ones.

    Examples:
        >>> config = nbkit.simit.SIMITConfig(synthesis="decomposed", skills=["shapes"], k_max=2)
        >>> config.budget(0.9), config.budget(0.1)
        (0, 2)
    """

    enabled: bool = option(True, "Whether to imagine at all. If not, the first answer stands.")
    use_aba: bool = option(True, "Set the budget by the first answer's confidence. If not, it is always `k_max`.")
    epsilon: float = option(0.14, "The doubt that is tolerated: a confidence of 1 − ε needs no example.", bounds=(0, 1))
    A0: float = option(0.35, "The accuracy that is assumed with no examples.", bounds=(0, 1))
    A1: float = option(0.60, "The accuracy that is assumed with one example.", bounds=(0, 1))
    B: float = option(0.2, "With K examples, the accuracy is assumed to be `A1` + `B` ln K.", bounds=(0, 10))
    k_max: int = option(4, "The most examples for one question.", bounds=(0, 16))
    synthesis: str = option(
        "batch", "`batch` writes all examples in one call, `decomposed` each in three.", one_of=("batch", "decomposed")
    )
    diversity: bool = option(False, "Rotate through nine kinds of question.")
    temperature: float = option(0.8, "The temperature at which examples are written.", bounds=(0, 1000))
    skills: Sequence[str] | None = option(None, "The names of the skills to offer, if not all.", check=_names)
    use_router: bool = option(True, "Let the model choose a skill. If not, the first is used.")
    repairs: int = option(2, "How many times a spec that fails goes back to the model.", bounds=(0, 100))
    use_critic: bool = option(True, "Have the model score each picture against its description.")
    pass_score: int = option(50, "The critic's lowest score that passes.", bounds=(0, 100))
    rounds: int = option(5, "The most pictures that one attempt shows to the critic.", bounds=(1, 100))
    attempts: int = option(4, "The most attempts at each example.", bounds=(1, 100))
    cheap_attempts: int = option(2, "How many of the first attempts get only one round.", bounds=(0, 100))
    speculative: int = option(0, "How many more attempts race each one.", bounds=(0, 100))
    use_filter: bool = option(True, "Keep an example only if its answer's confidence is in the band.")
    t_low: float = option(0.2, "The band's lower end. An example below it is too hard.", bounds=(0, 1))
    t_high: float = option(0.9, "The band's upper end. An example above it is too easy.", bounds=(0, 1))
    use_examples: bool = option(True, "Answer again with the examples. If not, they are only imagined.")
    max_tokens: int = option(128, "The most tokens in the first and final answers.", bounds=(1,))
    time_limit_s: float | None = option(None, "Stop imagining this many seconds into a question.", bounds=(0, 10**9))

    def _check_together(self) -> None:
        if self.t_low > self.t_high:
            raise InputError(f"t_low ({self.t_low:g}) is above t_high ({self.t_high:g}). Swap them.")

    def thresholds(self) -> dict[int, float]:
        """For each number of examples, the least confidence at which that many are enough.

        Examples:
            >>> {k: round(least, 2) for k, least in nbkit.simit.SIMITConfig().thresholds().items()}
            {0: 0.86, 1: 0.69, 2: 0.54, 3: 0.42, 4: 0.32}
        """
        plain = (1 - self.epsilon) * _odds(self.A0)
        helped = {k: self.epsilon * _odds(self.A1 + self.B * math.log(k)) for k in range(1, self.k_max + 1)}
        return {0: 1 - self.epsilon, **{k: plain / (odds + plain) for k, odds in helped.items()}}

    def budget(self, p0: float | None) -> int:
        """How many examples to imagine.

        Args:
            p0: The first answer's confidence, from 0 to 1. If it is unknown, the budget is `k_max`.

        Examples:
            >>> [nbkit.simit.SIMITConfig().budget(p0) for p0 in (0.9, 0.6, None)]
            [0, 2, 4]
        """
        p0 = None if p0 is None else checks.real("p0", p0, 0, 1)
        if not self.enabled:
            return 0
        if p0 is None or not self.use_aba:
            return self.k_max
        return next((k for k, threshold in self.thresholds().items() if p0 >= threshold), self.k_max)

    def in_band(self, c: float | None) -> bool:
        """Whether a confidence is from `t_low` to `t_high`, ends included.

        Args:
            c: The confidence of an example's answer. An unknown one is outside the band.

        Examples:
            >>> [nbkit.simit.SIMITConfig().in_band(c) for c in (0.1, 0.5, 0.95)]
            [False, True, False]
        """
        return c is not None and self.t_low <= c <= self.t_high

    def replace(self, **changes: Any) -> SIMITConfig:
        """A copy with some parameters changed.

        Args:
            **changes: New values, by name.

        Examples:
            >>> nbkit.simit.SIMITConfig().replace(k_max=1).budget(0.1)
            1
        """
        return build(SIMITConfig, self, changes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this config as versioned JSON.

        Args:
            path: The file. One that is there already is replaced.

        Examples:
            >>> import json, pathlib
            >>> nbkit.simit.SIMITConfig(k_max=2).save("simit.json")
            >>> json.loads(pathlib.Path("simit.json").read_text())["k_max"]
            2
        """
        save_document(path, _KIND, _VERSION, lambda: vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> SIMITConfig:
        """Read what `save` wrote. A key that is missing has its default, and one that is unknown is an error.

        Args:
            path: The JSON file.

        Examples:
            >>> nbkit.simit.SIMITConfig(k_max=2).save("simit.json")
            >>> nbkit.simit.SIMITConfig.load("simit.json").k_max
            2
        """
        document = load_document(path, _KIND, _VERSION).data
        try:
            return build(cls, None, {key: document[key] for key in document if key not in ("format", "version")})
        except InputError as error:
            raise InputError(f"In {path}: {error}") from None


FORMATS[SIMITConfig] = Format(_KIND, _VERSION, lambda body: build(SIMITConfig, None, body))


def _odds(accuracy: float) -> float:
    clipped = min(max(accuracy, 0.001), 0.999)
    return clipped / (1 - clipped)
