"""What a model's requests are doing."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass

from nbkit.decoding.jobs import AnyJob, GenerationJob, Job


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot of one model's requests, from `LLM.stats`.

    A variant counts its own requests, and its parent does not count them. The KV cache is the one that they share.

    Attributes:
        running: Requests that are being computed.
        waiting: Requests that are queued.
        finished: Requests that have ended since the model was loaded, however they ended.
        generated_tokens: Tokens generated since the model was loaded.
        cache_tokens: Tokens in the KV cache; `None` for a server.
        cache_capacity: Tokens that the KV cache can hold; `None` for a server.
        tokens_per_second: Of all requests together, prefill included, since the model last went from idle to busy.

    Examples:
        >>> before = llm.stats
        >>> _ = llm.generate("Count to ten.", temperature=0, max_tokens=3)
        >>> llm.stats.generated_tokens - before.generated_tokens
        3
    """

    running: int
    waiting: int
    finished: int
    generated_tokens: int
    cache_tokens: int | None
    cache_capacity: int | None
    tokens_per_second: float | None

    @property
    def cache_use(self) -> float | None:
        """The share of the KV cache that is in use, from 0 to 1; `None` for a server.

        Examples:
            >>> _ = llm.generate("Hi", max_tokens=1)
            >>> 0 < llm.stats.cache_use < 1
            True
        """
        return None if self.cache_tokens is None or not self.cache_capacity else self.cache_tokens / self.cache_capacity


class StatsRecorder:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: set[Job] = set()
        self._finished = self._tokens = self._tokens_before = 0
        self._began = self._ended = 0.0

    def watch(self, job: AnyJob) -> AnyJob:
        with self._lock:
            if not self._open:
                self._began, self._tokens_before = time.perf_counter() - job.elapsed(), self._tokens
            self._open.add(job)
        job.when_done(lambda: self._close(job))
        return job

    def stats(self, cache_tokens: int | None, cache_capacity: int | None) -> Stats:
        with self._lock:
            running = sum(job.admitted for job in self._open)
            tokens = self._tokens + sum(map(_generated, self._open))
            recent = tokens - self._tokens_before
            busy_s = (time.perf_counter() if self._open else self._ended) - self._began
            return Stats(
                running=running,
                waiting=len(self._open) - running,
                finished=self._finished,
                generated_tokens=tokens,
                cache_tokens=cache_tokens,
                cache_capacity=cache_capacity,
                tokens_per_second=recent / busy_s if recent and busy_s > 0 else None,
            )

    def _close(self, job: Job) -> None:
        with self._lock:
            self._open.remove(job)
            self._finished += 1
            self._tokens += _generated(job)
            self._ended = time.perf_counter()


def _generated(job: Job) -> int:
    return (job.generated_tokens or job.count - job.kept) if isinstance(job, GenerationJob) else 0
