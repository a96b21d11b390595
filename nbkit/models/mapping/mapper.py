"""One run over a frame: which rows are done, where they are kept, and how it is going."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol

from nbkit.core import checks
from nbkit.core.config import GenerationConfig, build, changed_options
from nbkit.core.errors import NbkitError
from nbkit.core.tokens import StopReason
from nbkit.models.mapping.answering import Answering, Record, Settings, Tasks
from nbkit.models.mapping.checkpoint import Checkpoint, open_checkpoint
from nbkit.models.mapping.keys import RowKeys
from nbkit.models.mapping.prompts import Parts, RowPrompts
from nbkit.results.rows import Row, rows_frame
from nbkit.results.views.markup import counted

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
        self.llm, self.settings = llm, settings
        self.asked = set(settings.options)
        config = build(GenerationConfig, settings.base, settings.options)
        if settings.base is not None and not settings.preferred:
            self.asked |= changed_options(settings.base)
        self.config = llm._open_runner().settle(config, self.asked)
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
        self._saved: Checkpoint | None = None
        self._keys: dict[int, str] = {}
        self._answered = 0
        self._began = time.monotonic()
        self._answering_since: float | None = None
        self._ended: float | None = None

    def run(self, tick: Callable[[], None] = lambda: None, executor: Executor | None = None) -> pd.DataFrame:
        """Answer every row. `tick` is called often. However it ends, the result is left in `llm.last_map`."""
        with ExitStack() as stack:
            keys = None
            if self.checkpoint is not None:
                self._saved = stack.enter_context(open_checkpoint(self.checkpoint))
                keys = RowKeys(self.llm, self.config)
                if damaged := self._saved.damaged:
                    self.notes.append(f"Skipped {counted(damaged, 'damaged line')} of the checkpoint.")
            try:
                if executor is None:
                    Answering(self.llm, self.settings, self._record, tick).run(self._tasks(keys, tick))
                else:
                    executor.run(self._tasks(keys, tick), self._record, tick)
                self.ending = StopReason.COMPLETED
            except BaseException as error:
                self.ending = StopReason.USER if isinstance(error, KeyboardInterrupt) else StopReason.ERROR
                raise
            finally:
                self._ended, self._saved = time.monotonic(), None
                self.llm.last_map = self.result = rows_frame(self.rows, self.prompts.index, self.config, self.ending)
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

    def _tasks(self, keys: RowKeys | None, tick: Callable[[], None]) -> Iterator[tuple[int, Parts]]:
        """The rows that are left for the model."""
        for position in range(len(self.rows)):
            tick()
            try:
                parts = self.prompts.parts(position)
            except NbkitError as error:
                self._record(position, Row.failed(error))
                continue
            if keys and self._saved:
                if row := self._saved.rows.pop(key := keys.next(parts), None):
                    self.rows[position] = row
                    self.done, self.resumed = self.done + 1, self.resumed + 1
                    continue
                self._keys[position] = key
            self._answering_since = self._answering_since or time.monotonic()
            yield position, parts

    def _record(self, position: int, row: Row) -> None:
        """An interrupt may make a row come twice. One that failed is not saved, so the next run tries it again."""
        if self.rows[position] is None:
            self.rows[position] = row
            self.done += 1
            self.failed += row.error is not None
            self._answered += row.output is not None
            self.tokens += row.generated_tokens or 0
            self.latest.append(position)
        if self._saved and position in self._keys and row.error is None:
            self._saved.add(self._keys[position], row)
        self._keys.pop(position, None)
