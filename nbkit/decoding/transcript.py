"""Turning token bytes into whole characters, and holding back what may become a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nbkit.core.tokens import Alternative, Token


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """A token as a backend gives it: its bytes, and whatever is known of the raw distribution."""

    piece: bytes
    id: int | None = None
    logprob: float | None = None
    entropy: float | None = None
    rank: int | None = None
    top: list[Alternative] = field(default_factory=list)
    straddles: bool = False
    forced: bool = False

    def token(self, text: str, offset: int, time_s: float | None) -> Token:
        return Token(
            self.id, text, offset, self.logprob, self.entropy, self.rank, self.top, time_s, self.straddles, self.forced
        )


class Transcript:
    """`tokens` holds what is safe to show. Stop strings are looked for after the first `min_tokens`."""

    def __init__(self, stops: Sequence[str] = (), min_tokens: int = 0) -> None:
        self.tokens: list[Token] = []
        self.count = 0
        self.length = 0
        self._stops = stops
        self._min_tokens = min_tokens
        self._held: list[Token] = []
        self._pending = ""  # the end of the text, as far as it begins a stop string
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, step: Step, time_s: float | None = None, *, last: bool = False) -> bool:
        """Take the next token, and return whether it completed a stop string."""
        text = self._decoder.decode(step.piece, last)
        self._held.append(step.token(text, self.length, time_s))
        self.count += 1
        self.length += len(text)
        if self._stops and self.count > self._min_tokens:
            window = self._pending + text
            if starts := [start for stop in self._stops if (start := window.find(stop)) >= 0]:
                self._cut(self.length - len(window) + min(starts))
                return True
            self._pending = self._stop_prefix(window)
        # A token that has no text yet waits as well: its bytes may begin a stop string.
        safe = self.length - len(self._pending)
        while self._held and self._held[0].offset + max(1, len(self._held[0].text)) <= safe:
            self.tokens.append(self._held.pop(0))
        return False

    def close(self) -> None:
        """Release what was held. Bytes that never became a character end the text as U+FFFD."""
        self.tokens.extend(self._held)
        self._held.clear()
        if rest := self._decoder.decode(b"", True):
            self.tokens[-1] = replace(self.tokens[-1], text=self.tokens[-1].text + rest)
            self.length += len(rest)

    def _stop_prefix(self, window: str) -> str:
        first = max(0, len(window) - max(map(len, self._stops)) + 1)
        tails = (window[start:] for start in range(first, len(window)))
        return next((tail for tail in tails if any(stop.startswith(tail) for stop in self._stops)), "")

    def _cut(self, end: int) -> None:
        for token in self._held:
            if token.offset < end or len(self.tokens) < self._min_tokens:
                self.tokens.append(replace(token, text=token.text[: end - token.offset]))
        self._held.clear()
        self._decoder.reset()
        self.length = end
