"""The sequences of a beam search: each has a slot, and reads one beam a step, or several if slots are few."""

from __future__ import annotations

from typing import cast

from nbkit.decoding.arrays import Array
from nbkit.decoding.beam_search import BeamSearch, Ids
from nbkit.decoding.kv_pool import KVPool
from nbkit.decoding.scoring import shared_length
from nbkit.decoding.sequences import Queue, TokenSequence
from nbkit.decoding.shared_prompt import SharedPrompt

_IN_TURN = (
    "The {0} beams did not each have a KV cache, so they took turns, which is slower. "
    "Load the model with n_seq_max={0}."
)


class BeamSequence(TokenSequence):
    """The first one of a search is admitted as any request is, and reads the prompt. It then adds the others."""

    def __init__(self, search: BeamSearch, *, first: bool = True) -> None:
        super().__init__(search.job, [], 0)
        self._search = search
        self.beam: Ids | None = None
        """The one that it reads, or has read."""
        self.waits = True
        if first:
            self.width = search.width
            self.preempt()

    def preempt(self) -> None:
        """The search keeps its beams, and reads them again after the prompt."""
        self._aim_at(self._search.root)
        self.shared_prompt, self.fed, self.job.admitted = SharedPrompt(len(self.ids)), 0, False
        self._copies_only = True

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        self.waits = True
        self._search.take(cast(Ids, self.beam), logits)

    def deal(self, pool: KVPool) -> None:
        """On the first sequence: give the beams that need logits to the sequences that wait.

        A beam's first continuation stays in its slot. The others take over those of the beams that were dropped.
        """
        search, sequences = self._search, self._with_others(pool)
        idle = sorted((each for each in sequences if each.waits), key=lambda each: each.beam or ())
        holders = {each.beam: each for each in idle}
        staying, moving = dict[BeamSequence, Ids](), list[Ids]()
        for beam in sorted(search.unread.keys() - {each.beam for each in sequences if not each.waits}):
            if (holder := holders.get(beam[:-1])) and holder not in staying:
                staying[holder] = beam
            else:
                moving.append(beam)
        for sequence, beam in zip([each for each in idle if each not in staying], moving, strict=False):
            source = holders.get(beam[:-1]) or (holders.get(search.root) if sequence.beam is None else None)
            sequence.move_to(beam, pool, source)
        for sequence, beam in staying.items():
            sequence.move_to(beam, pool, None)
        self._note_sharing(sequences, pool)
        self._note_turns(sequences, pool)

    def move_to(self, beam: Ids, pool: KVPool, source: BeamSequence | None) -> None:
        """Keep what the beam has in common with its last one; or copy `source`, which holds the beam's start."""
        keep = 0 if self.beam is None else len(self._search.prompt) + shared_length(self.beam, beam[:-1])
        self._aim_at(beam)
        if not (source and pool.fork(self, source, keep)):
            pool.rewind(self, keep)
        if self.fed == len(self.ids) - 1:  # one token is decoded, in a batch with the other beams
            self.n_prefill = self.fed

    def _aim_at(self, beam: Ids) -> None:
        self.beam, self.ids, self.waits = beam, [*self._search.prompt, *beam], False
        self.n_prefill, self.first_row = len(self.ids), len(self.ids) - 1

    def _with_others(self, pool: KVPool) -> list[BeamSequence]:
        sequences = cast(list[BeamSequence], pool.sequences_of(self.job))
        while len(sequences) < self.width and pool.free:
            sequences.append(other := BeamSequence(self._search, first=False))
            other.context = self.context
            slot = min(pool.free, key=lambda slot: (bool(slot.tokens), slot.number))
            pool.place(other, slot, slot, 0)
        return sequences

    def _note_turns(self, sequences: list[BeamSequence], pool: KVPool) -> None:
        """A model that runs one sequence at a time loses little by turns, unless each reads the prompt again."""
        costly = len(pool.slots) > 1 or self.fed < len(self._search.prompt)
        if costly and len(sequences) < (wanted := self._search.width):
            self.job.notes[:] = dict.fromkeys([*self.job.notes, _IN_TURN.format(wanted)])

    def _note_sharing(self, sequences: list[BeamSequence], pool: KVPool) -> None:
        """In one buffer, what the beams have in common is stored once, unless some of them read it for themselves."""
        self._copies_only &= all(each.fed >= each.n_prefill for each in sequences)
        if pool.packing and self._copies_only and (prompt := self.shared_prompt):
            rests = [slot.tokens[prompt.length :] for slot in map(pool.running.__getitem__, sequences) if slot.tokens]
            prompt.length += shared_length(min(rests, default=()), max(rests, default=()))


def deal_beams(pool: KVPool) -> bool:
    """Move on each search of which a sequence waits, and return whether there was one."""
    jobs = dict.fromkeys(each.job for each in pool.running if each.waits and not each.job.done)
    for job in jobs:
        cast(BeamSequence, pool.sequences_of(job)[0]).deal(pool)
    return bool(jobs)
