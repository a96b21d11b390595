"""Scheduling: which sequence gets which slot of the engine, and what is fed next."""

from __future__ import annotations

import time
import traceback
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from nbkit.core.errors import EngineError, detached
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array
from nbkit.decoding.engine import Engine, Feed, RunsAhead
from nbkit.decoding.prompts import shared_length
from nbkit.decoding.sequences import TokenSequence

_MEMORY_SAMPLE_S = 0.1


@dataclass
class _Slot:
    """One of the engine's numbered sequences. It holds `tokens`, of which `chunked` were fed in whole chunks."""

    number: int
    tokens: list[int] = field(default_factory=list)
    chunked: int = 0
    ahead: bool = False
    """The engine has started on one more token."""
    prefill_time_s: float = 0.0


class DecodeLoop:
    """Prefill runs in fixed chunks, each in a call of its own, and only whole chunks are reused.

    So a request that runs alone does the very arithmetic of a cold run, whatever ran before it.
    """

    def __init__(self, engine: Engine, *, reuse: bool = True) -> None:
        self._reuse = reuse
        self._engine = engine
        self._ahead = engine if isinstance(engine, RunsAhead) else None
        self._free = [_Slot(number) for number in range(engine.n_sequences)]
        self._waiting: deque[TokenSequence] = deque()
        self._running: dict[TokenSequence, _Slot] = {}
        self._memory_sampled = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, sequence: TokenSequence) -> None:
        self._waiting.append(sequence)

    def step(self) -> None:
        """Admit what fits, prefill one chunk, and give every decoding sequence one token."""
        for sequence in [sequence for sequence in self._running if sequence.job.done]:
            self._free.append(self._running.pop(sequence))
        while self._waiting and self._free:
            if not (sequence := self._waiting.popleft()).job.done:
                self._admit(sequence)
        for sequence in self._running:
            if sequence.wanted_rewind is not None and not sequence.job.done:
                self._rewind(sequence, sequence.wanted_rewind)
        running = [sequence for sequence in self._running if not sequence.job.done]
        if decoding := [sequence for sequence in running if sequence.fed >= sequence.n_prefill]:
            self._decode(decoding)
        if prefilling := [sequence for sequence in running if sequence.fed < sequence.n_prefill]:
            self._prefill(prefilling[0])

    def _admit(self, sequence: TokenSequence) -> None:
        chunk = self._engine.chunk

        def reuse(slot: _Slot) -> int:
            shared = min(shared_length(slot.tokens, sequence.ids), sequence.first_row)
            if sequence.resumes:
                return shared
            return min(shared, slot.chunked) // chunk * chunk if self._reuse else 0

        slot = max(self._free, key=reuse)  # on a tie, the one that has been free longest
        self._free.remove(slot)
        self._running[sequence] = slot
        slot.prefill_time_s = 0.0
        self._rewind(sequence, reuse(slot))
        sequence.job.cached_tokens = sequence.job.prefilled = sequence.fed

    def _rewind(self, sequence: TokenSequence, keep: int) -> None:
        slot, chunk, kept = self._running[sequence], self._engine.chunk, keep
        try:
            if not keep or slot.ahead or keep < len(slot.tokens):
                kept = self._engine.rewind(slot.number, keep)
            if kept < keep and kept % chunk:
                kept = self._engine.rewind(slot.number, 0)
        except Exception as error:
            self._fail([sequence], error)
            return
        del slot.tokens[kept:]
        slot.chunked, slot.ahead = min(slot.chunked, kept // chunk * chunk), False
        sequence.fed, sequence.wanted_rewind = kept, None

    def _prefill(self, sequence: TokenSequence) -> None:
        slot, job = self._running[sequence], sequence.job
        tokens = sequence.ids[sequence.fed : min(sequence.n_prefill, sequence.fed + self._engine.chunk)]
        n_rows = max(0, sequence.fed + len(tokens) - max(sequence.fed, sequence.first_row))
        started = time.perf_counter()
        if (rows := self._feed([sequence], [Feed(slot.number, tokens, n_rows)])) is None:
            return
        slot.prefill_time_s += time.perf_counter() - started
        if len(tokens) == self._engine.chunk and slot.chunked + len(tokens) == sequence.fed:
            slot.chunked = sequence.fed
        job.prefilled = sequence.fed
        if sequence.fed == sequence.n_prefill and job.prompt_time_s is None:
            job.prompt_time_s = slot.prefill_time_s
        self._deliver(sequence, rows[0])

    def _decode(self, sequences: list[TokenSequence]) -> None:
        sequences.sort(key=lambda sequence: self._running[sequence].number)
        feeds = [Feed(self._running[sequence].number, sequence.ids[-1:], 1) for sequence in sequences]
        for sequence, rows in zip(sequences, self._feed(sequences, feeds) or [], strict=False):
            self._deliver(sequence, rows)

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

    def _queue(self, slot: _Slot, token: Array) -> None:
        if self._ahead:
            slot.ahead = True
            self._ahead.queue(slot.number, token)

    def _fail(self, sequences: list[TokenSequence], error: Exception) -> None:
        for sequence in sequences:
            slot = self._running[sequence]
            slot.tokens, slot.chunked = [], 0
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
