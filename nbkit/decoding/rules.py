"""What holds one reply in, besides its sampler: a constraint, the thought before that, and suppressed tokens."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nbkit.core.errors import InputError
from nbkit.core.thinking import ReplyFormat

if TYPE_CHECKING:
    from nbkit.decoding.grammars import Constraint

_TAIL_BYTES = 400


class OpenThought:
    """A thought that runs free until it closes. Then the template's own text leads up to the answer."""

    def __init__(self, known: ReplyFormat, encode: Callable[[str], list[int]]) -> None:
        self._format, self._encode = known, encode
        self._tail = b""
        self.owed: str | None = None
        """Once it has closed, the text that is still to come before the answer."""

    @property
    def over(self) -> bool:
        return self.owed == ""

    def due(self) -> int | None:
        """The next token, where the model has no say."""
        return next(iter(self._encode(self.owed)), None) if self.owed else None

    def within(self, piece: bytes) -> bytes:
        """As much of a token as keeps out of the answer."""
        extra = self._past_closing(piece)
        return piece if extra is None or self._format.gap.encode().startswith(extra) else piece[: -len(extra)]

    def instead_of(self, piece: bytes) -> list[int]:
        """Other tokens, for one that would both close the thought and begin the answer."""
        return [] if (kept := self.within(piece)) == piece else self._encode(kept.decode(errors="ignore"))

    def take(self, piece: bytes) -> bool:
        """Follow the reply by a token, and return whether that token comes before the answer."""
        closes = self.owed is None
        if self.owed is None:
            extra, self._tail = self._past_closing(piece), (self._tail + piece)[-_TAIL_BYTES:]
            if extra is None:
                return True
            self.owed, piece = self._format.gap, extra
        text = piece.decode(errors="replace")
        follows = self.owed.startswith(text)
        if closes and text.strip() and not follows:
            raise InputError("That token both ends the thought and begins the answer. Branch on another.")
        self.owed = self.owed[len(text) :] if follows else ""
        return follows or not text.strip()

    def _past_closing(self, piece: bytes) -> bytes | None:
        text = (self._tail + piece).decode(errors="surrogateescape")
        closed = self._format.closes_in(text)
        return text[closed.end() :].encode(errors="surrogateescape") if closed else None


class Suppression:
    """The tokens that a model's generation config rules out, as transformers reads it."""

    def __init__(self, declared: Mapping[str, Any], size: int, end_ids: Collection[int]) -> None:
        def known(ids: Sequence[int] | None) -> set[int]:
            return {token for token in ids or () if 0 <= token < size}

        words = [word for word in declared.get("bad_words_ids") or () if word and known(word[-1:])]
        singles = {word[0] for word in words if len(word) == 1 and word[0] not in end_ids}
        self._always = frozenset(known(declared.get("suppress_tokens")) | singles)
        self._at_first = self._always | known(declared.get("begin_suppress_tokens"))
        self._after: dict[tuple[int, ...], set[int]] = {}
        for *start, last in (word for word in words if len(word) > 1):
            self._after.setdefault(tuple(start), set()).add(last)
        self._lengths = {len(start) for start in self._after}

    def after(self, ids: Sequence[int], generated: int) -> frozenset[int]:
        banned = self._always if generated else self._at_first
        for length in self._lengths:
            banned = banned.union(self._after.get(tuple(ids[-length:]), ()))
        return banned


@dataclass(frozen=True)
class Rules:
    """`end_ids` end an answer. Under a constraint they may be more than the model's own, which end a thought too."""

    end_ids: frozenset[int]
    constraint: Constraint | None = None
    thought: OpenThought | None = None
    suppression: Suppression = field(default_factory=lambda: Suppression({}, 0, ()))
