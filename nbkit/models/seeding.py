"""How several samples of one prompt are drawn: their number, their options and their seeds."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Collection
from itertools import count

from nbkit.core import checks
from nbkit.core.config import GenerationConfig, changed_options, is_greedy
from nbkit.core.errors import InputError
from nbkit.core.options import derive, options_of

MAX_SAMPLES = 1000
_SEEDS = 2**31  # some servers take no more


def checked_count(name: str, value: object) -> int:
    return checks.whole(name, value, 1, MAX_SAMPLES)


def for_sampling(config: GenerationConfig, asked: Collection[str] = ()) -> GenerationConfig:
    """Call it before the config is settled. Choices are drawn by their probabilities, where one answer is greedy."""
    if config.beams:
        raise InputError(
            "Beam search finds the same answers every time, so there is nothing to sample. "
            "Leave out beams; or generate one answer, whose .beams has the best few."
        )
    given, declared = changed_options(config).union(asked), options_of(GenerationConfig)
    if not config.choices or "temperature" in given:
        return config
    if config.think:  # a thought is prose, which needs the usual filters
        return derive(config, temperature=float(declared["temperature"].default))
    return derive(config, **{name: declared[name].off for name in {"temperature", "top_k", "top_p"} - given})


def greedy_note(config: GenerationConfig) -> str | None:
    """What to tell someone who takes several samples under this settled config, if they cannot differ."""
    if not is_greedy(config):
        return None
    cause = "top_k=1" if config.top_k == 1 else "top_p=0" if config.top_p == 0 else "temperature=0"
    return f"With {cause} the likeliest answer is always picked, so the samples say nothing of how it varies."


def sample_seeds(seed: int | None, n: int) -> list[int]:
    """Different seeds, from this one or a drawn one. It is the first of them, and a larger `n` only adds more."""
    first = secrets.randbelow(_SEEDS) if seed is None else seed
    seeds, numbers = {first: None}, count(1)
    while len(seeds) < n:
        digest = hashlib.sha256(f"{first}/{next(numbers)}".encode()).digest()
        seeds[int.from_bytes(digest[:4], "big") % _SEEDS] = None
    return list(seeds)
