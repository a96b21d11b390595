"""How a family of models writes tool calls, as plain data."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

NAME, ID, ANY = "{name}", "{id}", "{any}"
"""They stand in a marker for the tool's name, the call's id, and a little text of no account, such as a count."""
PLACEHOLDER = re.compile(r"(\{(?:name|id|any)\})")
TYPES = ("string", "number", "boolean", "null", "array", "object")
_STYLES = ("json", "object", "tags", "quoted", "python")
_PATTERNS = {NAME: r"([\w.-]{1,128})", ID: r"(?P<id>[\w-]{1,128})", ANY: r"[^\n{]{0,80}?"}
_UNIT = re.compile(rf"{PLACEHOLDER.pattern}|<[^<>\s{{]+>|\w+|\S")


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are `opening`, one or more with `separator` between, and `closing`. Each is a head, a body and `tail`.

    | `style`  | The body                                                                    |
    |----------|-----------------------------------------------------------------------------|
    | `json`   | `{"city": "Oslo"}`                                                          |
    | `object` | `{"name": "weather", "arguments": {"city": "Oslo"}}`                        |
    | `tags`   | for each argument `before_key`, `city`, one of `assigns`, `Oslo`, `after_value` |
    | `quoted` | `{city:Oslo}`, with `quote` on both sides of a string                       |
    | `python` | `(city="Oslo")`                                                             |
    """

    style: str
    opening: str = ""
    heads: tuple[str, ...] = ("",)
    """The template's own comes first. Those with `ANY` are read, but never written."""
    tail: str = ""
    separator: str = ""
    closing: str = ""
    ending: str = ""
    """What ends any turn."""
    stops: tuple[str, ...] = ()
    """Tokens that end only a turn with calls."""
    starts: tuple[str, ...] = ()
    """The least text that shows that calls have begun."""
    replaces: str = ""
    """Where calls are not part of the answer: the marker of an answer, which they come in place of."""
    after_thought: str = ""
    """What then ends a thought."""
    before_arguments: str = ""
    """An `object` up to its arguments."""
    name_key: str = ""
    arguments_key: str = ""
    before_key: str = ""
    assigns: tuple[str, ...] = ()
    """One for each of `TYPES`."""
    after_value: str = ""
    between: str = ""
    quote: str = ""
    sorts_keys: bool = False

    def __post_init__(self) -> None:
        texts = [text for value in vars(self).values() for text in (value if isinstance(value, tuple) else [value])]
        tagged = len(self.assigns) == len(TYPES) and self.after_value.strip()
        needed = {"tags": tagged, "quoted": self.quote}.get(self.style, True)
        whole = self.style in _STYLES and self.heads and needed
        if not (whole and all(isinstance(text, (str, bool)) for text in texts) and all(map(str.strip, self.starts))):
            raise ValueError("the format of its calls is not one that nbkit writes")

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> CallFormat:
        listed = {each.name for each in fields(cls) if isinstance(each.default, tuple)}
        return cls(**{**stored, **{name: tuple(stored[name]) for name in listed & stored.keys()}})

    @property
    def markers(self) -> tuple[str, ...]:
        """Each stretch of fixed text that calls may have."""
        around = (self.opening, *self.heads, self.tail, self.separator, self.closing, *self.stops, self.after_thought)
        inside = (self.before_key, *self.assigns, self.after_value, self.quote)
        return tuple(dict.fromkeys(part for each in around + inside for part in PLACEHOLDER.split(each)[::2] if part))

    def around_json(self, name: str, id: str) -> tuple[str, str] | None:
        """The text before and after the arguments of a lone call, if those are JSON."""
        if self.style not in ("json", "object"):
            return None
        before = (self.opening + self.heads[0] + self.before_arguments).replace(ID, id).replace(NAME, name)
        return before, ("}" if self.style == "object" else "") + self.tail.replace(ID, id) + self.closing

    def find(self, text: str, at: int = 0) -> int | None:
        """Where the next calls begin. A start that prose may have too counts only at `at`, or after a thought."""
        places = []
        for start in self.starts:
            found = marker_pattern(start).search(text, at) if _is_distinct(start) else match(start, text, at)
            if found is None and self.after_thought:
                after = marker_pattern(self.after_thought + start).search(text, at)
                found = after and match(self.after_thought, text, after.start())
                places += [skip_space(text, found.end())] if found else []
            elif found:
                places.append(found.start())
        return min(places, default=None)


def marker_units(marker: str) -> list[str]:
    return [found[0] for found in _UNIT.finditer(marker)]


@lru_cache(maxsize=512)
def marker_pattern(marker: str) -> re.Pattern[str]:
    """A regex that finds a marker with any white space between its units. Each name is a group."""
    return re.compile(r"\s*".join(_PATTERNS.get(unit) or re.escape(unit) for unit in marker_units(marker)))


def match(marker: str, text: str, at: int) -> re.Match[str] | None:
    """The marker, if it is next but for white space."""
    return marker_pattern(marker).match(text, skip_space(text, at) if marker.strip() else at)


def skip_space(text: str, at: int) -> int:
    while at < len(text) and text[at].isspace():
        at += 1
    return at


def _is_distinct(start: str) -> bool:
    return "<" in start or re.search(r"\[[A-Z_]+\]", start) is not None
