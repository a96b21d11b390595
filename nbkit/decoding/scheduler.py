"""The decode loop. Each step schedules batches, runs them on the engine, and hands their logits to the sequences."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from nbkit.decoding.admission import Admission
from nbkit.decoding.arrays import Array
from nbkit.decoding.beam_sequences import deal_beams
from nbkit.decoding.choices import ChoiceSequence
from nbkit.decoding.context import scales_of
from nbkit.decoding.engine import AppliesContexts, Engine, Feed, Inspects, RunsAhead
from nbkit.decoding.failures import ending_on_error
from nbkit.decoding.jobs import Job
from nbkit.decoding.kv_pool import KVPool
from nbkit.decoding.lookahead import Lookahead
from nbkit.decoding.multimodal import tile_at
from nbkit.decoding.packing import MOST_ROWS, FeedsTrees, Pass
from nbkit.decoding.sequences import CaptureSequence, TokenSequence
from nbkit.decoding.slots import Slot
from nbkit.decoding.tasks import Task, Tasks

_MEMORY_SAMPLE_S = 0.1
_CHUNKS_A_STEP = 2

Batch = dict[TokenSequence, Feed]
"""One call of the engine: a token for each of several sequences, or one sequence's prefill chunk or lookahead."""


class TreeCall(NamedTuple):
    """One call of an engine that `FeedsTrees`: the rest of a prompt, and some of its choices."""

    sequence: ChoiceSequence
    feed: Feed
    tree: Pass


class Scheduler:
    """Continuous batching: requests join and leave between steps. Prefill runs in fixed chunks, one a call."""

    def __init__(self, engine: Engine, *, reuse: bool = True, keeps: int = 1) -> None:
        np.seterr(all="ignore")  # for the engine's thread only: NaN logits get an error of their own
        self.engine = engine
        self._ahead = engine if isinstance(engine, RunsAhead) else None
        self._trees = engine if isinstance(engine, FeedsTrees) else None
        self._splits_by_context = isinstance(engine, AppliesContexts) and not engine.mixes_contexts
        self._pool = KVPool(engine, keeps)
        self._admission = Admission(self._pool, reuse=reuse)
        self._lookahead = Lookahead(self._pool)
        self._tasks = Tasks(engine)
        self._memory_sampled = 0.0

    def add(self, sequence: TokenSequence) -> None:
        self._admission.add(sequence)

    def add_samples(self, sequences: Sequence[TokenSequence]) -> None:
        self._admission.add_samples(sequences)

    def add_task(self, job: Job, task: Task) -> None:
        self._tasks.add(job, task)

    def step(self) -> bool:
        """Advance the requests, and return whether any is left."""
        for call in self._schedule():
            if isinstance(call, TreeCall):
                self._run_tree(*call)
            elif (logits := self._run(call)) is not None:
                self._postprocess(call, logits)
        self._admission.retire()
        busy = bool(self._admission.waiting or self._pool.running)
        if self._tasks:
            self._tasks.advance(busy=busy)
        return busy or bool(self._tasks)

    def cached_tokens(self) -> int:
        """Any thread may ask."""
        return self._pool.cached_tokens()

    def close(self) -> None:
        self._tasks.close()
        self.engine.close()

    # Schedule

    def _schedule(self) -> Iterator[Batch | TreeCall]:
        """A token for every decoding sequence, then a little prefill. Each chunk is chosen once the last has run."""
        pool = self._pool
        self._admission.retire()
        for sequence in pool.unfinished():
            if sequence.rewind_to is None and pool.is_long(sequence) != pool.running[sequence].regime.long:
                sequence.replace_from(sequence.fed, sequence.ids[sequence.fed :])
            if sequence.rewind_to is not None:
                pool.rewind(sequence, sequence.rewind_to)
        self._admission.make_room()
        decoding = [each for each in pool.unfinished() if each.fed >= each.n_prefill and not each.waits]
        decoding.sort(key=lambda sequence: pool.running[sequence].number)
        batches: dict[object, Batch] = {}
        for sequence in decoding:
            tokens = sequence.ids[-1:] + (self._lookahead.tokens(sequence) if len(decoding) == 1 else [])
            context = sequence.context
            batch = batches.setdefault(context if self._splits_by_context or not context else scales_of(context), {})
            batch[sequence] = Feed(pool.running[sequence].number, tokens, len(tokens), sequence.context)
        yield from batches.values()
        self._deal_beams()
        budget = _CHUNKS_A_STEP * self.engine.chunk
        while budget > 0 and (next_up := self._admission.next_to_prefill()):
            slot, start = pool.running[next_up], next_up.fed
            end = slot.chunk_end(next_up, start, self.engine.chunk)
            n_rows = (
                0 if next_up.capture and tile_at(next_up.ids, start) else max(0, end - max(start, next_up.first_row))
            )
            feed = Feed(slot.number, next_up.ids[start:end], n_rows, next_up.context, next_up.capture)
            with_tree = self._with_tree(next_up, feed) if end == len(next_up.ids) else None
            yield with_tree or {next_up: feed}
            self._deal_beams()
            budget -= end - start + (len(with_tree.tree.tokens) if with_tree else 0)
        self._admission.admit_samples()

    def _deal_beams(self) -> None:
        if deal_beams(self._pool):
            self._admission.make_room()

    def _with_tree(self, sequence: TokenSequence, feed: Feed) -> TreeCall | None:
        """In place of a prompt's last chunk. Its last token is the tree's root, so the sequence stays in prefill."""
        if not (self._trees and isinstance(sequence, ChoiceSequence)) or tile_at(feed.tokens, 0):
            return None
        engine, pool, trees, stem = self.engine, self._pool, self._trees, len(sequence.ids) - 1
        size = min(engine.chunk, MOST_ROWS, engine.pool - pool.cached_tokens() - (stem - sequence.fed))
        reach = engine.n_ctx if pool.is_long(sequence) else pool.short_context or engine.n_ctx
        tree = sequence.next_tree(size, reach, lambda used: trees.most_paths(feed.sequence, stem + used))
        return TreeCall(sequence, feed._replace(tokens=feed.tokens[:-1], rows=0), tree) if tree else None

    # Run

    def _run(self, batch: Batch) -> list[Sequence[Array]] | None:
        """Each feed's logits; or `None` if the engine failed, which ends these requests."""
        started = time.perf_counter()
        try:
            logits = self.engine.feed(list(batch.values()))
        except Exception as error:
            self._pool.fail(list(batch), error)
            return None
        now = time.perf_counter()
        for sequence, feed in batch.items():
            slot, start = self._pool.running[sequence], sequence.fed
            self._pool.note_fed(sequence, feed.tokens)
            if start < sequence.n_prefill:
                sequence.note_prefill(now - started)
                if len(self._pool.running) == 1 and not self._pool.idle_neighbours(slot.regime):
                    slot.note_prefill(start)
        self._sample_memory([sequence.job for sequence in batch], now)
        return logits

    def _run_tree(self, sequence: ChoiceSequence, feed: Feed, tree: Pass) -> None:
        """A cold run of another request would not make this call, so the slot does not note it as a chunk."""
        started = time.perf_counter()
        try:
            rows = cast(FeedsTrees, self._trees).feed_tree(feed, tree)
        except Exception as error:
            self._pool.fail([sequence], error)
            return
        now, of_prompt = time.perf_counter(), (len(feed.tokens) + 1) / (len(feed.tokens) + len(tree.tokens))
        self._pool.note_fed(sequence, feed.tokens)
        sequence.note_prefill(of_prompt * (now - started))
        self._sample_memory([sequence.job], now)
        with ending_on_error(sequence):
            sequence.take_tree(tree, rows)

    def _sample_memory(self, jobs: list[Job], now: float) -> None:
        if now - self._memory_sampled > _MEMORY_SAMPLE_S or any(job.peak_memory_bytes is None for job in jobs):
            self._memory_sampled, used = now, self.engine.memory_bytes()
            for job in jobs:
                job.peak_memory_bytes = max(job.peak_memory_bytes or 0, used)

    # Postprocess

    def _postprocess(self, batch: Batch, logits: list[Sequence[Array]]) -> None:
        for (sequence, feed), rows in zip(batch.items(), logits, strict=True):
            queue = partial(self._queue, self._pool.running[sequence]) if self._ahead else None
            with ending_on_error(sequence):
                if (prompt := sequence.shared_prompt) and prompt.logits is None and sequence.fed == prompt.length:
                    prompt.logits = rows[-1] + 0  # a copy, since the engine reuses its memory
                    self._pool.running[sequence].prompt = prompt
                if sequence.fed > sequence.n_prefill and feed.rows > 1:
                    self._lookahead.verify(sequence, feed.tokens[1:], rows)
                elif feed.capture and feed.rows:
                    cast(CaptureSequence, sequence).take_chunk(feed, rows[-1], cast(Inspects, self.engine))
                else:
                    for position, row in enumerate(rows, sequence.fed - len(rows)):
                        sequence.take(row, position, queue)

    def _queue(self, slot: Slot, token: Array) -> None:
        if self._ahead:
            slot.ahead = True
            self._ahead.queue(slot.number, token)
