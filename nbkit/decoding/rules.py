"""What limits a reply's tokens, besides its sampler: a constraint, the thought before that, and suppressed tokens."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbkit.decoding.thoughts import OpenThought

if TYPE_CHECKING:
    from nbkit.decoding.grammars import Constraint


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
        self.active = bool(self._at_first or self._after)

    def besides(self, ids: frozenset[int]) -> Suppression:
        """With these tokens ruled out too."""
        more = copy.copy(self)
        vars(more).update(_always=self._always | ids, _at_first=self._at_first | ids)
        return more

    def after(self, ids: Sequence[int], generated: int) -> frozenset[int]:
        banned = self._always if generated else self._at_first
        for length in self._lengths:
            banned = banned.union(self._after.get(tuple(ids[-length:]), ()))
        return banned


@dataclass(frozen=True)
class Rules:
    """`end_ids` end an answer. Under a constraint they may be more than the model's own, which end a thought too."""

    end_ids: frozenset[int]
    constraint: Constraint | None
    thought: OpenThought | None
    suppression: Suppression
