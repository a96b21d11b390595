"""How much work a chat template may do."""

from __future__ import annotations

import time
from collections.abc import Collection, ItemsView, KeysView, Mapping, Sequence, ValuesView
from typing import Any

from nbkit.core.errors import InputError
from nbkit.core.templates.estimates import ESTIMATES

USE_ANOTHER = "Load the model with another chat_template, or use raw."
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
_CLOCK_EVERY_S = 0.05
_LONGEST_PAUSE_S = 0.5  # a garbage collection is not the template's work
_MAX_CACHED_ITEMS = 100_000
_CONTAINERS = (dict, list, tuple, set, frozenset, KeysView, ValuesView, ItemsView)


class TemplateLimitError(InputError):
    """A template went past a limit."""


def past_limit(what: str) -> TemplateLimitError:
    return TemplateLimitError(f"The chat template {what}, which is the limit. {USE_ANOTHER}")


class Budget:
    """The time and memory for one render. Its limits scale with the messages, which are measured only if need be."""

    def __init__(self, messages: Sequence[object] = (), variables: object = None) -> None:
        self._given: tuple[Sequence[object], object] | None = messages, variables
        self._seconds, self._chars, self._total_chars = MAX_SECONDS, MAX_CHARS, MAX_TOTAL_CHARS
        self._spent_s, self._spent_chars = 0.0, 0
        self._clock, self._next_reading = time.thread_time(), time.monotonic() + _CLOCK_EVERY_S
        self._sizes: dict[int, tuple[object, int]] = {}
        self._cached_items = 0

    def tick(self) -> None:
        """Check the CPU time that has been used."""
        if time.monotonic() > self._next_reading:
            clock = time.thread_time()
            self._spent_s += min(clock - self._clock, _LONGEST_PAUSE_S)
            self._clock, self._next_reading = clock, time.monotonic() + _CLOCK_EVERY_S
            if self._spent_s > self._seconds:
                self._scale_limits()
            if self._spent_s > self._seconds:
                raise past_limit(f"ran for {self._seconds:.0f} s")

    def check_size(self, size: float) -> None:
        """Call before a value of this size is made."""
        if size > self._chars:
            self._scale_limits()
            if size > self._chars:
                raise past_limit(f"makes a value of over {self._chars:,} characters")

    def spend(self, size: int) -> None:
        self._spent_chars += size
        if self._spent_chars > self._total_chars:
            self._scale_limits()
            if self._spent_chars > self._total_chars:
                raise past_limit(f"makes over {self._total_chars:,} characters in all")

    def charge(self, value: Any) -> Any:
        """Count a new value. Since each is bounded, only operations that multiply sizes need checking beforehand."""
        if isinstance(value, (str, bytes)):
            self.check_size(len(value))
            self.spend(len(value))
        elif isinstance(value, int):
            require_bits(value.bit_length())
        elif isinstance(value, _CONTAINERS):
            self.check_size(self.size(value))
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
        self._cached_items += _ITEM_CHARS + len(parts)
        if self._cached_items > _MAX_CACHED_ITEMS:
            self._sizes.clear()
            self._cached_items = 0
        self._sizes[id(value)] = value, size  # it is kept, so that no other gets its id
        return size

    def check_call(self, name: str, subject: Any, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        """Call before the filter or method of this name is applied to `subject`."""
        if estimate := ESTIMATES.get(name):
            given = [*args, *(options[key] for key in sorted(options, reverse=True))]  # `old` before `new`
            self.check_size(estimate(subject, given, self.size))

    def _scale_limits(self) -> None:
        if given := self._given:
            self._given = None
            count, size = len(given[0]), min(self.size(given), _MAX_GIVEN_CHARS)
            self._seconds += size / _CHARS_PER_SECOND + count**2 / _PAIRS_PER_SECOND
            self._chars += _GROWTH * size
            self._total_chars += _GROWTH * size * (count + _GROWTH)


def require_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise past_limit(f"makes a number of over {_MAX_BITS:,} bits")
