"""An engine's KV caches: which request runs in each, what the idle ones keep, and how much room is left."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from nbkit.core.tokens import StopReason
from nbkit.decoding.engine import Engine, Forks, PacksCaches, Rescales
from nbkit.decoding.failures import engine_failure
from nbkit.decoding.jobs import Job
from nbkit.decoding.sequences import TokenSequence
from nbkit.decoding.slots import Regime, Slot


class KVPool:
    def __init__(self, engine: Engine, keeps: int) -> None:
        """For each context, and its captures apart, `keeps` finished requests leave their KV cache for later ones."""
        self.engine = engine
        self.keeps = keeps
        self.packing = engine if isinstance(engine, PacksCaches) else None
        self._rescaling = engine if isinstance(engine, Rescales) else None
        self._forking = engine if isinstance(engine, Forks) else None
        self._copies = True  # until the engine says that it cannot
        self.short_context = self._rescaling.short_context if self._rescaling else None
        self.slots = [Slot(number) for number in range(engine.n_sequences)]
        self.free = list(self.slots)
        self.running: dict[TokenSequence, Slot] = {}

    def cached_tokens(self) -> int:
        """Any thread may ask."""
        return sum(len(slot.tokens) for slot in self.slots) - self.stored_once(self.slots)

    def unfinished(self) -> list[TokenSequence]:
        return [sequence for sequence in self.running if not sequence.job.done]

    def sequences_of(self, job: Job) -> list[TokenSequence]:
        """Only a beam search has several. The one that was admitted is first."""
        return [sequence for sequence in self.running if sequence.job is job]

    def is_packed(self, sequence: TokenSequence) -> bool:
        """Whether its cache is in a buffer of a fixed size, where copies share their cells."""
        return self.packing is not None and self.packing.buffer_of(*self.regime(sequence).place) is not None

    def is_long(self, sequence: TokenSequence) -> bool:
        """Whether LongRoPE gives it the long factors. They hold for every token, so a change means a new prefill."""
        if self.short_context is None:
            return False
        prefilling = sequence.rewind_to is not None or sequence.fed < sequence.n_prefill
        return (sequence.n_prefill if prefilling else len(sequence.ids)) > self.short_context

    def regime(self, sequence: TokenSequence) -> Regime:
        return Regime(sequence.context, sequence.capture is not None, self.is_long(sequence), sequence.guessing)

    def idle(self, regime: Regime) -> list[Slot]:
        """The idle caches for the same use, oldest first."""
        return [slot for slot in self.free if slot.tokens and slot.regime.use == regime.use]

    def idle_neighbours(self, regime: Regime) -> list[Slot]:
        """The idle caches beside which a request would not do the arithmetic of a cold run."""
        if self.packing is None or (buffer := self.packing.buffer_of(*regime.place)) is None:
            return []
        return [slot for slot in self.free if slot.tokens and self.packing.buffer_of(*slot.regime.place) == buffer]

    def tokens_needed(self) -> int:
        apart = sum(max(len(slot.tokens), len(sequence.ids)) + 1 for sequence, slot in self.running.items())
        return apart - self.stored_once(self.running.values())

    def spare(self) -> int:
        """The room that is neither cached nor needed by a running request. It is below 0 if some must be made."""
        return self.engine.pool - self.tokens_needed() - sum(len(slot.tokens) for slot in self.free)

    def stored_once(self, slots: Iterable[Slot]) -> int:
        """The tokens of these slots that take no room: in one buffer, copies of a prompt share its cells."""
        if not (packing := self.packing):
            return 0
        prompts = [
            each for slot in slots if (each := slot.prompt) and packing.buffer_of(*slot.regime.place) is not None
        ]
        return sum(each.length for each in prompts) - sum(each.length for each in set(prompts))

    def place(self, sequence: TokenSequence, slot: Slot, source: Slot, keep: int) -> None:
        """Start it in this free slot, with the first `keep` tokens of `source`."""
        self.free.remove(slot)
        self.running[sequence], sequence.job.admitted, sequence.leader = slot, True, None
        if source is not slot:
            self.rewind(sequence, 0)
            keep = keep if keep and self._copy(sequence, source) else 0
        self.rewind(sequence, keep)

    def fork(self, sequence: TokenSequence, other: TokenSequence, shared: int) -> bool:
        """Give it a copy of the other's cache, if that can be done. Their first `shared` tokens are the same."""
        slot, source = self.running[sequence], self.running[other]
        if not self._copies or source.regime != self.regime(sequence):
            return False
        if slot.regime != source.regime:
            self.rewind(sequence, shared := 0)
        try:
            if not (self._forking and self._forking.fork(source.number, slot.number, shared)):
                self.rewind(sequence, 0)
                self._copies = self.engine.copy(source.number, slot.number)
        except Exception as error:
            self.fail([sequence], error)
            return False
        if self._copies:
            slot.tokens, slot.prompt, slot.chunk_ends = list(source.tokens), source.prompt, list(source.chunk_ends)
            sequence.fed = len(slot.tokens)
        return self._copies

    def note_fed(self, sequence: TokenSequence, tokens: Sequence[int]) -> None:
        slot = self.running[sequence]
        sequence.fed += len(tokens)
        slot.tokens += tokens
        slot.ahead = False

    def rewind(self, sequence: TokenSequence, keep: int) -> None:
        """Keep at most this many of its slot's tokens, and none that were computed under another regime."""
        slot, regime = self.running[sequence], self.regime(sequence)
        kept = keep = min(keep, len(slot.tokens)) if regime == slot.regime else 0
        try:
            if not keep or slot.ahead or keep < len(slot.tokens):
                kept = self.engine.rewind(slot.number, keep)
            if 0 < kept < keep and kept not in slot.chunk_ends:
                kept = self.engine.rewind(slot.number, 0)
            if self._rescaling and regime.long != slot.regime.long:
                slot.first_chunk = self._rescaling.rescale(slot.number, regime.long)
        except Exception as error:
            self.fail([sequence], error)
            return
        slot.truncate(kept)
        slot.regime, sequence.fed, sequence.rewind_to = regime, kept, None

    def retire(self, *, others_wait: bool) -> None:
        """Free the slots of finished requests."""
        for sequence in [sequence for sequence in self.running if sequence.job.done]:
            self.free.append(slot := self.running.pop(sequence))
            # Alone, a cancelled request is about to be edited and run again, so its prompt is worth keeping.
            # So is a capture's, which the next one carries on from.
            alone = not (self.running or others_wait)
            wanted = (alone and slot.chunk_ends) or (sequence.capture and sequence.resumes)
            if sequence.job.stop_reason == StopReason.USER and not wanted:
                self.evict(slot)
            for older in self.idle(slot.regime)[: -self.keeps]:
                self.evict(older)

    def make_room(self) -> list[TokenSequence]:
        """When the pool is full, idle caches go first. Then the newest request is preempted, and returned to wait.

        A beam search that is alone may outgrow the pool, unless that is one buffer. There it goes on in fewer slots.
        """
        preempted = []
        while self.spare() < 0:
            if idle := next((slot for slot in self.free if slot.tokens), None):
                self.evict(idle)
                continue
            first, *others = newest = self.sequences_of(next(reversed(self.running)).job)
            if len(newest) == len(self.running) and not first.job.done:
                if not (others and self.is_packed(first)):
                    break
                first.width = len(newest) // 2
            for sequence in newest:
                self.evict(slot := self.running.pop(sequence))
                self.free.append(slot)
            if not first.job.done:
                first.preempt()
                preempted.append(first)
        return preempted

    def fail(self, sequences: list[TokenSequence], error: Exception) -> None:
        for sequence in sequences:
            self.evict(self.running[sequence])
            sequence.job.finish(StopReason.ERROR, engine_failure(self.engine, error))

    def evict(self, slot: Slot) -> None:
        with suppress(Exception):  # it is rewound again before its next use, where a failure is reported
            self.engine.rewind(slot.number, 0)
        slot.truncate(0)

    def _copy(self, sequence: TokenSequence, source: Slot) -> bool:
        slot = self.running[sequence]
        try:
            if self.engine.copy(source.number, slot.number):
                slot.tokens, slot.ahead = list(source.tokens), True  # so that it is rewound in any case
                if sequence.shared_prompt:  # whichever sample ends last leaves the prompt for the next request
                    slot.prompt, slot.chunk_ends = source.prompt, list(source.chunk_ends)
        except Exception as error:
            self.fail([sequence], error)
        return bool(slot.tokens)
