"""Following a reasoning model's thought, token by token, to where its answer begins."""

from __future__ import annotations

import copy
from collections.abc import Callable

from nbkit.core.errors import InputError
from nbkit.core.thinking import TAIL_CHARS, ReplyFormat, before_calls, find_closing


class ThoughtEnd:
    """Watches for the marker that closes a thought. Only the last bytes are kept, so each token costs the same."""

    def __init__(self, known: ReplyFormat, so_far: bytes = b"") -> None:
        self._format, self._tail = known, so_far[-TAIL_CHARS:]

    def peek(self, piece: bytes) -> bytes | None:
        """If `piece` would close the thought, its bytes after the marker."""
        text = (self._tail + piece).decode(errors="surrogateescape")
        closed = find_closing(self._format, text)
        return text[closed.end() :].encode(errors="surrogateescape") if closed else None

    def take(self, piece: bytes) -> bytes | None:
        """Like `peek`, for a piece that does follow."""
        extra, self._tail = self.peek(piece), (self._tail + piece)[-TAIL_CHARS:]
        return extra


class OpenThought:
    """Under a constraint, the thought is free until it closes. Then the template's text is forced up to the answer."""

    def __init__(self, known: ReplyFormat, encode: Callable[[str], list[int]]) -> None:
        self._format, self._encode = before_calls(known), encode
        self._end = ThoughtEnd(self._format)
        self.owed: str | None = None
        """Once it has closed, the text that is still to come before the answer."""

    @property
    def over(self) -> bool:
        return self.owed == ""

    def fork(self) -> OpenThought:
        other = copy.copy(self)
        vars(other).update(_end=copy.copy(self._end))
        return other

    def forced_token(self) -> int | None:
        """The next token, if the template's text decides it."""
        return next(iter(self._encode(self.owed)), None) if self.owed else None

    def within(self, piece: bytes) -> bytes:
        """As much of a token as keeps out of the answer."""
        extra = self._end.peek(piece)
        return piece if extra is None or self._format.gap.encode().startswith(extra) else piece[: -len(extra)]

    def instead_of(self, piece: bytes) -> list[int]:
        """Other tokens, for one that would both close the thought and begin the answer."""
        return [] if (kept := self.within(piece)) == piece else self._encode(kept.decode(errors="ignore"))

    def take(self, piece: bytes) -> bool:
        """Follow the reply by a token, and return whether that token comes before the answer."""
        closes = self.owed is None
        if self.owed is None:
            if (extra := self._end.take(piece)) is None:
                return True
            self.owed, piece = self._format.gap, extra
        text = piece.decode(errors="replace")
        follows = self.owed.startswith(text)
        if closes and text.strip() and not follows:
            raise InputError("That token both ends the thought and begins the answer. Branch on another.")
        self.owed = self.owed[len(text) :] if follows else ""
        return follows or not text.strip()
