"""Keeping a constrained answer to the tokenizer's own split of its text.

Before `true` or `false`, a grammar also allows a lone space. A model that would rather write a number takes it, and
must then go on with `false` where it has only ever seen ` false`. So the texts that may follow are listed, and a token
that begins none of them as the tokenizer does is ruled out. Every text can still be written.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from llguidance import LLMatcher

from nbkit.decoding.arrays import Array

Starts: TypeAlias = dict[bytes, set[int]]
"""Texts that may follow, each with the tokens that it may begin with."""

_END = b"\xff"  # no text has this byte
_FREE_TEXT_TOKENS = 4096
_LOOKAHEAD_BYTES = 96
_MAX_STEPS = 400
# Past these the text is open, as in a string or a number, and no list would end.
_FIRST_FORKS, _LATER_FORKS, _LATER_TOKENS = 64, 19, 128


class CanonicalTokens:
    """Narrows a grammar's token masks, for one vocabulary. A special token has no piece."""

    def __init__(self, pieces: Sequence[bytes], encode: Callable[[str], list[int]]) -> None:
        self._pieces = pieces
        self._order = np.array(sorted(range(len(pieces)), key=pieces.__getitem__))
        self._sorted = [pieces[token] for token in self._order.tolist()]
        singles = {piece: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self._singles = np.array(list(singles.values()), dtype=int)
        self._special = np.flatnonzero([not piece for piece in pieces])
        self._unspelt = np.flatnonzero([bool(piece) and piece[:1] not in singles for piece in pieces])
        self._first = lru_cache(maxsize=4096)(lambda text: encode(text.decode(errors="ignore"))[:1])

    def allowed(self, matcher: LLMatcher) -> Array:
        """For each token, whether the grammar takes it next."""
        mask = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
        return np.unpackbits(mask, count=len(self._pieces), bitorder="little").view(bool)

    def narrow(self, matcher: LLMatcher, allowed: Array, declined: Sequence[bytes]) -> Starts:
        """Rule tokens out in `allowed`, also those that would write what the last token `declined`."""
        for text in declined:
            allowed[self._spelling(text)] = allowed[self._longer(text)] = False
        fixed = _fixed(matcher)
        if not fixed and np.count_nonzero(allowed) > _FREE_TEXT_TOKENS:
            return {}
        starts, every, unwanted = {}, set(), tuple(declined)
        for text in self._texts(matcher, allowed, fixed) if allowed[self._longer(fixed)].any() else [fixed]:
            tokens = {token for end in range(len(text)) for token in self._spelling(text[: end + 1]) if allowed[token]}
            every |= tokens
            if not text.startswith(unwanted):
                starts[text] = (tokens and tokens.intersection(self._first(text))) or tokens
        allowed[list(every.difference(*starts.values()))] = False
        return starts

    def declined(self, starts: Starts, token: int) -> list[bytes]:
        """After ` sun`, that is `set`, if ` sunset` is a token."""
        if not any(token in own for own in starts.values()):
            return []
        piece = self._pieces[token]
        others = (text for text, own in starts.items() if token not in own and text.startswith(piece))
        return [rest for text in others if (rest := text[len(piece) :])]

    def _texts(self, matcher: LLMatcher, allowed: Array, fixed: bytes) -> list[bytes]:
        """Each way to go on begins with one of these. They reach as far as one token can."""
        trial, texts, steps = matcher.deep_copy(), [], 0

        def walk(text: bytes) -> None:
            nonlocal steps
            first, longer = len(text) <= len(fixed), np.count_nonzero(allowed[self._longer(text)])
            if longer and (first or (longer <= _LATER_TOKENS and steps < _MAX_STEPS and not text[-1:].isdigit())):
                following = self.allowed(trial)
                forks = self._singles[following[self._singles]].tolist()
                if len(forks) <= (_FIRST_FORKS if first else _LATER_FORKS) and not following[self._unspelt].any():
                    texts.extend([text + _END] if following[self._special].any() else [])
                    for token in forks:
                        steps += 1
                        if trial.consume_token(token) and len(text) < _LOOKAHEAD_BYTES:
                            walk(text + self._pieces[token])
                        trial.rollback(1)
                    return
            texts.append(text + _fixed(trial))

        walk(b"")
        return [fixed] if trial.is_error() else texts  # not every grammar can roll back

    def _spelling(self, text: bytes) -> list[int]:
        return list(self._order[bisect_left(self._sorted, text) : bisect_right(self._sorted, text)].tolist())

    def _longer(self, text: bytes) -> Array:
        """The tokens that begin with `text` and go on."""
        return self._order[bisect_right(self._sorted, text) : bisect_left(self._sorted, text + _END)]


def _fixed(matcher: LLMatcher) -> bytes:
    """What must come next, up to any special token."""
    return matcher.compute_ff_bytes()[:_LOOKAHEAD_BYTES].partition(_END)[0]
