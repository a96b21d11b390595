"""A prompt with `{{column}}` in it, written as one text or as chat messages."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from nbkit.core import checks, placeholders
from nbkit.core.errors import InputError
from nbkit.core.messages import Message, is_image
from nbkit.media import reading
from nbkit.media.parts import PartReader, is_part
from nbkit.media.prompts import checked_message

TemplateLike: TypeAlias = "str | Sequence[Mapping[str, Any]] | Template"
_SEVERAL = "To compare several templates, give evaluate a dict of them."


class Turn(NamedTuple):
    """The start of a chat message. `fields` has its role, and all else that is the same for every row."""

    fields: Message


class Picture(NamedTuple):
    """An image part. Its `source` is an image, a path, a URL or one placeholder."""

    source: Any


Piece: TypeAlias = str | Picture | Turn


@dataclass(frozen=True, eq=False)
class Template:
    """A text is one piece. Chat messages are a `Turn` each, followed by the pieces of its content."""

    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, given: object) -> Template:
        """Check what the caller gave. No image is opened."""
        if isinstance(given, Template):
            return given
        if not isinstance(given, (str, list, tuple)):
            checks.refuse("The template", "a string or a list of chat messages", given)
        if not (checks.text("The template", given).strip() if isinstance(given, str) else given):
            raise InputError("The template is empty. Write a prompt, with {{column}} where each row's value goes.")
        if isinstance(given, str):
            return cls((str(given),))
        if all(isinstance(each, str) for each in given):
            raise InputError(f"A list is read as chat messages: dicts with a 'role' and a 'content'. {_SEVERAL}")
        pieces = tuple(piece for number, message in enumerate(given, 1) for piece in _message(number, message))
        if not any(map(_is_user, pieces)):
            raise InputError("The template has no user message. Add {'role': 'user', 'content': ...}.")
        return cls(pieces)

    @property
    def is_chat(self) -> bool:
        return isinstance(self.pieces[0], Turn)

    @property
    def turns(self) -> list[Message]:
        """Each message without its texts and images. A text has none."""
        return [piece.fields for piece in self.pieces if isinstance(piece, Turn)]

    @property
    def texts(self) -> list[str]:
        return [piece for piece in self.pieces if isinstance(piece, str)]

    def columns(self, names: Iterable[object]) -> list[str]:
        """The name in each placeholder, in order. The table's `names` count though they are no identifiers."""
        known = [str(name) for name in names]
        typed = (piece.source if isinstance(piece, Picture) else piece for piece in self.pieces)
        split = (each for text in typed if isinstance(text, str) for each in placeholders.split(text, known))
        return [each.name for each in split if not isinstance(each, str)]

    def around(self, before: str, after: str) -> Template:
        """With these put before and after the text, or the content of the last user message."""
        span, pieces = last_user_content(self.pieces), self.pieces
        return Template((*pieces[: span.start], before, *pieces[span], after, *pieces[span.stop :]))

    def __str__(self) -> str:
        """For display. Each message begins a paragraph, with its role."""
        return "".join(map(_shown, self.pieces)).removeprefix("\n\n" * self.is_chat)


def last_user_content(pieces: Sequence[object]) -> slice:
    """Where it lies among the pieces of a template, or the parts of a prompt. Without messages, that is all of them."""
    start = max((at + 1 for at, piece in enumerate(pieces) if _is_user(piece)), default=0)
    return slice(start, next((at for at in range(start, len(pieces)) if isinstance(pieces[at], Turn)), len(pieces)))


def _is_user(piece: object) -> bool:
    return isinstance(piece, Turn) and piece.fields["role"] == "user"


def _message(number: int, message: Any) -> Iterator[Piece]:
    content = message.get("content") if isinstance(message, Mapping) else None
    if content is None or (isinstance(content, Mapping) and not is_part(content)):  # a call of a tool, or its result
        yield Turn(checked_message(number, message, PartReader()))
        return
    fields = checked_message(number, {**message, "content": ""}, PartReader())
    yield Turn({key: value for key, value in fields.items() if key != "content"})
    for part in content if isinstance(content, (list, tuple)) else [content]:
        yield _part(f"Message {number}", part)


def _part(name: str, part: Any) -> str | Picture:
    if isinstance(part, str):
        return checks.text(f"{name}'s content", part)
    if is_image(part) or isinstance(part, (os.PathLike, bytes)):
        return Picture(part)
    if not isinstance(part, Mapping):
        checks.refuse(f"{name}'s content", "a string or an image", part)
    if (kind := str(part.get("type"))) == "text":
        return checks.text(f"{name}'s content", part.get("text"))
    source = next((part[key] for key in (kind, "url", "path") if key in part), None)
    if kind.removesuffix("_url") not in ("image", "video") or source is None:
        checks.refuse(f"A part of {name.lower()}", "text, or like {'type': 'image', 'image': '{{photo}}'}", part)
    return Picture(source["url"] if isinstance(source, Mapping) and "url" in source else source)


def _shown(piece: Piece) -> str:
    if isinstance(piece, str):
        return piece
    if isinstance(piece, Picture):
        named = isinstance(piece.source, (str, os.PathLike))
        return f"[image: {reading.name_of(piece.source, 'image')}]" if named else "[image]"
    rest = {key: value for key, value in piece.fields.items() if key != "role" and value is not None}
    return f"\n\n{piece.fields['role']}: " + (f"{json.dumps(rest, ensure_ascii=False, default=str)} " if rest else "")
