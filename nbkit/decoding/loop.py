"""Scheduling: which sequence gets which slot of the engine, and what is fed next."""

from __future__ import annotations

import time
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from nbkit.core.errors import EngineError, detached
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array
from nbkit.decoding.engine import Engine, Feed, Rescales, RunsAhead
from nbkit.decoding.sequences import TokenSequence
from nbkit.decoding.slots import Slot

_MEMORY_SAMPLE_S = 0.1
_HEADROOM = 32  # tokens that each request should have room to add, before another is let in
_CHUNKS_A_STEP = 2


class DecodeLoop:
    """Requests join and leave a running batch. Prefill runs in fixed chunks, each in a call of its own.

    A request that is alone reuses only whole chunks that were computed alone. So it does the very arithmetic of a
    cold run, whatever ran before it. Requests that overlap share any prefix that they have in common.
    """

    def __init__(self, engine: Engine, *, reuse: bool = True, keeps: int = 1) -> None:
        """At most `keeps` finished requests leave their cache behind, for later ones to reuse."""
        self._reuse = reuse
        self._keeps = keeps
        self._engine = engine
        self._ahead = engine if isinstance(engine, RunsAhead) else None
        self._rescaling = engine if isinstance(engine, Rescales) else None
        self._short_context = self._rescaling.short_context if self._rescaling else None
        self._slots = [Slot(number) for number in range(engine.n_sequences)]
        self._free = list(self._slots)
        self._waiting: deque[TokenSequence] = deque()
        self._running: dict[TokenSequence, Slot] = {}
        self._prefill_times: dict[TokenSequence, float] = {}
        self._memory_sampled = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def held(self) -> int:
        """Tokens in the engine's cache. Any thread may ask."""
        return sum(len(slot.tokens) for slot in self._slots)

    def add(self, sequence: TokenSequence) -> None:
        self._waiting.append(sequence)

    def step(self) -> None:
        """Give every decoding sequence one token, then prefill a little, admitting what fits."""
        self._retire()
        for sequence in self._live():
            if sequence.wanted_rewind is None and self._is_long(sequence) != self._running[sequence].long:
                sequence.go_back(sequence.fed, sequence.ids[sequence.fed :])
            if sequence.wanted_rewind is not None:
                self._rewind(sequence, sequence.wanted_rewind)
        self._make_room()
        decoding = [sequence for sequence in self._live() if sequence.fed >= sequence.n_prefill]
        if len(decoding) == 1 and (guess := self._guess(decoding[0])):
            self._decode_with(guess, decoding[0])
        elif decoding:
            self._decode(decoding)
        spent = 0
        while spent < _CHUNKS_A_STEP * self._engine.chunk and (reading := self._next_to_prefill()):
            spent += self._prefill(reading)
        self._retire()

    def _live(self) -> list[TokenSequence]:
        return [sequence for sequence in self._running if not sequence.job.done]

    def _is_long(self, sequence: TokenSequence) -> bool:
        """Whether LongRoPE gives it the long factors. They hold for every token, so a change means reading it anew."""
        reading = sequence.wanted_rewind is not None or sequence.fed < sequence.n_prefill
        length = sequence.n_prefill if reading else len(sequence.ids)
        return self._short_context is not None and length > self._short_context

    def _retire(self) -> None:
        for sequence in [sequence for sequence in self._running if sequence.job.done]:
            self._free.append(slot := self._running.pop(sequence))
            self._prefill_times.pop(sequence, None)
            # Alone, a cancelled request is about to be edited and run again, so its prompt is worth keeping.
            if sequence.job.stop_reason == StopReason.USER and (self._running or self._waiting or not slot.stops):
                self._empty(slot)
            for older in [each for each in self._free if each.tokens][: -self._keeps]:
                self._empty(older)

    def _empty(self, slot: Slot) -> None:
        with suppress(Exception):  # it is rewound again before its next use, where a failure is reported
            self._engine.rewind(slot.number, 0)
        slot.cut(0)

    def _needed(self) -> int:
        return sum(max(len(slot.tokens), len(sequence.ids)) + 1 for sequence, slot in self._running.items())

    def _make_room(self) -> None:
        """When the pool is full, idle caches go first. Then the newest request waits, to be read again later."""
        while self._needed() + sum(len(slot.tokens) for slot in self._free) > self._engine.pool:
            if idle := next((slot for slot in self._free if slot.tokens), None):
                self._empty(idle)
            elif len(self._running) > 1:
                sequence, slot = self._running.popitem()
                self._empty(slot)
                self._free.append(slot)
                if sequence.job.done:
                    continue
                sequence.start_over()
                self._waiting.appendleft(sequence)
            else:
                return

    def _next_to_prefill(self) -> TokenSequence | None:
        """Prompts are read one at a time, so that each can start from those before it."""
        while True:
            for sequence in self._live():
                if sequence.wanted_rewind is not None:
                    return None
                if sequence.fed < sequence.n_prefill:
                    return sequence
            self._retire()
            while self._waiting and self._waiting[0].job.done:
                self._waiting.popleft()
            if not (self._waiting and self._free):
                return None
            room = self._engine.pool - self._needed() - _HEADROOM * (len(self._running) + 1)
            if self._running and len(self._waiting[0].ids) > room:
                return None
            self._admit(self._waiting.popleft())

    def _admit(self, sequence: TokenSequence) -> None:
        alone = not (self._running or self._waiting)

        def usable(slot: Slot) -> int:
            if slot.long != self._is_long(sequence):
                return 0
            if sequence.resumes or (not alone and (self._reuse or slot not in self._free)):
                return slot.shared(sequence)
            return slot.shared_exactly(sequence, self._engine.chunk) if self._reuse else 0

        # On a tie: the only cache that is kept, which this one replaces; or else an empty slot, or the oldest.
        slot = max(self._free, key=lambda slot: (usable(slot), bool(slot.tokens) == (self._keeps == 1)))
        donor = max([slot, *self._running.values()], key=usable)
        keep = usable(donor)
        self._free.remove(slot)
        self._running[sequence], sequence.job.admitted = slot, True
        if donor is not slot:
            self._rewind(sequence, 0)
            keep = keep if self._copy(sequence, donor) else 0
        self._rewind(sequence, keep)
        self._make_room()
        if sequence.job.cached_tokens is None:
            sequence.job.cached_tokens = sequence.job.prefilled = sequence.fed

    def _copy(self, sequence: TokenSequence, donor: Slot) -> bool:
        slot = self._running[sequence]
        try:
            if self._engine.copy(donor.number, slot.number):
                slot.tokens, slot.ahead = list(donor.tokens), True  # it is cut to length in any case
        except Exception as error:
            self._fail([sequence], error)
        return bool(slot.tokens)

    def _rewind(self, sequence: TokenSequence, keep: int) -> None:
        slot, long = self._running[sequence], self._is_long(sequence)
        kept = keep = keep if long == slot.long else 0
        try:
            if not keep or slot.ahead or keep < len(slot.tokens):
                kept = self._engine.rewind(slot.number, keep)
            if 0 < kept < keep and kept not in slot.stops:
                kept = self._engine.rewind(slot.number, 0)
            if self._rescaling and long != slot.long:
                slot.first_chunk, slot.long = self._rescaling.rescale(slot.number, long), long
        except Exception as error:
            self._fail([sequence], error)
            return
        slot.cut(kept)
        sequence.fed, sequence.wanted_rewind = kept, None

    def _prefill(self, sequence: TokenSequence) -> int:
        """Read one chunk, and return its length."""
        slot, job, start = self._running[sequence], sequence.job, sequence.fed
        tokens = sequence.ids[start : slot.chunk_end(sequence, start, self._engine.chunk)]
        n_rows = max(0, start + len(tokens) - max(start, sequence.first_row))
        started = time.perf_counter()
        if (rows := self._feed([sequence], [Feed(slot.number, tokens, n_rows)])) is not None:
            self._prefill_times[sequence] = self._prefill_times.get(sequence, 0) + time.perf_counter() - started
            if len(self._running) == 1:
                slot.note_prefill(start)
            if job.prompt_time_s is None:
                job.prefilled = sequence.fed
                if sequence.fed == sequence.n_prefill:
                    job.prompt_time_s = self._prefill_times[sequence]
            self._deliver(sequence, rows[0])
        return len(tokens)

    def _decode(self, sequences: list[TokenSequence]) -> None:
        sequences.sort(key=lambda sequence: self._running[sequence].number)
        feeds = [Feed(self._running[sequence].number, sequence.ids[-1:], 1) for sequence in sequences]
        for sequence, rows in zip(sequences, self._feed(sequences, feeds) or [], strict=False):
            self._deliver(sequence, rows)

    def _guess(self, sequence: TokenSequence) -> list[int]:
        if sequence.drafter is None:
            return []
        room = min(self._engine.pool - self.held(), self._engine.n_ctx - sequence.fed, self._engine.chunk)
        if self._short_context is not None and not self._is_long(sequence):
            room = min(room, self._short_context - len(sequence.ids))
        return sequence.drafter.guess(sequence.ids, room - 1)

    def _decode_with(self, guess: list[int], sequence: TokenSequence) -> None:
        """Tokens are drawn as ever. For as long as they are the ones guessed, the next row is already there."""
        start, job, slot, drafter = sequence.fed, sequence.job, self._running[sequence], sequence.drafter
        rows = self._feed([sequence], [Feed(slot.number, [sequence.ids[-1], *guess], len(guess) + 1)])
        if rows is None or drafter is None:
            return
        for right, logits in enumerate(rows[0]):
            sequence.fed = start + right + 1
            job.drafted += bool(right)
            self._deliver(sequence, [logits])
            if job.done or sequence.ids[-1:] != guess[right : right + 1]:
                break
        drafter.learn(right)
        if job.done:
            return
        keep = sequence.fed
        self._rewind(sequence, keep)
        if sequence.fed < keep:
            job.notes.append("Drafting was switched off, since this model's cache cannot take back a wrong guess.")
            sequence.drafter, sequence.n_prefill, sequence.first_row = None, keep + 1, keep

    def _feed(self, sequences: list[TokenSequence], feeds: list[Feed]) -> list[Sequence[Array]] | None:
        try:
            rows = self._engine.feed(feeds)
        except Exception as error:
            self._fail(sequences, error)
            return None
        for sequence, feed in zip(sequences, feeds, strict=True):
            sequence.fed += len(feed.tokens)
            self._running[sequence].tokens += feed.tokens
            self._running[sequence].ahead = False
        self._sample_memory(sequences)
        return rows

    def _deliver(self, sequence: TokenSequence, rows: Sequence[Array]) -> None:
        queue = partial(self._queue, self._running[sequence]) if self._ahead else None
        try:
            for position, logits in enumerate(rows, sequence.fed - len(rows)):
                sequence.take(logits, position, queue)
        except BaseException as error:
            # Such as one from the caller's `accept`. Its frames hold views of the engine's own memory.
            traceback.clear_frames(error.__traceback__)
            sequence.job.finish(StopReason.ERROR, error)

    def _queue(self, slot: Slot, token: Array) -> None:
        if self._ahead:
            slot.ahead = True
            self._ahead.queue(slot.number, token)

    def _fail(self, sequences: list[TokenSequence], error: Exception) -> None:
        for sequence in sequences:
            self._empty(self._running[sequence])
            doing = f"The {self._engine.info.backend} engine failed"
            cure = "The model is still loaded; if this happens again, try a shorter prompt or another backend."
            sequence.job.finish(StopReason.ERROR, detached(error, EngineError, doing, cure))

    def _sample_memory(self, sequences: list[TokenSequence]) -> None:
        now = time.perf_counter()
        jobs = [sequence.job for sequence in sequences]
        if now - self._memory_sampled > _MEMORY_SAMPLE_S or any(job.peak_memory_bytes is None for job in jobs):
            self._memory_sampled = now
            used = self._engine.memory_bytes()
            for job in jobs:
                job.peak_memory_bytes = max(job.peak_memory_bytes or 0, used)
