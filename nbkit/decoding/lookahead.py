"""Feeding a lone sequence the tokens that its constraint forces or its drafter guesses, and checking them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

from nbkit.decoding.arrays import Array
from nbkit.decoding.engine import FeedsRuns
from nbkit.decoding.failures import ending_on_error
from nbkit.decoding.kv_pool import KVPool
from nbkit.decoding.sequences import TokenSequence


class Lookahead:
    """Tokens are sampled as ever. For as long as they are the ones that were fed, the next row is already there."""

    def __init__(self, pool: KVPool) -> None:
        self._pool = pool
        self._runs = pool.engine if isinstance(pool.engine, FeedsRuns) else None
        self._drafted = False  # whether the last tokens were a drafter's

    def tokens(self, sequence: TokenSequence) -> list[int]:
        """What to feed after its last token. The drafter is asked only where nothing is forced."""
        if not (sequence.constrained or sequence.drafter):
            return []
        pool, engine = self._pool, self._pool.engine
        own = 2  # its last token and the next are counted as needed
        room = min(pool.spare() + own, engine.n_ctx - sequence.fed, engine.chunk)
        if pool.short_context is not None and not pool.is_long(sequence):
            room = min(room, pool.short_context - len(sequence.ids))
        if self._runs and sequence.constrained:
            guesses = self._rewindable(sequence, room) == room
            with ending_on_error(sequence):
                if forced := sequence.forced_ahead(room - 1, guesses=guesses):
                    self._drafted = False
                    return forced
        self._drafted = True
        if not (drafter := sequence.drafter):
            return []
        return drafter.guess(sequence.ids, (self._rewindable(sequence, room) if drafter.needs_rewind else room) - 1)

    def verify(self, sequence: TokenSequence, fed: Sequence[int], rows: Sequence[Array]) -> None:
        """`rows` follow the sequence's last token and each of those that were `fed` after it."""
        start, job, drafter = sequence.fed - len(rows), sequence.job, sequence.drafter if self._drafted else None
        for accepted, row in enumerate(rows):
            sequence.fed = start + accepted + 1
            job.drafted += bool(accepted and drafter)
            sequence.take(row, start + accepted, None)
            if job.done or sequence.rewind_to is not None:
                return
            if sequence.ids[-1:] != fed[accepted : accepted + 1]:
                break
        if drafter:
            drafter.learn(accepted)
        self._pool.rewind(sequence, keep := sequence.fed)
        if sequence.fed < keep:
            sequence.n_prefill, sequence.first_row = keep + 1, keep
            if drafter:
                job.notes.append("Drafting was switched off, since this model's cache cannot take back a wrong guess.")
                sequence.drafter = None

    def _rewindable(self, sequence: TokenSequence, room: int) -> int:
        """How many of `room` more tokens it can be fed, and still forget them."""
        runs, number, fed = self._runs, self._pool.running[sequence].number, sequence.fed
        if runs is None or runs.can_rewind(number, fed + room):
            return room
        return bisect_left(range(fed + 1, fed + room), True, key=lambda length: not runs.can_rewind(number, length))
