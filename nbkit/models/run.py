"""A request that runs in the background."""

from __future__ import annotations

import asyncio
import math
import uuid
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from nbkit.core import checks, interrupts
from nbkit.core.errors import NbkitError
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob
from nbkit.models.stream import wait_for
from nbkit.results.generation import Generation


class StillRunningError(NbkitError, TimeoutError):
    """A wait for a run timed out."""


class Run:
    """A request that runs in the background, from `LLM.submit`. Wait for it with `result()`, or `await` it.

    Attributes:
        id: A short random name for it.

    Examples:
        >>> runs = [llm.submit(f"{n} + {n} =", raw=True, max_tokens=2) for n in (1, 2)]
        >>> [run.result().prompt for run in runs]
        ['1 + 1 =', '2 + 2 =']
    """

    def __init__(self, job: GenerationJob, model: object) -> None:
        self.id = uuid.uuid4().hex[:12]
        self._job = job
        self._model = model  # a model closes when nothing refers to it
        try:
            interrupts.check()
        except BaseException:  # nobody will get this run, to cancel it
            job.cancel()
            raise

    def done(self) -> bool:
        """Whether it has ended: with an answer, with an error, or by being cancelled.

        Examples:
            >>> run = llm.submit("Hi", max_tokens=2)
            >>> _ = run.result()
            >>> run.done()
            True
        """
        return self._job.done

    def cancel(self) -> bool:
        """End it now. `result()` then gives the answer so far.

        Returns:
            Whether it was still running.

        Examples:
            >>> run = llm.submit("Tell a long story.", min_tokens=500)
            >>> run.cancel()
            True
            >>> print(run.result().stop_reason)
            user
        """
        running = not self._job.done
        self._job.cancel()
        return running and self._job.stop_reason == StopReason.USER

    @interrupts.watched()
    def result(self, timeout: float | None = None) -> Generation:
        """Wait for the answer, or raise its error. An interrupt cancels the request.

        Args:
            timeout: The most seconds to wait. After that a `TimeoutError` is raised, and the request goes on.

        Examples:
            >>> llm.submit("The capital of France is", raw=True, temperature=0, max_tokens=1).result(timeout=60).text
            ' Paris'
        """
        limit = math.inf if timeout is None else checks.real("timeout", timeout, -math.inf, math.inf)
        if not wait_for(self._job, limit):
            raise StillRunningError(f"Run {self.id} is still going after {limit:g} s. Wait again, or cancel.")
        return self._job.result()

    def __await__(self) -> Generator[Any, None, Generation]:
        return self._awaited().__await__()

    def __repr__(self) -> str:
        state = self._job.stop_reason or ("running" if self._job.admitted else "waiting")
        return f"<Run {self.id}: {state}, {len(self._job.tokens)} tokens>"

    async def _awaited(self) -> Generation:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(ended.set)

        self._job.when_done(wake)
        try:
            await ended.wait()
        finally:
            self._job.cancel()
        return self.result()
