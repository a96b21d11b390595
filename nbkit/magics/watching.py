"""Showing a cell's work while it runs, and ending the cell cleanly."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from IPython.core.error import UsageError

from nbkit.core import interrupts
from nbkit.core.errors import NbkitError
from nbkit.decoding.jobs import GenerationJob, Job
from nbkit.results.views.live import FRAME_S, LiveOutput
from nbkit.results.views.markup import visible
from nbkit.results.views.pictures import gallery
from nbkit.results.views.scales import Scale
from nbkit.results.views.streaming import StreamingView, progress_view

_CPU_FRAME_S = 0.2  # each frame takes some milliseconds from the model's own cores


@contextmanager
def cell_output() -> Iterator[LiveOutput]:
    """A live output. An nbkit error or an interrupt still halts Run All, but shows as one line."""
    output = LiveOutput()
    try:
        with interrupts.held():
            try:
                with interrupts.watched(), output.showing_progress():
                    yield output
            finally:
                output.finish(None)
    except NbkitError as error:
        raise UsageError(visible(str(error))) from None
    except KeyboardInterrupt as interrupt:
        interrupt._render_traceback_ = lambda: ["KeyboardInterrupt"]  # type: ignore[attr-defined]
        raise


def watch(job: Job, output: LiveOutput, scale: Scale | None, hints: Sequence[str], keep: Callable[[], None]) -> None:
    """Draw a job until it ends. `keep` runs on what there is, before an interrupt or error is raised."""
    try:
        pictures = gallery(job.images if isinstance(job, GenerationJob) else [])
        view = StreamingView(job.model, scale, hints, pictures)
        while not job.wait(_CPU_FRAME_S if job.model.device == "cpu" else FRAME_S):
            streaming = isinstance(job, GenerationJob) and job.tokens
            output.update(view.of(job.tokens) if streaming else progress_view(job.progress(), hints, pictures))
    finally:
        with interrupts.held():
            job.cancel()
            if job.tokens or job.error is None:
                keep()
    if job.error is not None:
        raise job.error
