"""One run over a frame: which rows are done, where they are kept, and how it is going."""

from __future__ import annotations

import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol

from nbkit.core import checks, interrupts
from nbkit.core.config import GenerationConfig, build, changed_options, with_temperature
from nbkit.core.errors import NbkitError
from nbkit.core.tokens import StopReason
from nbkit.models.mapping.answering import Answering, Record, Settings, Tasks
from nbkit.models.mapping.checkpoint import open_checkpoint
from nbkit.models.mapping.prompts import Parts, RowPrompts, as_frame
from nbkit.models.mapping.resuming import SavedRows
from nbkit.results.rows import Row, rows_frame

if TYPE_CHECKING:
    import pandas as pd

    from nbkit.models.llm import LLM

_LATEST = 5


class Executor(Protocol):
    """Another way to answer rows than by generating them in this process."""

    def run(self, tasks: Tasks, record: Record, tick: Callable[[], None]) -> None: ...


class Mapper:
    """Making one checks the arguments. `rows` has a place for each row of the frame, which is `None` until it ends."""

    def __init__(
        self,
        llm: LLM,
        frame: pd.DataFrame,
        template: str,
        settings: Settings,
        *,
        images: Any = None,
        variables: Mapping[str, Any] | None = None,
        literal: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        config, asked = _config(settings, "temperature" in llm.capabilities.options), set(settings.options)
        if settings.base is not None and not settings.preferred:
            asked |= changed_options(settings.base)
        self.llm, self.settings = llm, Settings.of(config, asked)
        self.config = llm._open_runner().settle(config, asked)
        self.prompts = RowPrompts(frame, template, llm._reader(), images=images, variables=variables, literal=literal)
        if checkpoint is not None and not isinstance(checkpoint, (str, os.PathLike)):
            checks.refuse("checkpoint", "the path of a file", checkpoint)
        self.checkpoint = checkpoint
        self.notes = list(self.prompts.hints)
        self.rows: list[Row | None] = [None] * len(self.prompts)
        self.done = self.failed = self.resumed = self.tokens = 0
        self.latest: deque[int] = deque(maxlen=_LATEST)
        self.stage = ""
        """What is going on, if no row can finish yet."""
        self.ending: StopReason | None = None
        self.in_view = False
        """Whether a view shows the notes. If not, those about the checkpoint are warnings."""
        self._saved: SavedRows | None = None
        self._answered = 0
        self._began = time.monotonic()
        self._answering_since: float | None = None
        self._ended: float | None = None

    @interrupts.held()
    def run(self, tick: Callable[[], None] = lambda: None, executor: Executor | None = None) -> pd.DataFrame:
        """Answer every row. `tick` is called often. However it ends, the result is left in `llm.last_map`."""

        def step() -> None:
            interrupts.check()
            tick()

        with ExitStack() as stack:
            began = False
            try:
                with interrupts.watched():
                    if self.checkpoint is not None:
                        file = stack.enter_context(open_checkpoint(self.checkpoint))
                        self._saved = SavedRows(file, self.llm, self.config, self._remark)
                    began = True
                    if executor is None:
                        Answering(self.llm, self.settings, self._record, tick).run(self._tasks(step))
                    else:
                        executor.run(self._tasks(step), self._record, step)
                self.ending = StopReason.COMPLETED
            except KeyboardInterrupt:
                self.ending = StopReason.USER
                raise
            except BaseException:
                self.ending = StopReason.ERROR if began else None
                raise
            finally:
                self._ended, self._saved = time.monotonic(), None
                if self.ending is not None:
                    self.result = rows_frame(self.rows, self.prompts.index, self.config, self.ending)
                    self.llm.last_map = self.result
        return self.result

    def elapsed_s(self) -> float:
        return (self._ended or time.monotonic()) - self._began

    def rows_per_s(self) -> float | None:
        """Of the rows that the model has answered in this run."""
        if not self._answered or self._answering_since is None:
            return None
        return self._answered / max((self._ended or time.monotonic()) - self._answering_since, 1e-3)

    def left_s(self) -> float | None:
        pace = self.rows_per_s()
        return pace and (len(self.rows) - self.done) / pace

    def enter(self, stage: str) -> None:
        if self.stage and not stage:  # a cluster's start says nothing of its pace, and nor do its first rows
            self._answering_since, self._answered = time.monotonic(), 0
        self.stage = stage

    def _remark(self, note: str) -> None:
        self.notes.append(note)
        if not self.in_view:
            warnings.warn(note, stacklevel=1)

    def _tasks(self, tick: Callable[[], None]) -> Iterator[tuple[int, Parts]]:
        """The rows that are left for the model."""
        for position in range(len(self.rows)):
            tick()
            try:
                parts = self.prompts.parts(position)
            except NbkitError as error:
                self._record(position, Row.failed(error))
                continue
            if self._saved and (row := self._saved.take(position, parts)):
                self.rows[position] = row
                self.done, self.resumed = self.done + 1, self.resumed + 1
                continue
            self._answering_since = self._answering_since or time.monotonic()
            yield position, parts
        if self._saved and self.rows:
            self._saved.explain()

    @interrupts.held()
    def _record(self, position: int, row: Row) -> None:
        """An interrupt may make a row come twice."""
        if self.rows[position] is None:
            self.rows[position] = row
            self.done += 1
            self.failed += row.error is not None
            self._answered += row.output is not None
            self.tokens += row.generated_tokens or 0
            self.latest.append(position)
        if self._saved:
            self._saved.keep(position, row)


def unanswered_frame(frame: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """The result of a run that was interrupted before it began."""
    index = as_frame(frame).index
    return rows_frame([None] * len(index), index, _config(settings, True), StopReason.USER)


def _config(settings: Settings, takes_temperature: bool) -> GenerationConfig:
    """What fills a column with labels or fields is the likeliest answer, unless the caller passed a temperature."""
    config = build(GenerationConfig, settings.base, settings.options)
    return with_temperature(config, greedy=config.schema is not None) if takes_temperature else config
