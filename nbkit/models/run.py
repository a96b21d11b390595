"""A request that runs in the background."""

from __future__ import annotations

import asyncio
import math
import time
import uuid
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from nbkit.core import checks, interrupts
from nbkit.core.errors import NbkitError
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob
from nbkit.decoding.worker import POLL_S
from nbkit.models.stream import wait_for
from nbkit.results.generation import Generation


class StillRunningError(NbkitError, TimeoutError):
    """A wait for a run timed out."""


class Run:
    """What `LLM.submit` returns. Wait for it with `result()`, or `await` it."""

    def __init__(self, job: GenerationJob, owner: object) -> None:
        self.id = uuid.uuid4().hex[:12]
        self._job = job
        self._owner = owner  # a model closes when nothing refers to it
        try:
            interrupts.check()
        except BaseException:  # nobody will get this run, to cancel it
            job.cancel()
            raise

    def done(self) -> bool:
        return self._job.done

    def cancel(self) -> bool:
        """End it now, keeping the answer so far. Returns whether it was still running."""
        running = not self._job.done
        self._job.cancel()
        return running and self._job.stop_reason == StopReason.USER

    @interrupts.watched()
    def result(self, timeout: float | None = None) -> Generation:
        """Wait for the answer, or raise its error. An interrupt cancels it; a timeout leaves it running."""
        if timeout is not None:
            self._wait(checks.real("timeout", timeout, -math.inf, math.inf))
        wait_for(self._job)
        return self._job.result()

    def __await__(self) -> Generator[Any, None, Generation]:
        return self._awaited().__await__()

    def __repr__(self) -> str:
        state = self._job.stop_reason or ("running" if self._job.admitted else "waiting")
        return f"<Run {self.id}: {state}, {len(self._job.tokens)} tokens>"

    def _wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            while not self._job.wait(min(POLL_S, max(0, deadline - time.monotonic()))):
                if time.monotonic() >= deadline:
                    raise StillRunningError(f"Run {self.id} is still going after {timeout:g} s. Wait again, or cancel.")
        except KeyboardInterrupt:
            self._job.cancel()
            raise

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
