"""Tokens, and why a run of them ended."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import Enum
from itertools import zip_longest


class StopReason(str, Enum):
    """Why a run ended. Each member equals its name in lower case.

    Attributes:
        EOS: The model ended its reply.
        LENGTH: It reached `max_tokens`.
        STOP_SEQUENCE: It wrote one of `stop`.
        CONTEXT: The context is full.
        USER: It was interrupted or cancelled.
        ERROR: The engine failed.
        COMPLETED: Work that generates nothing, such as scoring, ran to its end.

    Examples:
        >>> reason = llm.generate("Tell me a story.", max_tokens=2, temperature=0).stop_reason
        >>> reason is nbkit.StopReason.LENGTH, reason == "length"
        (True, True)
    """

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
    """One of the likeliest tokens at a position.

    Attributes:
        id: Its id in the vocabulary, if the backend gives one.
        text: Its text. Bytes that are not whole characters read as `\\xNN`.
        logprob: Its log-probability in the model's raw distribution, in nats.

    Examples:
        >>> token = llm.generate("The capital of France is", raw=True, max_tokens=1, temperature=0).tokens[0]
        >>> token.top[0].text, token.top[0].logprob >= token.top[1].logprob
        (' Paris', True)
    """

    id: int | None
    text: str
    logprob: float


@dataclass(frozen=True, slots=True)
class Token:
    """One generated or scored token. Its numbers describe the model's raw distribution; an unknown one is `None`.

    Attributes:
        id: Its id in the vocabulary.
        text: The text that it adds.
        offset: Where that begins in the result's text, in characters.
        logprob: Its log-probability, in nats.
        entropy: The entropy of the distribution at its position, in nats.
        rank: Its place in that distribution. The likeliest token has 1.
        top: The likeliest tokens there, the likeliest first.
        time_s: Seconds from the request until it came.
        straddles: Whether it is a scored token that begins in the prompt and ends in the text.
        forced: Whether a constraint or a branch imposed it.
        constrained_logprob: Under a regex, schema or grammar, its log-probability among the allowed tokens.

    Examples:
        >>> token = llm.generate("The capital of France is", raw=True, max_tokens=1, temperature=0).tokens[0]
        >>> token.text, token.offset, token.rank
        (' Paris', 0, 1)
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
