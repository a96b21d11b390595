"""Many prompts, a window of them at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nbkit.core import interrupts, progress
from nbkit.decoding.jobs import GenerationJob
from nbkit.decoding.worker import POLL_S
from nbkit.results.views.live import passing_progress

WINDOW = 128  # twice the most that an engine runs at once


@interrupts.watched()
def run_all(prompts: Sequence[Any], start: Callable[[Any], GenerationJob], jobs: list[GenerationJob]) -> None:
    """Fill `jobs`, in order, and wait for them. What is still running at an error or interrupt is cancelled."""
    unfinished: list[GenerationJob] = []
    try:
        with passing_progress():
            while unfinished or len(jobs) < len(prompts):
                while len(unfinished) < WINDOW and len(jobs) < len(prompts):
                    interrupts.check()
                    unfinished.append(start(prompts[len(jobs)]))
                    jobs.append(unfinished[-1])
                if not unfinished[0].wait(POLL_S) and jobs[0].elapsed() > 1:
                    done = len(jobs) - len(unfinished)
                    progress.report(progress.Progress(f"Answering {len(prompts):,} prompts", done, len(prompts)))
                unfinished = [job for job in unfinished if not job.done]
    finally:
        for job in unfinished[::-1]:
            job.cancel()
