"""Which of several answers to one prompt are the same, and which is the commonest."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from nbkit.core import checks
from nbkit.core.calls.tool_call import ToolCall
from nbkit.core.config import GenerationConfig
from nbkit.core.matching import numbers, words
from nbkit.core.messages import is_from
from nbkit.core.tokens import StopReason
from nbkit.results.generation import Generation

CUT_OFF = (StopReason.LENGTH, StopReason.CONTEXT)
_FINISHED = (StopReason.EOS, StopReason.STOP_SEQUENCE)


class Vote(NamedTuple):
    """`groups` hold positions, in order. The largest is first, and on a tie the one that was drawn first."""

    groups: list[list[int]]

    @property
    def voters(self) -> int:
        return sum(map(len, self.groups))

    @property
    def winner(self) -> int | None:
        """The position of the first answer of the largest group."""
        return self.groups[0][0] if self.groups else None

    @property
    def agreement(self) -> float | None:
        return len(self.groups[0]) / self.voters if self.groups else None


def vote(keys: Sequence[object]) -> Vote:
    """Group equal keys, which may be lists and dicts too. `None`, NaN and pandas' missing values do not vote."""
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        if not _is_missing(key):
            groups.setdefault(_frozen(key), []).append(position)
    return Vote(sorted(groups.values(), key=len, reverse=True))


def ending(answer: Generation) -> StopReason | None:
    """Why it ended; or `None` if it has nothing to compare, being all thought or short of its constraint."""
    return None if answer.incomplete else answer.stop_reason


def voters(endings: Sequence[StopReason | None]) -> list[bool]:
    """Finished answers vote. Only if there is none, as with a base model, do those that were cut off."""
    counted = _FINISHED if any(each in _FINISHED for each in endings) else CUT_OFF
    return [each in counted for each in endings]


def answer_keys(texts: Sequence[str | None], config: GenerationConfig) -> list[object]:
    """A key for each text that is not `None`. Keys are equal where `exact_match` finds the texts the same.

    That would take `[1,200]` for 1200 and the choice `a` for `A`, so JSON is compared by value and choices as they are.
    """
    if config.choices:
        return list(texts)
    if config.schema is not None:
        return [None if text is None else json_key(text) for text in texts]
    plain = [None if text is None else words.normalized(text) for text in texts]
    amounts = [None if text is None else numbers.amount(text) for text in plain]
    # 5 matches both $5 and €5, which differ. It joins the first of them.
    currency = {each.value: each.unit for each in reversed(amounts) if each and each.unit not in ("", "%")}
    return [
        (amount.value, amount.unit or currency.get(amount.value)) if amount else text
        for text, amount in zip(plain, amounts, strict=True)
    ]


def said(answer: Generation) -> str:
    """Its answer; or its tool calls, as in `weather(city="Oslo")`, if it made any."""
    return "\n".join(call.text if call.problem else str(call) for call in answer.tool_calls) or answer.answer


def calls_key(calls: Sequence[ToolCall]) -> object:
    """Equal for the same calls in the same order. A broken call is known by its text."""
    return "calls", [call.text if call.problem else (call.name, call.arguments) for call in calls]


def json_key(text: str) -> object:
    """Equal for equal values, whatever their spacing, order of keys and spelling of numbers."""
    try:
        return "json", _frozen(json.loads(text, parse_float=Decimal, parse_int=Decimal))
    except (ValueError, ArithmeticError, RecursionError):  # a server may not have held to the schema
        return text


def _is_missing(key: object) -> bool:
    if isinstance(key, (float, np.floating)):
        return bool(np.isnan(key))
    return key is None or is_from(key, "pandas", "NAType", "NaTType")


def _frozen(key: object) -> Hashable:
    if isinstance(key, (np.ndarray, np.generic)):
        key = key.tolist()
    if hasattr(key, "model_dump"):
        key = key.model_dump()
    if isinstance(key, bool):
        return bool, key  # which Python finds equal to 1 or 0
    if isinstance(key, Mapping):
        return dict, frozenset((name, _frozen(value)) for name, value in key.items())
    if isinstance(key, (list, tuple)):
        return tuple(map(_frozen, key))
    if isinstance(key, set):
        return frozenset(key)
    # No two matches, methods or iterators are equal, so each would silently be a group of its own.
    if not isinstance(key, Hashable) or isinstance(key, (re.Match, Iterator)) or inspect.isroutine(key):
        checks.refuse("What key returns", "a text, a number, or a list or dict of them", key)
    return key
