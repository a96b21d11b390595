"""Reading a job from the caller's thread: token by token, or at its end."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator

from nbkit.core import interrupts, progress
from nbkit.core.interrupts import POLL_S
from nbkit.core.tokens import Token
from nbkit.decoding.jobs import GenerationJob, Job
from nbkit.results.generation import Generation
from nbkit.views.live import in_jupyter, passing_progress

_QUIET_S = 2.0  # a prefill shorter than this shows no progress


@interrupts.watched()
def wait_for(job: Job, timeout: float = math.inf) -> bool:
    """Wait for the end and raise the job's error, or return `False` at the timeout. An interrupt cancels the job."""
    deadline = job.elapsed() + timeout
    try:
        with passing_progress():
            while not job.wait(min(POLL_S, max(0, deadline - job.elapsed()))):
                if job.elapsed() >= deadline:
                    return False
                if job.elapsed() <= _QUIET_S:
                    continue
                if not (isinstance(job, GenerationJob) and job.count):
                    progress.report(job.progress())
                elif not in_jupyter():  # where no magic streams the answer
                    progress.report(progress.Progress(f"Generating, {job.count:,} tokens so far"))
    except BaseException:
        job.cancel()
        raise
    if job.error is not None:
        raise job.error
    return True


class Stream:
    """The tokens of an answer as they arrive. Leaving a loop over it, or dropping it, cancels the answer."""

    def __init__(self, job: GenerationJob, model: object) -> None:
        self._job = job
        self._model = model  # a model closes when nothing refers to it
        self._next = 0
        job.when_done(weakref.finalize(self, interrupts.finalize, job.cancel).detach)

    def __iter__(self) -> Iterator[Token]:
        try:
            while (token := next(self, None)) is not None:
                yield token
        finally:
            interrupts.finalize(self.close)

    def __next__(self) -> Token:
        try:
            while not self._job.wait_for_token(self._next, POLL_S):
                pass
        except BaseException:
            self.close()
            raise
        if self._next == len(self._job.tokens):
            if isinstance(self._job.error, StopIteration):
                raise RuntimeError("accept raised StopIteration") from self._job.error
            raise self._job.error or StopIteration
        self._next += 1
        return self._job.tokens[self._next - 1]

    def result(self) -> Generation:
        """Wait for the end. After a cancel or an error, this is the answer so far."""
        if not self._job.done:
            wait_for(self._job)
        return self._job.result()

    def close(self) -> None:
        self._job.cancel()
