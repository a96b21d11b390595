"""Answering rows with a model in this process, a window of them at a time."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from nbkit.core import interrupts
from nbkit.core.config import GenerationConfig, SamplerConfig
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob
from nbkit.decoding.worker import POLL_S
from nbkit.models.batches import WINDOW
from nbkit.models.mapping.prompts import ImageFile, Parts
from nbkit.results.rows import Row

if TYPE_CHECKING:
    from nbkit.models.llm import LLM

_IMAGE_WEIGHT = 3  # in rows of text, and one more for each megapixel

Tasks: TypeAlias = Iterable[tuple[int, Parts]]
Record: TypeAlias = Callable[[int, Row], None]


@dataclass(frozen=True)
class Settings:
    """The arguments of `LLM._start_generating` that every row shares."""

    options: dict[str, Any]
    base: SamplerConfig | None = None
    preferred: bool = False

    @classmethod
    def of(cls, config: GenerationConfig, asked: Iterable[str]) -> Settings:
        """A whole config, of which the model must honour what was `asked` for."""
        return cls({name: getattr(config, name) for name in asked}, config, preferred=True)

    def start(self, llm: LLM, prompt: object) -> GenerationJob:
        return llm._start_generating(prompt, self.options, self.base, preferred=self.preferred)


class _Open(NamedTuple):
    job: GenerationJob
    weight: float


class Answering:
    """Gives each row to `record` as it ends, on the caller's thread, and calls `tick` while it waits."""

    def __init__(self, llm: LLM, settings: Settings, record: Record, tick: Callable[[], None] = lambda: None) -> None:
        self._llm, self._settings, self._record, self._tick = llm, settings, record, tick
        self._open: dict[int, _Open] = {}
        self._ended: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._settings_work = False

    @interrupts.held()
    def run(self, tasks: Tasks) -> None:
        """At an interrupt or an error, what is running is cancelled, and what has ended is still recorded."""
        try:
            self._answer(tasks)
        finally:
            for each in reversed(self._open.values()):
                each.job.cancel()
            for position, each in self._open.items():
                if each.job.stop_reason != StopReason.USER:
                    with suppress(NbkitError):
                        self._record(position, _row(each.job))

    @interrupts.watched()
    def _answer(self, tasks: Tasks) -> None:
        for position, parts in tasks:
            self._start(position, parts)
            self._collect(0)
            while sum(each.weight for each in self._open.values()) >= WINDOW:
                self._collect(POLL_S)
        while self._open:
            self._collect(POLL_S)

    def _start(self, position: int, parts: Parts) -> None:
        try:
            prompt = [part.opened(self._llm._max_pixels) if isinstance(part, ImageFile) else part for part in parts]
            job = self._settings.start(self._llm, prompt or "")
        except NbkitError as error:
            interrupts.check()  # a library may have made an error of it
            self._raise_if_general(error)
            self._record(position, Row.failed(error))
            return
        self._settings_work = True
        weight = 1 + sum(_IMAGE_WEIGHT + image.width * image.height / 1e6 for image in job.images)
        self._open[position] = _Open(job, weight)
        job.when_done(lambda: self._ended.put(position))

    def _raise_if_general(self, error: NbkitError) -> None:
        """An error that any prompt gets, such as a bad grammar, is not the row's."""
        self._llm._open_runner()
        if self._settings_work:
            return
        try:
            self._settings.start(self._llm, "a").cancel()
        except InputError as general:
            if str(general) == str(error):
                raise error from None
        self._settings_work = True

    def _collect(self, patience_s: float) -> None:
        with suppress(queue.Empty):
            while True:
                position, patience_s = self._ended.get(timeout=patience_s), 0
                if (job := self._open[position].job).stop_reason == StopReason.USER:
                    raise NbkitError(f"{self._llm.info.name} was closed before the last row. Load it again.")
                self._record(position, _row(job))
                del self._open[position]
        interrupts.check()
        self._tick()


def _row(job: GenerationJob) -> Row:
    return Row.of(job.result(), job.error)
