"""Answering rows with a model in this process."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

from nbkit.core import interrupts
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.messages import Prompt
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob, Job
from nbkit.media.parts import Opened
from nbkit.models.client import LLMClient
from nbkit.models.mapping.prompts import Parts, decoded
from nbkit.models.window import job_window
from nbkit.results.rows import Row

_IMAGE_WEIGHT = 3  # in rows of text, and one more for each megapixel

Tasks: TypeAlias = Iterable[tuple[int, Parts]]
"""The position and the prompt of each row to answer."""
Record: TypeAlias = Callable[[int, Row], None]
Tick: TypeAlias = Callable[[], None]


def answer_rows(
    client: LLMClient, config: GenerationConfig, tasks: Tasks, record: Record, tick: Tick = lambda: None
) -> None:
    """Give each row to `record` as it ends, on the caller's thread. `config` is settled. `tick` is called often."""

    def ended(position: int, job: GenerationJob) -> None:
        require_uncancelled(job)
        record(position, Row.of(job.result(), job.error))

    options_work = False
    with job_window(tick=tick) as window:
        for position, parts in window.paced(tasks):
            try:
                job = client.submit(row_prompt(client, parts), config)
            except NbkitError as error:
                row = failed_row(client, error)
                if not options_work:
                    _raise_if_from_options(client, config, error)
                record(position, row)
            else:
                weight = 1 + sum(_IMAGE_WEIGHT + image.width * image.height / 1e6 for image in job.images)
                window.add(job, partial(ended, position), weight)
            options_work = True


def row_prompt(client: LLMClient, parts: Parts) -> Prompt:
    opened = [part if isinstance(part, str) else Opened(decoded(part, client.max_pixels)) for part in parts]
    return client.check_prompt(opened or "")


def failed_row(client: LLMClient, error: BaseException) -> Row:
    """The row for an error. If an interrupt or a closed model is behind it, that is raised instead."""
    interrupts.check()
    client.runner()
    return Row.failed(error)


def require_uncancelled(job: Job) -> None:
    """A cancelled job leaves its row undone. While the run goes on, only closing the model cancels one."""
    if job.stop_reason is StopReason.USER:
        raise NbkitError(f"{job.model.label} was closed before the last row. Load it again.")


def _raise_if_from_options(client: LLMClient, config: GenerationConfig, error: NbkitError) -> None:
    """An error that any prompt would get, such as a bad grammar, is not the row's."""
    try:
        client.runner().check(config)
    except InputError as general:
        if str(general) == str(error):
            raise error from None
