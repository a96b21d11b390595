"""Answering rows with a model in this process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from nbkit.core import interrupts
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.messages import Message, Prompt, as_messages
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob, Job
from nbkit.decoding.prompts import raw_text
from nbkit.media.parts import Opened
from nbkit.models.client import LLMClient
from nbkit.models.mapping.prompts import Parts, decoded
from nbkit.models.mapping.template import Turn
from nbkit.models.seeding import sample_seeds
from nbkit.models.window import job_window
from nbkit.results.rows import Draws, Row

_IMAGE_WEIGHT = 3  # in rows of text, and one more for each megapixel

Tasks: TypeAlias = Iterable[tuple[int, Parts]]
"""The position and the prompt of each row to answer."""
Record: TypeAlias = Callable[[int, Row | Draws], None]
Tick: TypeAlias = Callable[[], None]


def answer_rows(
    client: LLMClient,
    config: GenerationConfig,
    samples: int | None,
    tasks: Tasks,
    record: Record,
    tick: Tick = lambda: None,
) -> None:
    """Give each row to `record` as it ends, on the caller's thread. `config` is settled. `tick` is called often.

    With `samples`, that is its `Draws`, or else the first sample that failed: a vote is never short of one.
    """

    def start(prompt: Prompt) -> list[GenerationJob]:
        if samples is None:
            return [client.submit(prompt, config)]
        return client.submit_samples(prompt, config, sample_seeds(config.seed, samples))

    def ended(position: int, drawn: dict[int, Row], number: int, job: GenerationJob) -> None:
        require_uncancelled(job)
        drawn[number] = row = Row.of(job.result(), job.error)
        if samples is None:
            record(position, row)
        elif len(drawn) == samples:
            rows = [drawn[at] for at in range(samples)]
            failed = [replace(each, seed=rows[0].seed) for each in rows if each.stop_reason == StopReason.ERROR]
            record(position, failed[0] if failed else Draws.of(rows))

    options_work = False
    with job_window(tick=tick) as window:
        for position, parts in window.paced(tasks):
            try:
                jobs = start(row_prompt(client, parts))
            except NbkitError as error:
                row = failed_row(client, error)
                if not options_work:
                    _raise_if_from_options(client, config, error)
                record(position, row)
            else:
                images = sum(_IMAGE_WEIGHT + image.width * image.height / 1e6 for image in jobs[0].images)
                drawn: dict[int, Row] = {}
                with interrupts.held():  # a job that is not in the window would not be cancelled
                    for number, job in enumerate(jobs):
                        window.add(job, partial(ended, position, drawn, number), 1 + images / len(jobs))
            options_work = True


def row_prompt(client: LLMClient, parts: Parts) -> Prompt:
    prompt: list[Any] = []
    content = prompt
    for part in parts:
        if isinstance(part, Turn):
            prompt.append({"content": (content := []), **part.fields})
        else:
            content.append(part if isinstance(part, str) else Opened(decoded(part, client.max_pixels)))
    return client.check_prompt(prompt or "")


def check_turns(client: LLMClient, turns: Sequence[Message], config: GenerationConfig) -> None:
    """Refuse a template's chat messages if no row could be sent in them."""
    messages = as_messages([{"content": "Hello", **turn} for turn in turns], config.system)
    encoder = client.runner().encoder
    if config.raw or (encoder and not encoder.has_template):
        raw_text(messages, config, "raw is set" if config.raw else "this model has no chat template")
    elif encoder:
        encoder.template.frame(messages, config)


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
