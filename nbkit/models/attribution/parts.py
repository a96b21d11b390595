"""A prompt cut into parts, and put together again without some of them."""

from __future__ import annotations

import json
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice, pairwise
from typing import Any, NamedTuple

from nbkit.core import checks
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.filled import Span, joined, sliced, spans_of
from nbkit.core.messages import Message, Part, Prompt, as_messages, as_parts, text_of
from nbkit.core.options import derive
from nbkit.core.segments import SPLITTERS
from nbkit.decoding.control_tokens import TURN
from nbkit.results.attribution import Segment

MAX_PARTS = 500


class _Item(NamedTuple):
    """A text, an image or a sound of one message. A tool's result that is a dict has the kind "data"."""

    message: int
    kind: str
    text: str
    value: Any


class _Place(NamedTuple):
    item: int
    start: int
    end: int


def checked_parts(parts: object) -> str | list[str]:
    if isinstance(parts, str):
        if (unit := parts.lower().removesuffix("s") + "s") not in SPLITTERS:
            hint = did_you_mean(parts, SPLITTERS) or " For one piece of the prompt, pass a list that holds it."
            raise InputError(f"parts must be {', '.join(SPLITTERS)} or a list, not {reprlib.repr(parts)}.{hint}")
        return unit
    if not isinstance(parts, Iterable) or isinstance(parts, (Mapping, bytes)) or hasattr(parts, "columns"):
        checks.refuse("parts", f"{', '.join(SPLITTERS)} or a list of pieces of the prompt", parts)
    pieces = list(islice(parts, MAX_PARTS + 1))
    if len(pieces) > MAX_PARTS:
        raise InputError(f"parts has over {MAX_PARTS} pieces, which is the limit. List fewer.")
    if not pieces or not all(isinstance(piece, str) and piece for piece in pieces):
        checks.refuse("parts", 'a list of texts from the prompt, none of them empty; an image is "[image 1]"', pieces)
    return list(map(str, pieces))


class SplitPrompt:
    """A checked prompt and its system message, cut as `checked_parts` says.

    Attributes:
        config: The options without `system`, which is among the messages here.
        parts: The text of each part, or a label such as "[image 1]".
    """

    def __init__(self, prompt: str | list[Message], config: GenerationConfig, parts: str | list[str]) -> None:
        self._messages, self.config = as_messages(prompt, config.system), derive(config, system=None)
        self._items = list(_items(self._messages))
        self._places = self._split(parts) if isinstance(parts, str) else self._find(parts)
        self.parts = [self._items[item].text[start:end] for item, start, end in self._places]
        self._by_item: list[list[tuple[int, int, int]]] = [[] for _ in self._items]
        for (item, start, end), part in sorted((place, part) for part, place in enumerate(self._places)):
            self._by_item[item].append((start, end, part))

    def in_order(self) -> list[int]:
        """The parts' numbers, as they follow each other in the prompt."""
        return [part for places in self._by_item for *_, part in places]

    def without(self, removed: Collection[int], filler: str = "") -> Prompt:
        """An earlier turn of the assistant's that would be left empty has `filler`."""
        contents: list[list[Part]] = [[] for _ in self._messages]
        for item, places in zip(self._items, self._by_item, strict=True):
            cuts = [(start, end) for start, end, part in places if part in removed]
            if item.kind == "text":
                kept = joined(sliced(item.text, start, end) for start, end in _outside(cuts, len(item.text)))
                contents[item.message] += as_parts(kept or None)
            elif not cuts:
                contents[item.message].append({"type": item.kind, item.kind: item.value})
        messages = list(map(_with_content, self._messages, contents))
        for message, before in zip(messages[:-1], self._messages, strict=False):
            if message["role"] == "assistant" and before["content"] and not message["content"]:
                message["content"] = filler
        first, *others = messages
        plain = not others and first.keys() == {"role", "content"} and first["role"] == "user"
        return first["content"] if plain and isinstance(first["content"], str) else messages

    def segments(self) -> list[Segment]:
        """The whole prompt, in order."""
        found = []
        for item, places in zip(self._items, self._by_item, strict=True):
            between = _outside([(start, end) for start, end, _ in places], len(item.text))
            role, kind = self._messages[item.message]["role"], "text" if item.kind == "data" else item.kind
            stretches = [*places, *((start, end, None) for start, end in between if start < end)]
            for start, end, part in sorted(stretches, key=lambda each: each[0]):
                found.append(Segment(item.message, role, kind, item.text[start:end], part))
        return found

    def _split(self, unit: str) -> list[_Place]:
        places = []
        for number, item in enumerate(self._items):
            if item.kind != "text":
                places.append(_Place(number, 0, len(item.text)))
                continue
            for start, end in _outside(self._control_tokens(item), len(item.text)):
                places += [_Place(number, start + a, start + b) for a, b in SPLITTERS[unit](item.text[start:end])]
        if not places:
            raise InputError(
                "The prompt has only whitespace and control tokens, so it has no parts. Give it some text."
            )
        if len(places) > MAX_PARTS:
            larger = "sentences, paragraphs" if unit == "words" else "paragraphs"
            cure = "List" if unit == "paragraphs" else f"Use {larger}, or list"
            raise InputError(
                f"The prompt has {len(places):,} {unit}, and the limit is {MAX_PARTS} parts, since each takes two "
                f"runs. {cure} the pieces that you suspect."
            )
        return places

    def _control_tokens(self, item: _Item) -> list[Span]:
        """Those that stand in for a template in a raw prompt, and the tags of a thought in the assistant's turn."""
        if not (self.config.raw or self._messages[item.message]["role"] == "assistant"):
            return []
        typed = re.finditer(rf"{TURN.pattern}|</?s>|</?think>" if self.config.raw else "</?think>", item.text)
        data = spans_of(item.text)
        return [each.span() for each in typed if not any(a < each.end() and each.start() < b for a, b in data)]

    def _find(self, pieces: list[str]) -> list[_Place]:
        places = [self._only_place(piece) for piece in pieces]
        for (one, first), (other, second) in pairwise(sorted(zip(places, pieces, strict=True))):
            if one.item == other.item and other.start < one.end:
                raise InputError(
                    f"{reprlib.repr(first)} and {reprlib.repr(second)} overlap in the prompt. "
                    "List each stretch of it once."
                )
        return places

    def _only_place(self, piece: str) -> _Place:
        found = []
        for number, item in enumerate(self._items):
            first = item.text.find(piece) if item.kind == "text" or item.text == piece else -1
            starts = {first, item.text.rfind(piece)} if first >= 0 else ()
            found += [_Place(number, start, start + len(piece)) for start in starts]
        if len(found) > 1:
            raise InputError(f"{reprlib.repr(piece)} is in the prompt more than once. List more of the text around it.")
        if not found:
            raise InputError(
                f"{reprlib.repr(piece)} is not in the prompt. Copy it exactly, from within one message, and without "
                "the chat template."
            )
        return found[0]


def _items(messages: list[Message]) -> Iterator[_Item]:
    counts = Counter[str]()
    for number, message in enumerate(messages):
        if isinstance(content := message["content"], Mapping):
            yield _Item(number, "data", json.dumps(content, ensure_ascii=False), content)
            continue
        for part in as_parts(content):
            counts[kind := part["type"]] += 1
            yield _Item(number, kind, part[kind] if kind == "text" else f"[{kind} {counts[kind]}]", part[kind])


def _with_content(message: Message, parts: list[Part]) -> Message:
    """As a checked prompt has it: a string, unless it has media."""
    if message["content"] is None:
        return message
    if isinstance(message["content"], Mapping):
        return {**message, "content": message["content"] if parts else ""}
    return {**message, "content": parts if any(part["type"] != "text" for part in parts) else text_of(parts)}


def _outside(spans: list[Span], length: int) -> Iterator[Span]:
    """The stretches before, between and after these spans, which are in order."""
    return zip([0, *(end for _, end in spans)], [*(start for start, _ in spans), length], strict=True)
