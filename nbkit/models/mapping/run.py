"""One run of a prompt over a frame: which rows are left, and where the finished ones are kept."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from nbkit.core import checks, interrupts, progress
from nbkit.core.config import GenerationConfig, with_temperature
from nbkit.core.errors import NbkitError
from nbkit.core.tokens import StopReason
from nbkit.models.client import LLMClient
from nbkit.models.mapping.answering import Record, Tasks, Tick, answer_rows
from nbkit.models.mapping.checkpoint import open_checkpoint
from nbkit.models.mapping.prompts import Parts, RowPrompts, as_frame
from nbkit.models.mapping.resuming import SavedRows
from nbkit.models.partial import keeping
from nbkit.results.rows import Row, rows_frame
from nbkit.views.map_progress import MapProgress, MapView

if TYPE_CHECKING:
    import pandas as pd

Executor: TypeAlias = Callable[[Tasks, Record, Tick], None]
"""A way to answer rows: by generating here, on a cluster, or by scoring."""


class MapRun:
    """The constructor checks the arguments, and starts nothing.

    `config` is checked already. The model must honour the options that were `asked` for, and may leave out the rest.
    """

    def __init__(
        self,
        client: LLMClient,
        frame: pd.DataFrame,
        template: str,
        config: GenerationConfig,
        asked: Collection[str] = (),
        *,
        images: Any = None,
        variables: Mapping[str, Any] | None = None,
        literal: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        self.client, self.config = client, client.settle(_with_temperature(config), asked)
        self.prompts = RowPrompts(frame, template, client.reader(), images=images, variables=variables, literal=literal)
        if checkpoint is not None and not isinstance(checkpoint, (str, os.PathLike)):
            checks.refuse("checkpoint", "the path of a file", checkpoint)
        self.progress = MapProgress(client.info, self.config, self.prompts.index, self.prompts.hints, bool(checkpoint))
        self._checkpoint = checkpoint
        self._saved: SavedRows | None = None
        self._viewed = False

    def view(self, hints: Sequence[str] = ()) -> MapView:
        """A view of this run. Without one, remarks about the checkpoint are warnings."""
        self._viewed = True
        return MapView(self.progress, self.prompts.texts, self.prompts.images, hints)

    @interrupts.held()
    def run(self, tick: Tick = lambda: None, executor: Executor | None = None) -> pd.DataFrame:
        """Answer every row. `tick` is called often. However it ends, the result is left in the model's `last_map`."""
        began = False

        def step() -> None:
            interrupts.check()
            tick()

        def result(reason: StopReason) -> pd.DataFrame | None:
            # A checkpoint that cannot be opened leaves the earlier result where it is.
            return None if reason is StopReason.ERROR and not began else self.progress.end(reason)

        with ExitStack() as files, keeping(result, lambda frame: setattr(self.client, "last_map", frame)) as kept:
            if self._checkpoint is not None:
                file = files.enter_context(open_checkpoint(self._checkpoint))
                self._saved = SavedRows(file, self.client, self.config, self._remark)
                files.callback(setattr, self, "_saved", None)  # it holds every saved row
            began = True
            (executor or partial(answer_rows, self.client, self.config))(self._tasks(step), self._record, step)
        return kept.result

    def _remark(self, note: str) -> None:
        self.progress.notes.append(note)
        if not self._viewed:
            warnings.warn(note, stacklevel=1)

    def _tasks(self, tick: Tick) -> Iterator[tuple[int, Parts]]:
        """The rows that are left for the model."""
        for position in range(len(self.prompts)):
            tick()
            try:
                parts = self.prompts.parts(position)
            except NbkitError as error:
                self._record(position, Row.failed(error))
                continue
            if self._saved and (row := self._saved.take(position, parts)):
                self.progress.add_resumed(position, row)
            else:
                self.progress.start_clock()
                yield position, parts
        if self._saved and self.progress.rows:
            self._saved.explain()

    @interrupts.held()
    def _record(self, position: int, row: Row) -> None:
        self.progress.add(position, row)
        if self._saved:
            self._saved.keep(position, row)


def progress_reporter(state: MapProgress) -> Tick:
    """A tick that reports at each new stage, half a percent or second."""
    reported = None

    def report() -> None:
        nonlocal reported
        total = len(state.rows)
        if total and (now := (state.stage, state.done * 200 // total, int(state.elapsed_s()))) != reported:
            reported, label = now, ", ".join(filter(None, [f"Answering {total:,} rows", state.status()]))
            progress.report(progress.Progress(label, state.done, total))

    return report


def unanswered_frame(frame: pd.DataFrame, config: GenerationConfig) -> pd.DataFrame:
    """The result of a run that was interrupted before it began."""
    index = as_frame(frame).index
    return rows_frame([None] * len(index), index, _with_temperature(config), StopReason.USER)


def _with_temperature(config: GenerationConfig) -> GenerationConfig:
    """A column of labels or fields gets the likeliest answers, unless the caller passed a temperature."""
    return with_temperature(config, greedy=config.schema is not None)
