"""How a model's reply divides into a thought and an answer."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

TAG = re.compile(r"<[^<>\s]{1,60}>|\[[A-Z/_ ]{2,40}\]|◁[^◁▷\s]{1,40}▷")
_UNIT = re.compile(rf"{TAG.pattern}|\w+|\s|.")
_THOUGHT_NAME = re.compile("think|thought|reasoning", re.IGNORECASE)
_BARE_THINK = re.compile(r"[<◁](?:\w{1,20}:)?think[>▷]|\[THINK\]")
_UNFINISHED_TAG = re.compile(r"(?:[<\[◁][\w:]{0,26})?")
_MOST_BLANKS = 8  # before a thought's opening
_ATTRIBUTES = 40  # characters that may follow a channel's name, as in `final <|constrain|>json`
_TAIL = 400


class Split(NamedTuple):
    """Slices of a reply. `answer` is `None` until it begins, and while not `settled`, more text may move its start."""

    thought: slice | None
    answer: slice | None
    settled: bool = True


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """A reply is `opening`, a thought, `closing` and `gap`, or else just `lead`; then the answer, and `ending`.

    With no `closing`, nothing is known of the model, and only the usual ways to open a thought are recognised.
    """

    opening: str = ""
    closing: str = ""
    gap: str = ""
    lead: str = ""
    ending: str = ""
    begins: str | None = None
    """Where the prompt ends, if it has decided that: in the "thought", in the "gap" after it, or at the "answer"."""

    def __post_init__(self) -> None:
        markers = (self.opening, self.closing, self.gap, self.lead, self.ending)
        if self.begins not in (None, "thought", "gap", "answer") or not all(isinstance(each, str) for each in markers):
            raise ValueError("a reply's format is not one that nbkit writes")

    def after(self, prompt: str) -> ReplyFormat:
        """The format of what follows `prompt`, which may have opened or closed a thought."""
        if any(marker.strip() and ends_with(prompt, marker) for marker in (self.closing, self.lead)):
            return replace(self, begins="gap")
        if self.closing and ends_with(prompt, self.opening):
            return replace(self, begins="thought")
        tag = "".join(units(prompt.rstrip()[-_TAIL:])[-1:])
        other = tagged(tag) if self.closing or _BARE_THINK.fullmatch(tag) else None
        return replace(other, begins="thought") if other else self

    def of(self, text: str) -> ReplyFormat:
        """The format that a reply is in: this one, unless it opens a thought in another of the usual ways."""
        if self.begins == "thought" or _match(self.opening, text) or _match(self.lead, text):
            return self
        if found := _BARE_THINK.match(text.lstrip()):
            return tagged(found[0]) or self
        return _CHANNELS if _match(_CHANNELS.opening, text) or _match(_CHANNELS.lead, text) else self

    def split(self, text: str) -> Split:
        if (other := self.of(text)) is not self:
            return other.split(text)
        if opened := _match(self.opening, text):
            return self._from_thought(text, opened.end())
        if self.begins == "thought":
            return self._from_thought(text, 0)
        if led := _match(self.lead, text):
            return self._after_marker(text, None, led.end(), "")
        if channel := self._other_channel(text):
            return self._from_thought(text, channel.end())
        start = text.lstrip()
        open_ended = _UNFINISHED_TAG.fullmatch(start) or any(
            _may_become(marker, start) for marker in (self.opening, self.lead, _CHANNELS.opening)
        )
        if self.begins == "gap":
            split = self._after_marker(text, None, 0, self.gap)
            return split._replace(settled=split.settled and not open_ended)
        return Split(None, self._answer(text, 0), not open_ended or len(text) - len(start) > _MOST_BLANKS)

    def holds_thought(self, text: str) -> bool:
        """Whether a text is a whole reply, with its own markers, and not just an answer."""
        answer = self.split(text).answer
        return self.begins != "thought" if answer is None else answer.start > 0

    def left_for_another_channel(self, thought: str) -> bool:
        """Whether a thought that never came to an answer went on to another message, such as a tool call."""
        first, *more = TAG.findall(self.closing) or [""]
        return bool(more) and first in thought

    def closes_in(self, tail: str) -> re.Match[str] | None:
        return pattern(self.closing).search(tail) if self.closing else None

    def names_closing(self, stop: str) -> bool:
        """Whether a stop is meant to end the reply where the thought does."""
        return any(tag in stop for tag in TAG.findall(self.closing or THINK_TAGS.closing))

    def _other_channel(self, text: str) -> re.Match[str] | None:
        """Where a thought and an answer begin with the same tag, any channel but the answer's counts as thought."""
        shared = units(self.opening.strip())[:1]
        if shared != units(self.lead.strip())[:1] or pattern(self.closing).search(self.lead):
            return None
        return _match("".join(shared), text)

    def _from_thought(self, text: str, start: int) -> Split:
        if not (closed := pattern(self.closing).search(text, start)):
            return Split(slice(start, len(text)), None, settled=False)
        return self._after_marker(text, slice(start, closed.start()), closed.end(), self.gap)

    def _after_marker(self, text: str, thought: slice | None, start: int, gap: str) -> Split:
        wrapped = _match(gap, text, start)
        rest = text[wrapped.end() if wrapped else start :].lstrip()
        settled = bool(rest) and bool(wrapped or not _may_become(gap, rest))
        return Split(thought, self._answer(text, len(text) - len(rest)), settled)

    def _answer(self, text: str, start: int) -> slice:
        """The last of `ending` is the end token, so a reply holds only some of it."""
        parts = units(self.ending.strip())
        for marker in ("".join(parts[:count]) for count in range(len(parts), 0, -1)):
            if found := _at_end(marker).search(text, max(start, len(text) - _TAIL)):
                return slice(start, found.start())
        return slice(start, len(text))


THINK_TAGS = ReplyFormat(opening="<think>", closing="</think>")
_CHANNELS = ReplyFormat(
    opening="<|channel|>analysis<|message|>",
    closing="<|end|><|start|>assistant<|channel|>final<|message|>",
    lead="<|channel|>final<|message|>",
)


def tagged(tag: str) -> ReplyFormat | None:
    """The format that a tag opens, if its name says that it opens a thought."""
    if not (TAG.fullmatch(tag) and _THOUGHT_NAME.search(tag)) or re.search("/|(?<![a-z])end", tag, re.IGNORECASE):
        return None
    return ReplyFormat(opening=tag, closing=closing_tag(tag))


def closing_tag(tag: str) -> str:
    for start, end in (("START", "END"), ("BEGIN", "END"), ("start", "end"), ("begin", "end")):
        if start in tag:
            return tag.replace(start, end, 1)
    return re.sub(r"^.\|?", r"\g<0>/", tag)


def units(text: str) -> list[str]:
    """Tags, words and single characters, which join to the text."""
    return _UNIT.findall(text)


def ends_with(text: str, marker: str) -> bool:
    return _at_end(marker).search(text.rstrip()[-_TAIL:]) is not None


@lru_cache(maxsize=256)
def pattern(marker: str) -> re.Pattern[str]:
    """Finds a marker however it is spaced."""
    parts = [unit for unit in units(marker) if not unit.isspace()]
    escaped = list(map(re.escape, parts))
    if _names_channel(parts):
        escaped[-2] += rf"[^\n]{{0,{_ATTRIBUTES}}}?"
    return re.compile(r"\s*".join(escaped))


def _names_channel(parts: list[str]) -> bool:
    return len(parts) > 2 and parts[-2].isalpha() and TAG.fullmatch(parts[-1]) is not None


def _at_end(marker: str) -> re.Pattern[str]:
    return re.compile(r"\s*".join(["", *(re.escape(unit) for unit in units(marker) if not unit.isspace()), "$"]))


def _match(marker: str, text: str, start: int = 0) -> re.Match[str] | None:
    return re.compile(rf"\s*{pattern(marker).pattern}").match(text, start) if marker.strip() else None


def _may_become(marker: str, text: str) -> bool:
    parts, seen = [unit for unit in units(marker) if not unit.isspace()], "".join(text[:_TAIL].split())
    head = "".join(parts[:-1])
    in_attributes = _names_channel(parts) and seen.startswith(head) and len(seen) < len(head + parts[-1]) + _ATTRIBUTES
    return in_attributes or "".join(parts).startswith(seen)
