"""Tokens, and why a run of them ended."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import Enum
from itertools import zip_longest


class StopReason(str, Enum):
    """Why a run ended. `COMPLETED` is for work that generates nothing."""

    EOS = "eos"
    LENGTH = "length"
    STOP_SEQUENCE = "stop_sequence"
    CONTEXT = "context"
    USER = "user"
    ERROR = "error"
    COMPLETED = "completed"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, slots=True)
class Alternative:
    """One of the likeliest tokens at a position. Bytes that are not whole characters read as `\\xNN`."""

    id: int | None
    text: str
    logprob: float


@dataclass(frozen=True, slots=True)
class Token:
    """One token. Its numbers describe the model's raw distribution, in nats; unknown is `None`.

    `offset` indexes the result's text, and `time_s` counts from the request. `straddles` marks a scored
    token that begins in the prompt and ends in the text, and `forced` one that a constraint or a branch imposed.
    Under a regex, schema or grammar, `constrained_logprob` is renormalised over the tokens that were allowed.
    """

    id: int | None
    text: str
    offset: int
    logprob: float | None = None
    entropy: float | None = None
    rank: int | None = None
    top: list[Alternative] = field(default_factory=list, hash=False)
    time_s: float | None = None
    straddles: bool = False
    forced: bool = False
    constrained_logprob: float | None = None


def _restore(token: Token, state: list[object]) -> None:
    """A pickle from an earlier release lacks the last fields."""
    for each, value in zip_longest(fields(token), state):
        object.__setattr__(token, each.name, value)


Token.__setstate__ = _restore  # type: ignore[attr-defined]  # in the class, Python 3.10's dataclass would replace it
