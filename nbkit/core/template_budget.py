"""How much work a chat template may do."""

from __future__ import annotations

import time
from collections.abc import Collection, ItemsView, KeysView, Mapping, Sequence, ValuesView
from typing import Any

from nbkit.core.errors import InputError
from nbkit.core.template_estimates import ESTIMATES

MAX_SOURCE_CHARS = 500_000
MAX_SECONDS = 2.0
MAX_CHARS = 4_000_000
MAX_TOTAL_CHARS = 100_000_000
_MAX_BITS = 4096
_CHARS_PER_SECOND = 4_000_000
_PAIRS_PER_SECOND = 200_000  # for each message, many templates look through the others
_GROWTH = 8  # escaping makes a text up to six times as long
_MAX_GIVEN_CHARS = 200_000_000
_ITEM_CHARS = 8
_LOOK_S = 0.05
_LONGEST_PAUSE_S = 0.5  # a garbage collection is not the template's work
_REMEMBERED_ITEMS = 100_000
_CONTAINERS = (dict, list, tuple, set, frozenset, KeysView, ValuesView, ItemsView)


class TemplateLimitError(InputError):
    """A template went past a limit."""


def past_limit(what: str) -> TemplateLimitError:
    return TemplateLimitError(
        f"The chat template {what}, which is the limit. Load the model with another chat_template, or use raw."
    )


class Budget:
    """For rendering these messages. Its limits grow with them, which are measured only once one is reached."""

    def __init__(self, messages: Sequence[object] = (), variables: object = None) -> None:
        self._given: tuple[Sequence[object], object] | None = messages, variables
        self._seconds, self._chars, self._total_chars = MAX_SECONDS, MAX_CHARS, MAX_TOTAL_CHARS
        self._spent_s, self._made = 0.0, 0
        self._clock, self._look_at = time.thread_time(), time.monotonic() + _LOOK_S
        self._sizes: dict[int, tuple[object, int]] = {}
        self._remembered = 0

    def tick(self) -> None:
        if time.monotonic() > self._look_at:
            clock = time.thread_time()
            self._spent_s += min(clock - self._clock, _LONGEST_PAUSE_S)
            self._clock, self._look_at = clock, time.monotonic() + _LOOK_S
            if self._spent_s > self._seconds:
                self._widen()
            if self._spent_s > self._seconds:
                raise past_limit(f"ran for {self._seconds:.0f} s")

    def allow(self, size: float) -> None:
        """Before a value of this size is made."""
        if size > self._chars:
            self._widen()
            if size > self._chars:
                raise past_limit(f"makes a value of over {self._chars:,} characters")

    def spend(self, size: int) -> None:
        self._made += size
        if self._made > self._total_chars:
            self._widen()
            if self._made > self._total_chars:
                raise past_limit(f"makes over {self._total_chars:,} characters in all")

    def made(self, value: Any) -> Any:
        """No value is too large to print, so only the operations that multiply sizes need checking beforehand."""
        if isinstance(value, (str, bytes)):
            self.allow(len(value))
            self.spend(len(value))
        elif isinstance(value, int):
            require_bits(value.bit_length())
        elif isinstance(value, _CONTAINERS):
            self.allow(self.size(value))
            self.spend(_ITEM_CHARS * len(value))
        return value

    def size(self, value: Any) -> int:
        """About its length as text. A part that it holds twice counts twice."""
        if isinstance(value, (str, bytes)):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if known := self._sizes.get(id(value)):
            return known[1]
        if not isinstance(value, _CONTAINERS):
            return _ITEM_CHARS
        self.tick()
        parts: Collection[object] = [*value, *value.values()] if isinstance(value, dict) else value
        size = _ITEM_CHARS * (1 + len(parts)) + sum(map(self.size, parts))
        self._remembered += _ITEM_CHARS + len(parts)
        if self._remembered > _REMEMBERED_ITEMS:
            self._sizes.clear()
            self._remembered = 0
        self._sizes[id(value)] = value, size  # it is kept, so that no other gets its id
        return size

    def foresee(self, name: str, subject: Any, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        """Before the filter or method of this name is applied to `subject`."""
        if estimate := ESTIMATES.get(name):
            given = [*args, *(options[key] for key in sorted(options, reverse=True))]  # old, and then new
            self.allow(estimate(subject, given, self.size))

    def _widen(self) -> None:
        if given := self._given:
            self._given = None
            count, size = len(given[0]), min(self.size(given), _MAX_GIVEN_CHARS)
            self._seconds += size / _CHARS_PER_SECOND + count**2 / _PAIRS_PER_SECOND
            self._chars += _GROWTH * size
            self._total_chars += _GROWTH * size * (count + _GROWTH)


def require_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise past_limit(f"makes a number of over {_MAX_BITS:,} bits")
