"""Prompt-lookup drafting: guessing the next tokens from the last time the text went this way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

_SHORTEST_MATCH = 3
_SURE_MATCH = 48  # worth a guess, however many have failed
_LONGEST_MATCH = 96
_LONGEST_GUESS = 15
_PLACES_TRIED = 8


class Drafter:
    """Each guess that is wrong from its first token doubles the match that the next one needs, so few are wasted."""

    needs_rewind = False
    """It is wrong too often to guess where a wrong guess means reading the whole text again."""

    def __init__(self) -> None:
        self._places: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = _SHORTEST_MATCH
        self._needed = _SHORTEST_MATCH

    def guess(self, ids: Sequence[int], most: int) -> list[int]:
        """Up to `most` tokens that may follow. `ids` only grows between calls."""
        for place in range(self._indexed, len(ids)):
            self._places[tuple(ids[place - _SHORTEST_MATCH : place])].append(place)
        self._indexed = max(self._indexed, len(ids))
        places = self._places.get(tuple(ids[-_SHORTEST_MATCH:]), [])[-_PLACES_TRIED:]
        match, place = max(((_match(ids, place), place) for place in places), default=(0, 0))
        if match < self._needed:
            return []
        following = ids[place : place + max(0, min(most, 2 * match + 1, _LONGEST_GUESS))]
        return list(takewhile(lambda token: type(token) is int, following))  # not into an image

    def learn(self, right: int) -> None:
        """This many tokens of the last guess were right."""
        if right == 0:
            self._needed = min(2 * self._needed, _SURE_MATCH)
        elif right > 2:
            self._needed = max(_SHORTEST_MATCH, self._needed // 2)


def _match(ids: Sequence[int], place: int) -> int:
    """How many tokens before `place` are the same as the last ones."""
    limit = min(place, _LONGEST_MATCH)
    return next((back for back in range(_SHORTEST_MATCH, limit) if ids[place - 1 - back] != ids[-1 - back]), limit)
