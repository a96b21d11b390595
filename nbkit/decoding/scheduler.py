"""The decode loop. Each step schedules batches, runs them on the engine, and hands their logits to the sequences."""

from __future__ import annotations

import time
import traceback
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import cast

import numpy as np

from nbkit.core.errors import EngineError, NbkitError, detached
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array
from nbkit.decoding.context import scales_of
from nbkit.decoding.engine import AppliesContexts, Engine, Feed, Inspects, PacksCaches, Rescales, RunsAhead
from nbkit.decoding.jobs import Job
from nbkit.decoding.logprobs import NotFiniteError
from nbkit.decoding.multimodal import tile_at
from nbkit.decoding.packing import ReadsTrees
from nbkit.decoding.prompt_tree import TreePrompt
from nbkit.decoding.sequences import CaptureSequence, TokenSequence
from nbkit.decoding.shared_prompt import SharedPrompt
from nbkit.decoding.slots import Regime, Slot

_MEMORY_SAMPLE_S = 0.1
_HEADROOM = 32  # tokens that each request should have room to add, before another is admitted
_CHUNKS_A_STEP = 2

Batch = dict[TokenSequence, Feed]
"""One call of the engine: a token for each of several sequences, or one sequence's prefill chunk or draft."""
Task = Generator[None, None, None]
"""Work that needs no slot, such as a sweep. It yields after each call of the engine."""


class Scheduler:
    """Continuous batching: requests join and leave between steps. Prefill runs in fixed chunks, one a call.

    A request that is alone reuses only whole chunks that were computed alone. So it does the very arithmetic of a
    cold run, whatever ran before it. Requests that overlap share any prefix that they have in common.
    """

    def __init__(self, engine: Engine, *, reuse: bool = True, keeps: int = 1) -> None:
        """For each context, and its captures apart, `keeps` finished requests leave their KV cache for later ones."""
        np.seterr(all="ignore")  # for the engine's thread only: NaN logits get an error of their own
        self.engine = engine
        self._reuse = reuse
        self._keeps = keeps
        self._ahead = engine if isinstance(engine, RunsAhead) else None
        self._packing = engine if isinstance(engine, PacksCaches) else None
        self._rescaling = engine if isinstance(engine, Rescales) else None
        self._short_context = self._rescaling.short_context if self._rescaling else None
        self._splits_by_context = isinstance(engine, AppliesContexts) and not engine.mixes_contexts
        self._slots = [Slot(number) for number in range(engine.n_sequences)]
        self._free = list(self._slots)
        self._waiting: deque[TokenSequence] = deque()
        self._running: dict[TokenSequence, Slot] = {}
        self._tasks: deque[tuple[Job, Task]] = deque()
        self._task_due = 0.0
        self._memory_sampled = 0.0

    def add(self, sequence: TokenSequence) -> None:
        self._waiting.append(sequence)

    def add_samples(self, sequences: Sequence[TokenSequence]) -> None:
        """Requests that differ only in their seeds. They arrive together, so they form the same batches every time."""
        leader, prompt = sequences[0], SharedPrompt(len(sequences[0].ids))
        for sequence in sequences:
            sequence.shared_prompt, sequence.leader = prompt, None if sequence is leader else leader
        self._waiting += sequences

    def add_task(self, job: Job, task: Task) -> None:
        """Tasks take turns, and get half of the time while there are requests. One is closed when its job ends."""
        self._tasks.append((job, task))

    def step(self) -> bool:
        """Advance the requests, and return whether any is left."""
        for batch in self._schedule():
            if (logits := self._run(batch)) is not None:
                self._postprocess(batch, logits)
        self._retire()
        if self._tasks:
            self._advance_a_task()
        return bool(self._waiting or self._running or self._tasks)

    def cached_tokens(self) -> int:
        """Any thread may ask."""
        return sum(len(slot.tokens) for slot in self._slots) - self._stored_once(self._slots)

    def close(self) -> None:
        for _, task in self._tasks:
            _close(task)
        self.engine.close()

    # Schedule

    def _schedule(self) -> Iterator[Batch]:
        """A token for every decoding sequence, then a little prefill. Each chunk is chosen once the last has run."""
        self._retire()
        for sequence in self._unfinished():
            if sequence.rewind_to is None and self._is_long(sequence) != self._running[sequence].regime.long:
                sequence.replace_from(sequence.fed, sequence.ids[sequence.fed :])
            if sequence.rewind_to is not None:
                self._rewind(sequence, sequence.rewind_to)
        self._make_room()
        decoding = [sequence for sequence in self._unfinished() if sequence.fed >= sequence.n_prefill]
        decoding.sort(key=lambda sequence: self._running[sequence].number)
        batches: dict[object, Batch] = {}
        for sequence in decoding:
            tokens = sequence.ids[-1:] + (self._draft(sequence) if len(decoding) == 1 else [])
            context = sequence.context
            batch = batches.setdefault(context if self._splits_by_context or not context else scales_of(context), {})
            batch[sequence] = Feed(self._running[sequence].number, tokens, len(tokens), sequence.context)
        yield from batches.values()
        budget = _CHUNKS_A_STEP * self.engine.chunk
        while budget > 0 and (next_up := self._next_to_prefill()):
            slot, start = self._running[next_up], next_up.fed
            end = slot.chunk_end(next_up, start, self.engine.chunk)
            n_rows = (
                0 if next_up.capture and tile_at(next_up.ids, start) else max(0, end - max(start, next_up.first_row))
            )
            yield {next_up: Feed(slot.number, next_up.ids[start:end], n_rows, next_up.context, next_up.capture)}
            budget -= end - start
        if self._waiting and self._waiting[0].leader:
            self._next_to_prefill()  # samples copy their prompt before it grows, since some caches cannot be rewound

    def _unfinished(self) -> list[TokenSequence]:
        return [sequence for sequence in self._running if not sequence.job.done]

    def _is_long(self, sequence: TokenSequence) -> bool:
        """Whether LongRoPE gives it the long factors. They hold for every token, so a change means a new prefill."""
        if self._short_context is None:
            return False
        prefilling = sequence.rewind_to is not None or sequence.fed < sequence.n_prefill
        return (sequence.n_prefill if prefilling else len(sequence.ids)) > self._short_context

    def _regime(self, sequence: TokenSequence) -> Regime:
        return Regime(sequence.context, sequence.capture is not None, self._is_long(sequence), sequence.guessing)

    def _draft(self, sequence: TokenSequence) -> list[int]:
        if sequence.drafter is None:
            return []
        room = min(self.engine.pool - self.cached_tokens(), self.engine.n_ctx - sequence.fed, self.engine.chunk)
        if self._short_context is not None and not self._is_long(sequence):
            room = min(room, self._short_context - len(sequence.ids))
        return sequence.drafter.guess(sequence.ids, room - 1)

    def _next_to_prefill(self) -> TokenSequence | None:
        """Prompts are prefilled one at a time, so that each can reuse those before it. What fits is admitted."""
        while True:
            for sequence in self._unfinished():
                if sequence.rewind_to is not None:
                    return None
                if sequence.fed < sequence.n_prefill:
                    return sequence
            self._retire()
            while self._waiting and self._has_ended(self._waiting[0]):
                self._waiting.popleft()
            if not (self._waiting and self._free):
                return None
            room = self.engine.pool - self._tokens_needed() - _HEADROOM * (len(self._running) + 1)
            holder = self._holder(self._waiting[0], self._running.values())
            spared = self._stored_once([holder, holder]) if holder else 0  # in one more copy
            if self._running and len(self._waiting[0].ids) - spared > room:
                return None
            sequence = self._waiting.popleft()
            if isinstance(sequence.given, TreePrompt):
                self._admit_from_tree(sequence, sequence.given)
            elif holder := self._holder(sequence, [*sorted(self._free, key=_number), *self._running.values()]):
                self._fork(sequence, holder)
            else:
                self._admit(sequence)

    def _has_ended(self, waiting: TokenSequence) -> bool:
        if waiting.leader and not waiting.job.done:
            with _ending_on_error(waiting):
                waiting.answer_from(waiting.leader)
        return waiting.job.done

    def _holder(self, sequence: TokenSequence, slots: Iterable[Slot]) -> Slot | None:
        """For a sample that has not begun, the first of these slots that has its prompt."""
        return (
            next((slot for slot in slots if slot.prompt is sequence.shared_prompt), None) if sequence.leader else None
        )

    def _fork(self, sequence: TokenSequence, source: Slot) -> None:
        """Admit a sample with its prompt read, and draw its first token from the logits that were kept."""
        prompt = cast(SharedPrompt, source.prompt)
        self._place(sequence, source if source in self._free else min(self._free, key=_number), source, prompt.length)
        sequence.job.cached_tokens = sequence.job.prefilled = sequence.fed
        if sequence.fed == prompt.length and not sequence.job.done:
            sequence.job.prompt_time_s = 0.0
            with _ending_on_error(sequence):
                sequence.take(prompt.logits, prompt.length - 1, None)
        self._make_room()

    def _admit_from_tree(self, sequence: TokenSequence, prompt: TreePrompt) -> None:
        """Admit it with all but its last token read, so that it joins the next batch of decoding."""
        slot, job, sequence.given = min(self._free, key=_number), sequence.job, None
        self._place(sequence, slot, slot, 0)
        self._make_room()
        try:
            if prompt.tree.load(prompt.branch, cast(ReadsTrees, self.engine), slot.number, sequence.context, job):
                slot.tokens = sequence.ids[:-1]
                sequence.fed = sequence.n_prefill = job.prefilled = len(slot.tokens)
        except Exception as error:
            self._fail([sequence], error)

    def _admit(self, sequence: TokenSequence) -> None:
        """Give it a slot, and the longest cached prefix that it may use: that slot's own, or a running one's."""
        alone = not self._running and all(each.leader is sequence for each in self._waiting)
        regime = self._regime(sequence)

        def reusable(slot: Slot) -> int:
            if slot.regime != regime:
                return 0
            if sequence.resumes or (not alone and (self._reuse or slot not in self._free)):
                return slot.shared(sequence)
            return slot.shared_exactly(sequence, self.engine.chunk) if self._reuse else 0

        # On a tie: the idle cache that this one replaces; or else an empty slot, or the oldest.
        replaced = self._idle(regime) if self._keeps == 1 else []
        slot = max(self._free, key=lambda slot: (reusable(slot), slot in replaced, not slot.tokens))
        source = max([slot, *self._running.values()], key=reusable)
        if alone and self._waiting and self._packing:
            slot = self._slots[0]  # the slots' order is that of the samples in a batch, which decides how sums round
        self._place(sequence, slot, source, reusable(source))
        if not sequence.resumes:
            for neighbour in self._idle_neighbours(regime):
                self._evict(neighbour)
        self._make_room()
        if sequence.job.cached_tokens is None:
            sequence.job.cached_tokens = sequence.job.prefilled = sequence.fed

    def _place(self, sequence: TokenSequence, slot: Slot, source: Slot, keep: int) -> None:
        """Start it in this free slot, with the first `keep` tokens of `source`."""
        self._free.remove(slot)
        self._running[sequence], sequence.job.admitted, sequence.leader = slot, True, None
        if source is not slot:
            self._rewind(sequence, 0)
            keep = keep if keep and self._copy(sequence, source) else 0
        self._rewind(sequence, keep)

    # Run

    def _run(self, batch: Batch) -> list[Sequence[Array]] | None:
        """Each feed's logits; or `None` if the engine failed, which ends these requests."""
        started = time.perf_counter()
        try:
            logits = self.engine.feed(list(batch.values()))
        except Exception as error:
            self._fail(list(batch), error)
            return None
        now = time.perf_counter()
        for sequence, feed in batch.items():
            slot, start = self._running[sequence], sequence.fed
            sequence.fed += len(feed.tokens)
            slot.tokens += feed.tokens
            slot.ahead = False
            if start < sequence.n_prefill:
                sequence.note_prefill(now - started)
                if len(self._running) == 1 and not self._idle_neighbours(slot.regime):
                    slot.note_prefill(start)
        if now - self._memory_sampled > _MEMORY_SAMPLE_S or any(each.job.peak_memory_bytes is None for each in batch):
            self._memory_sampled, used = now, self.engine.memory_bytes()
            for sequence in batch:
                sequence.job.peak_memory_bytes = max(sequence.job.peak_memory_bytes or 0, used)
        return logits

    def _advance_a_task(self) -> None:
        """A task's call takes as long as many steps, so the requests then get as much time as it took."""
        started, busy = time.perf_counter(), bool(self._running or self._waiting)
        job, task = self._tasks[0]
        if not job.done:
            if busy and started < self._task_due:
                return
            try:
                next(task)
            except StopIteration:
                job.finish(StopReason.COMPLETED)
            except Exception as error:
                job.finish(StopReason.ERROR, self._failure(error))
            self._task_due = 2 * time.perf_counter() - started
        self._tasks.rotate(-1)
        if job.done:
            _close(self._tasks.pop()[1])

    # Postprocess

    def _postprocess(self, batch: Batch, logits: list[Sequence[Array]]) -> None:
        for (sequence, feed), rows in zip(batch.items(), logits, strict=True):
            queue = partial(self._queue, self._running[sequence]) if self._ahead else None
            with _ending_on_error(sequence):
                if (prompt := sequence.shared_prompt) and prompt.logits is None and sequence.fed == prompt.length:
                    prompt.logits = rows[-1] + 0  # a copy, since the engine reuses its memory
                    self._running[sequence].prompt = prompt
                if sequence.fed > sequence.n_prefill and feed.rows > 1:
                    self._verify_draft(sequence, feed.tokens[1:], rows)
                elif feed.capture and feed.rows:
                    cast(CaptureSequence, sequence).take_chunk(feed, rows[-1], cast(Inspects, self.engine))
                else:
                    for position, row in enumerate(rows, sequence.fed - len(rows)):
                        sequence.take(row, position, queue)

    def _verify_draft(self, sequence: TokenSequence, draft: Sequence[int], rows: Sequence[Array]) -> None:
        """Tokens are sampled as ever. For as long as they are the drafted ones, the next row is already there."""
        start, job = sequence.fed - len(rows), sequence.job
        for accepted, row in enumerate(rows):
            sequence.fed = start + accepted + 1
            job.drafted += bool(accepted)
            sequence.take(row, start + accepted, None)
            if job.done or sequence.rewind_to is not None:
                return
            if sequence.ids[-1:] != draft[accepted : accepted + 1]:
                break
        assert sequence.drafter is not None
        sequence.drafter.learn(accepted)
        self._rewind(sequence, keep := sequence.fed)
        if sequence.fed < keep:
            job.notes.append("Drafting was switched off, since this model's cache cannot take back a wrong guess.")
            sequence.drafter.cannot_rewind(start + len(rows))
            sequence.drafter, sequence.n_prefill, sequence.first_row = None, keep + 1, keep

    def _queue(self, slot: Slot, token: Array) -> None:
        if self._ahead:
            slot.ahead = True
            self._ahead.queue(slot.number, token)

    def _retire(self) -> None:
        """Free the slots of finished requests."""
        for sequence in [sequence for sequence in self._running if sequence.job.done]:
            self._free.append(slot := self._running.pop(sequence))
            # Alone, a cancelled request is about to be edited and run again, so its prompt is worth keeping.
            # So is a capture's, which the next one carries on from.
            alone = not (self._running or self._waiting)
            wanted = (alone and slot.chunk_ends) or (sequence.capture and sequence.resumes)
            if sequence.job.stop_reason == StopReason.USER and not wanted:
                self._evict(slot)
            for older in self._idle(slot.regime)[: -self._keeps]:
                self._evict(older)

    def _fail(self, sequences: list[TokenSequence], error: Exception) -> None:
        for sequence in sequences:
            self._evict(self._running[sequence])
            sequence.job.finish(StopReason.ERROR, self._failure(error))

    def _failure(self, error: Exception) -> NbkitError:
        cure = "The model is still loaded; if this happens again, try a shorter prompt or another backend."
        return detached(error, EngineError, f"The {self.engine.info.backend} engine failed", cure)

    # The KV cache

    def _idle(self, regime: Regime) -> list[Slot]:
        """The idle caches for the same use, oldest first."""
        return [slot for slot in self._free if slot.tokens and slot.regime.use == regime.use]

    def _idle_neighbours(self, regime: Regime) -> list[Slot]:
        """The idle caches beside which a request would not do the arithmetic of a cold run."""
        if self._packing is None or (buffer := self._packing.buffer_of(*regime.place)) is None:
            return []
        return [slot for slot in self._free if slot.tokens and self._packing.buffer_of(*slot.regime.place) == buffer]

    def _tokens_needed(self) -> int:
        apart = sum(max(len(slot.tokens), len(sequence.ids)) + 1 for sequence, slot in self._running.items())
        return apart - self._stored_once(self._running.values())

    def _stored_once(self, slots: Iterable[Slot]) -> int:
        """The tokens of these slots that take no room: in one buffer, copies of a prompt share its cells."""
        if not (packing := self._packing):
            return 0
        prompts = [
            each for slot in slots if (each := slot.prompt) and packing.buffer_of(*slot.regime.place) is not None
        ]
        return sum(each.length for each in prompts) - sum(each.length for each in set(prompts))

    def _make_room(self) -> None:
        """When the pool is full, idle caches go first. Then the newest request is preempted, and recomputed later."""
        while self._tokens_needed() + sum(len(slot.tokens) for slot in self._free) > self.engine.pool:
            if idle := next((slot for slot in self._free if slot.tokens), None):
                self._evict(idle)
            elif len(self._running) > 1:
                sequence, slot = self._running.popitem()
                self._evict(slot)
                self._free.append(slot)
                if not sequence.job.done:
                    sequence.preempt()
                    self._waiting.appendleft(sequence)
            else:
                return

    def _evict(self, slot: Slot) -> None:
        with suppress(Exception):  # it is rewound again before its next use, where a failure is reported
            self.engine.rewind(slot.number, 0)
        slot.truncate(0)

    def _copy(self, sequence: TokenSequence, source: Slot) -> bool:
        slot = self._running[sequence]
        try:
            if self.engine.copy(source.number, slot.number):
                slot.tokens, slot.ahead = list(source.tokens), True  # so that it is rewound in any case
                if sequence.shared_prompt:  # whichever sample ends last leaves the prompt for the next request
                    slot.prompt, slot.chunk_ends = source.prompt, list(source.chunk_ends)
        except Exception as error:
            self._fail([sequence], error)
        return bool(slot.tokens)

    def _rewind(self, sequence: TokenSequence, keep: int) -> None:
        """Keep at most this many of its slot's tokens, and none that were computed under another regime."""
        slot, regime = self._running[sequence], self._regime(sequence)
        kept = keep = keep if regime == slot.regime else 0
        try:
            if not keep or slot.ahead or keep < len(slot.tokens):
                kept = self.engine.rewind(slot.number, keep)
            if 0 < kept < keep and kept not in slot.chunk_ends:
                kept = self.engine.rewind(slot.number, 0)
            if self._rescaling and regime.long != slot.regime.long:
                slot.first_chunk = self._rescaling.rescale(slot.number, regime.long)
        except Exception as error:
            self._fail([sequence], error)
            return
        slot.truncate(kept)
        slot.regime, sequence.fed, sequence.rewind_to = regime, kept, None


@contextmanager
def _ending_on_error(sequence: TokenSequence) -> Iterator[None]:
    try:
        yield
    except NotFiniteError:
        sequence.job.finish(StopReason.ERROR, NotFiniteError.under(sequence.context))
    except BaseException as error:
        # Such as one from the caller's `accept`. Its frames hold views of the engine's own memory.
        traceback.clear_frames(error.__traceback__)
        sequence.job.finish(StopReason.ERROR, error)


def _number(slot: Slot) -> int:
    return slot.number


def _close(task: Task) -> None:
    with suppress(Exception):  # its job has ended, and the other jobs must not
        task.close()
