"""The requests that wait, and how each gets a slot and the longest cached prefix that it may use."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import cast

from nbkit.decoding.failures import ending_on_error
from nbkit.decoding.kv_pool import KVPool
from nbkit.decoding.packing import ReadsTrees
from nbkit.decoding.prompt_tree import TreePrompt
from nbkit.decoding.sequences import TokenSequence
from nbkit.decoding.shared_prompt import SharedPrompt
from nbkit.decoding.slots import Slot

_HEADROOM = 32  # tokens that each request should have room to add, before another is admitted


class Admission:
    """A request that is alone reuses only whole chunks that were computed alone.

    So it does the very arithmetic of a cold run, whatever ran before it. Requests that overlap share any prefix that
    they have in common.
    """

    def __init__(self, pool: KVPool, *, reuse: bool) -> None:
        self._pool, self._engine, self._reuse = pool, pool.engine, reuse
        self.waiting: deque[TokenSequence] = deque()

    def add(self, sequence: TokenSequence) -> None:
        sequence.overlaps = self._is_busy()
        self.waiting.append(sequence)

    def add_samples(self, sequences: Sequence[TokenSequence]) -> None:
        """Requests that differ only in their seeds. They arrive together, so they form the same batches every time."""
        leader, prompt = sequences[0], SharedPrompt(len(sequences[0].ids))
        for sequence in sequences:
            sequence.shared_prompt, sequence.leader = prompt, None if sequence is leader else leader
        leader.overlaps = self._is_busy()
        self.waiting += sequences

    def retire(self) -> None:
        self._pool.retire(others_wait=bool(self.waiting))

    def make_room(self) -> None:
        """A preempted request is first in line, and its cache is computed again."""
        self.waiting.extendleft(self._pool.make_room())

    def next_to_prefill(self) -> TokenSequence | None:
        """Prompts are prefilled one at a time, so that each can reuse those before it. What fits is admitted."""
        pool = self._pool
        while True:
            for sequence in pool.unfinished():
                if sequence.rewind_to is not None:
                    return None
                if sequence.fed < sequence.n_prefill:
                    return sequence
            self.retire()
            while self.waiting and self._has_ended(self.waiting[0]):
                self.waiting.popleft()
            if not (self.waiting and pool.free):
                return None
            if pool.running and not self._fits(self.waiting[0]):
                return None
            sequence = self.waiting.popleft()
            if isinstance(sequence.given, TreePrompt):
                self._admit_from_tree(sequence, sequence.given)
            elif holder := self._holder(sequence, [*sorted(pool.free, key=_number), *pool.running.values()]):
                self._fork(sequence, holder)
            else:
                self._admit(sequence)

    def admit_samples(self) -> None:
        """Samples copy their prompt before it grows, since some caches cannot be rewound."""
        if self.waiting and self.waiting[0].leader:
            self.next_to_prefill()

    def _fits(self, sequence: TokenSequence) -> bool:
        """Beside the running requests. No other is admitted while it reads its prompt, so its slots stay free."""
        pool = self._pool
        width, holder = min(sequence.width, len(pool.slots)), self._holder(sequence, pool.running.values())
        room = self._engine.pool - pool.tokens_needed() - _HEADROOM * (len(pool.running) + width)
        spared = pool.stored_once([holder, holder]) if holder else 0  # in one more copy
        copies = 1 if pool.is_packed(sequence) else width
        return width <= len(pool.free) and copies * len(sequence.ids) - spared <= room

    def _is_busy(self) -> bool:
        return any(not each.job.done for each in chain(self._pool.running, reversed(self.waiting)))

    def _has_ended(self, waiting: TokenSequence) -> bool:
        if waiting.leader and not waiting.job.done:
            with ending_on_error(waiting):
                waiting.answer_from(waiting.leader)
        return waiting.job.done

    def _holder(self, sequence: TokenSequence, slots: Iterable[Slot]) -> Slot | None:
        """For a sample that has not begun, the first of these slots that has its prompt."""
        return (
            next((slot for slot in slots if slot.prompt is sequence.shared_prompt), None) if sequence.leader else None
        )

    def _fork(self, sequence: TokenSequence, source: Slot) -> None:
        """Admit a sample with its prompt read, and draw its first token from the logits that were kept."""
        prompt, free = cast(SharedPrompt, source.prompt), self._pool.free
        self._pool.place(sequence, source if source in free else min(free, key=_number), source, prompt.length)
        sequence.job.cached_tokens = sequence.job.prefilled = sequence.fed
        if sequence.fed == prompt.length and not sequence.job.done:
            sequence.job.prompt_time_s = 0.0
            with ending_on_error(sequence):
                sequence.take(prompt.logits, prompt.length - 1, None)
        self.make_room()

    def _admit_from_tree(self, sequence: TokenSequence, prompt: TreePrompt) -> None:
        """Admit it with all but its last token read, so that it joins the next batch of decoding."""
        slot, job, sequence.given = min(self._pool.free, key=_number), sequence.job, None
        self._pool.place(sequence, slot, slot, 0)
        self.make_room()
        try:
            if prompt.tree.load(prompt.branch, cast(ReadsTrees, self._engine), slot.number, sequence.context, job):
                slot.tokens = sequence.ids[:-1]
                sequence.fed = sequence.n_prefill = job.prefilled = len(slot.tokens)
        except Exception as error:
            self._pool.fail([sequence], error)

    def _admit(self, sequence: TokenSequence) -> None:
        """Give it a slot, and the longest cached prefix that it may use: that slot's own, or a running one's."""
        pool = self._pool
        alone = not (pool.running or sequence.overlaps) and all(each.leader is sequence for each in self.waiting)
        regime = pool.regime(sequence)

        def reusable(slot: Slot) -> int:
            if slot.regime != regime:
                return 0
            if sequence.resumes or (not alone and (self._reuse or slot not in pool.free)):
                return slot.shared(sequence)
            return slot.shared_exactly(sequence, self._engine.chunk) if self._reuse else 0

        # On a tie: the idle cache that this one replaces; or else an empty slot, or the oldest.
        replaced = pool.idle(regime) if pool.keeps == 1 else []
        slot = max(pool.free, key=lambda slot: (reusable(slot), slot in replaced, not slot.tokens))
        source = max([slot, *pool.running.values()], key=reusable)
        if alone and (self.waiting or sequence.width > 1) and pool.packing:
            slot = pool.slots[0]  # the slots' order is that of the samples in a batch, which decides how sums round
        pool.place(sequence, slot, source, reusable(source))
        if not sequence.resumes:
            for neighbour in pool.idle_neighbours(regime):
                pool.evict(neighbour)
        self.make_room()
        if sequence.job.cached_tokens is None:
            sequence.job.cached_tokens = sequence.job.prefilled = sequence.fed


def _number(slot: Slot) -> int:
    return slot.number
