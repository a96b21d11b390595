"""One run of a prompt over a frame: which rows are left, and where the finished ones are kept."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

from nbkit.core import interrupts, progress
from nbkit.core.config import GenerationConfig, with_temperature
from nbkit.core.errors import NbkitError
from nbkit.core.tables.kinds import Table, table_of
from nbkit.core.tokens import StopReason
from nbkit.models.client import LLMClient
from nbkit.models.mapping.answering import Record, Tasks, Tick, answer_rows, check_turns
from nbkit.models.mapping.checkpoint import checked_path, open_checkpoint
from nbkit.models.mapping.prompts import Parts, RowPrompts
from nbkit.models.mapping.resuming import RunCheckpoint, SavedRows
from nbkit.models.mapping.template import TemplateLike
from nbkit.models.mapping.voting import Voting
from nbkit.models.partial import keeping
from nbkit.models.seeding import for_sampling, greedy_note
from nbkit.results.row_frames import FrameLayout
from nbkit.results.rows import Draws, Row
from nbkit.views.map_progress import MapProgress, MapView

Executor: TypeAlias = Callable[[Tasks, Record, Tick], None]
"""A way to answer rows: by generating here, on a cluster, or by scoring."""


class MapRun:
    """The constructor checks the arguments, and starts nothing.

    `config` is checked already. The model must honour the options that were `asked` for, and may leave out the rest.
    `frame` is any kind of table, and `progress.result` is a pandas frame whatever it is.
    No field's column gets the name of one of the frame's, of its index, or one that is `taken`.
    """

    def __init__(
        self,
        client: LLMClient,
        frame: Any,
        template: TemplateLike,
        config: GenerationConfig,
        asked: Collection[str] = (),
        *,
        images: Any = None,
        variables: Mapping[str, Any] | None = None,
        literal: bool = False,
        checkpoint: str | os.PathLike[str] | RunCheckpoint | None = None,
        voting: Voting | None = None,
        taken: Collection[str] = (),
    ) -> None:
        self.client, self.config = client, client.settle(_for_rows(config, voting, asked), asked)
        self.samples, self._voting = voting.samples if voting else None, voting
        self._table = table = table_of(frame)
        self.prompts = RowPrompts(table, template, client.reader(), images=images, variables=variables, literal=literal)
        if turns := self.prompts.template.turns:
            check_turns(client, turns, self.config)
        layout = _layout(table, self.config, voting, taken)
        self.progress = MapProgress(client.info, layout, self.prompts.index, self.prompts.hints, bool(checkpoint))
        self._checkpoint = checkpoint if isinstance(checkpoint, RunCheckpoint) else checked_path(checkpoint)
        self._saved: SavedRows | None = None
        self._viewed = False
        self.answers: Any = None

    def view(self, hints: Sequence[str] = ()) -> MapView:
        """A view of this run. Without one, its remarks are warnings."""
        self._viewed = True
        return MapView(self.progress, self.prompts.texts, self.prompts.images, hints)

    @interrupts.held()
    def run(self, tick: Tick = lambda: None, executor: Executor | None = None) -> Any:
        """Answer every row. `tick` is called often.

        However it ends, the result is left in `answers` and in the model's `last_map`, as the kind of table given.
        """
        began = False

        def step() -> None:
            interrupts.check()
            tick()

        def result(reason: StopReason) -> Any:
            # A checkpoint that cannot be opened leaves the earlier result where it is.
            if began or reason is not StopReason.ERROR:
                self.answers = self._table.like(self.progress.end(reason))
            return self.answers

        with ExitStack() as files, keeping(result, lambda frame: setattr(self.client, "last_map", frame)) as kept:
            if (saved := self._checkpoint) is not None:
                if not isinstance(saved, RunCheckpoint):
                    saved = RunCheckpoint(files.enter_context(open_checkpoint(saved)))
                self._saved = SavedRows(saved, self.client, self.config, self.samples, self._remark)
                files.callback(setattr, self, "_saved", None)  # it holds every saved row
            if (self.samples or 0) > 1 and (note := greedy_note(self.config)):
                self._remark(note)
            if self._table.caveat:
                self._remark(self._table.caveat)
            began = True
            answer = executor or partial(answer_rows, self.client, self.config, self.samples)
            answer(self._tasks(step), self._record, step)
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
                self.progress.add_resumed(position, self._decided(position, row))
            else:
                self.progress.start_clock()
                yield position, parts
        if self._saved and self.progress.rows:
            self._saved.explain()

    @interrupts.held()
    def _record(self, position: int, row: Row | Draws) -> None:
        self.progress.add(position, self._decided(position, row))
        if self._saved:
            self._saved.keep(position, row)

    def _decided(self, position: int, row: Row | Draws) -> Row:
        if isinstance(row, Row):
            return row
        assert self._voting is not None
        return self._voting.winner(position, row, self.config)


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


def unanswered_frame(table: Table, config: GenerationConfig, voting: Voting | None = None) -> Any:
    """The result of a run that was interrupted before it began."""
    layout = _layout(table, _for_rows(config, voting), voting)
    return table.like(layout.frame([None] * len(table), table.index, StopReason.USER))


def _for_rows(config: GenerationConfig, voting: Voting | None, asked: Collection[str] = ()) -> GenerationConfig:
    """A column of labels or fields gets the likeliest answers, unless the caller passed a temperature or votes."""
    if voting:
        return with_temperature(for_sampling(config, asked))
    return with_temperature(config, greedy=config.schema is not None)


def _layout(table: Table, config: GenerationConfig, voting: Voting | None, taken: Collection[str] = ()) -> FrameLayout:
    names = [*taken, *table.names, *(str(name) for name in table.index.names if name is not None)]
    return FrameLayout(config, voting.samples if voting else None, names)
