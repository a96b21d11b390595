"""How a model's reply divides into a thought and an answer."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from nbkit.core.call_format import CallFormat

TAG = re.compile(r"<[^<>\s]{1,60}>|\[[A-Z/_ ]{2,40}\]|◁[^◁▷\s]{1,40}▷")
_UNIT = re.compile(rf"{TAG.pattern}|\w+|\s|.")
_THOUGHT_NAME = re.compile("think|thought|reasoning", re.IGNORECASE)
_BARE_THINK = re.compile(r"[<◁](?:\w{1,20}:)?think[>▷]|\[THINK\]")
_UNFINISHED_TAG = re.compile(r"(?:[<\[◁][\w:]{0,26})?")
_MAX_LEADING_SPACES = 8  # before a thought's opening
_ATTRIBUTE_CHARS = 40  # characters that may follow a channel's name, as in `final <|constrain|>json`
TAIL_CHARS = 400  # characters at the end of a text that are searched for a marker


class Split(NamedTuple):
    """Slices of a reply. `answer` is `None` until it begins, and while not `settled`, more text may move its start."""

    thought: slice | None
    answer: slice | None
    settled: bool = True


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """The markers that divide a model's reply into a thought and an answer.

    A reply is `opening`, a thought, `closing` and `gap`, or else just `lead`; then the answer, and `ending`.
    With no `closing`, nothing is known of the model, and only the usual markers, such as `<think>`, are recognised.

    Attributes:
        opening: The text before the thought.
        closing: The text that ends the thought.
        gap: The text between `closing` and the answer.
        lead: The text before the answer, in a reply that has no thought.
        ending: The text after the answer.
        begins: Where the reply begins, if the prompt has decided that: in the `"thought"`, in the `"gap"` after it,
            or at the `"answer"`.
        calls: How tool calls are written, if the model was given tools. They count as part of the answer.

    Examples:
        >>> ideas = nbkit.plugin.ReplyFormat(opening="<idea>", closing="</idea>")
        >>> reply = "<idea>Two and two.</idea> Four."
        >>> reply[ideas.split(reply).answer]
        'Four.'
    """

    opening: str = ""
    closing: str = ""
    gap: str = ""
    lead: str = ""
    ending: str = ""
    begins: str | None = None
    calls: CallFormat | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.calls, (CallFormat, type(None))):  # as it is stored
            object.__setattr__(self, "calls", CallFormat.from_json(self.calls))
        markers = (self.opening, self.closing, self.gap, self.lead, self.ending)
        if self.begins not in (None, "thought", "gap", "answer") or not all(isinstance(each, str) for each in markers):
            raise ValueError("a reply's format is not one that nbkit writes")

    def split(self, text: str) -> Split:
        """Find the thought and the answer in a reply, which may be unfinished.

        Args:
            text: The reply so far.

        Returns:
            `thought` and `answer`, each a slice of `text` or `None`, and `settled`, which is false while more text
                could still move the start of the answer.

        Examples:
            >>> ideas = nbkit.plugin.ReplyFormat(opening="<idea>", closing="</idea>")
            >>> ideas.split("<idea>Two and")
            Split(thought=slice(6, 13, None), answer=None, settled=False)
        """
        if (other := detect_format(self, text)) is not self:
            return other.split(text)
        split = self._split(text)
        # Where no marker opens a thought, all that comes before the answer's marker would count as one.
        apart = self.calls and (self.calls.replaces or (self.closing and not self.opening and split.answer is None))
        return self._split_at_calls(text, split, self.calls) if apart and self.calls else split

    def _split_at_calls(self, text: str, split: Split, calls: CallFormat) -> Split:
        """Calls end a thought, and begin the answer, without the usual markers."""
        led = _match(self.lead.rstrip().removesuffix(calls.replaces), text)
        if (start := calls.find(text, first := led.end() if led else 0)) is None:
            return split
        if split.answer and split.answer.start < start and (split.thought or _match(self.lead, text)):
            return split
        if split.thought is None or not text[first:start].strip():
            return Split(None, slice(start, len(text)))
        closed = _at_end(calls.after_thought).search(text, max(0, start - TAIL_CHARS), len(text[:start].rstrip()))
        return Split(slice(split.thought.start, closed.start()), slice(start, len(text))) if closed else split

    def _split(self, text: str) -> Split:
        if opened := _match(self.opening, text):
            return self._from_thought(text, opened.end())
        if self.begins == "thought":
            return self._from_thought(text, 0)
        if led := _match(self.lead, text):
            return self._after_marker(text, None, led.end(), "")
        if not (self.calls and self.begins == "answer") and (channel := self._other_channel(text)):
            return self._from_thought(text, channel.end())
        start = text.lstrip()
        open_ended = _UNFINISHED_TAG.fullmatch(start) or any(
            _may_become(marker, start) for marker in (self.opening, self.lead, _CHANNELS.opening)
        )
        if self.begins == "gap":
            split = self._after_marker(text, None, 0, self.gap)
            return split._replace(settled=split.settled and not open_ended)
        return Split(
            None,
            without_ending(self, text, 0, len(text)),
            not open_ended or len(text) - len(start) > _MAX_LEADING_SPACES,
        )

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
        return Split(thought, without_ending(self, text, len(text) - len(rest), len(text)), settled)


THINK_TAGS = ReplyFormat(opening="<think>", closing="</think>")
_CHANNELS = ReplyFormat(
    opening="<|channel|>analysis<|message|>",
    closing="<|end|><|start|>assistant<|channel|>final<|message|>",
    lead="<|channel|>final<|message|>",
)


def without_ending(known: ReplyFormat, text: str, start: int, end: int) -> slice:
    """`ending` finishes with the end token, which is not in the text, so any prefix of it is cut off."""
    parts = units(known.ending.strip())
    for marker in ("".join(parts[:count]) for count in range(len(parts), 0, -1)):
        if found := _at_end(marker).search(text, max(start, end - TAIL_CHARS), end):
            return slice(start, found.start())
    return slice(start, end)


def before_calls(known: ReplyFormat) -> ReplyFormat:
    """The markers of a reply that can only be a call."""
    calls = known.calls
    return replace(known, closing=calls.after_thought, gap="", lead="") if calls and calls.after_thought else known


def format_after(known: ReplyFormat, prompt: str) -> ReplyFormat:
    """The format of the reply to `prompt`, which may have opened or closed a thought."""
    if any(marker.strip() and ends_with(prompt, marker) for marker in (known.closing, known.lead)):
        return replace(known, begins="gap")
    if known.closing and ends_with(prompt, known.opening):
        return replace(known, begins="thought")
    tag = "".join(units(prompt.rstrip()[-TAIL_CHARS:])[-1:])
    other = tagged(tag) if known.closing or _BARE_THINK.fullmatch(tag) else None
    return replace(other, begins="thought") if other else known


def detect_format(known: ReplyFormat, reply: str) -> ReplyFormat:
    """The format that a reply is in: `known`, unless it opens a thought with another of the usual markers."""
    if known.begins == "thought" or _match(known.opening, reply) or _match(known.lead, reply):
        return known
    if found := _BARE_THINK.match(reply.lstrip()):
        other = tagged(found[0])
    else:
        other = _CHANNELS if _match(_CHANNELS.opening, reply) or _match(_CHANNELS.lead, reply) else None
    return replace(other, calls=known.calls) if other else known


def holds_thought(known: ReplyFormat, text: str) -> bool:
    """Whether a text is a whole reply, with its own markers, and not just an answer."""
    answer = known.split(text).answer
    return known.begins != "thought" if answer is None else answer.start > 0


def left_for_another_channel(known: ReplyFormat, thought: str) -> bool:
    """Whether a thought that never came to an answer went on to another message, such as a tool call."""
    first, *more = TAG.findall(known.closing) or [""]
    return bool(more) and first in thought


def find_closing(known: ReplyFormat, text: str) -> re.Match[str] | None:
    """The first marker in `text` that ends a thought."""
    return pattern(known.closing).search(text) if known.closing else None


def has_closing_tag(known: ReplyFormat, text: str) -> bool:
    """Whether a text, such as a stop sequence, has one of the tags that end a thought."""
    return any(tag in text for tag in TAG.findall(known.closing or THINK_TAGS.closing))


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
    return _at_end(marker).search(text.rstrip()[-TAIL_CHARS:]) is not None


@lru_cache(maxsize=256)
def pattern(marker: str) -> re.Pattern[str]:
    """A regex that finds a marker with any white space between its units."""
    parts = _visible_units(marker)
    escaped = list(map(re.escape, parts))
    if _names_channel(parts):
        escaped[-2] += rf"[^\n]{{0,{_ATTRIBUTE_CHARS}}}?"
    return re.compile(r"\s*".join(escaped))


def _visible_units(marker: str) -> list[str]:
    return [unit for unit in units(marker) if not unit.isspace()]


def _names_channel(parts: list[str]) -> bool:
    return len(parts) > 2 and parts[-2].isalpha() and TAG.fullmatch(parts[-1]) is not None


def _at_end(marker: str) -> re.Pattern[str]:
    return re.compile(r"\s*".join(["", *map(re.escape, _visible_units(marker)), "$"]))


def _match(marker: str, text: str, start: int = 0) -> re.Match[str] | None:
    return re.compile(rf"\s*{pattern(marker).pattern}").match(text, start) if marker.strip() else None


def _may_become(marker: str, text: str) -> bool:
    """Whether `text` is the start of `marker`."""
    parts, seen = _visible_units(marker), "".join(text[:TAIL_CHARS].split())
    head, whole = "".join(parts[:-1]), "".join(parts)
    in_attributes = _names_channel(parts) and seen.startswith(head) and len(seen) < len(whole) + _ATTRIBUTE_CHARS
    return in_attributes or whole.startswith(seen)
