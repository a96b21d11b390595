"""One run's use of a checkpoint: which rows it has already, and why, if it has none."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from nbkit.core.config import GenerationConfig
from nbkit.models.client import LLMClient
from nbkit.models.mapping.checkpoint import Checkpoint
from nbkit.models.mapping.keys import RowKeys, Setup
from nbkit.models.mapping.migration import FirstRelease
from nbkit.models.mapping.prompts import Parts
from nbkit.results.rows import Draws, Row
from nbkit.views.markup import counted, visible


@dataclass
class RunCheckpoint:
    """One run's use of an open file. The runs of an experiment share the file, each under its `name`."""

    file: Checkpoint
    name: str | None = None
    time_s: float = 0.0
    """What its rows took to answer, now or when they were saved."""
    untimed: int = 0
    """The rows that were saved without a time."""


class SavedRows:
    """`remark` is called as early as it can be, so that a run that redoes hours of work can be stopped."""

    def __init__(
        self,
        run: RunCheckpoint,
        client: LLMClient,
        config: GenerationConfig,
        samples: int | None,
        remark: Callable[[str], None],
    ) -> None:
        file = run.file
        self._run, self._file, self._remark = run, file, remark
        self._setup = Setup.of(client, config, samples, file.setups)
        self._keys = RowKeys(client, config, self._setup, file.seen)
        self._first_release = FirstRelease(client, config, samples, file.rows) if file.begins_without_setup else None
        self._pending_keys: dict[int, str] = {}
        self._added = 0
        self._since: float | None = None
        # The rows of an experiment's other runs need no explaining.
        self._unused = len(file.rows) if run.name is None else file.rows_by_run[run.name]
        self._earlier = list(file.setups if run.name is None else file.setups_by_run[run.name])
        if file.damaged:
            remark(f"Skipped {counted(file.damaged, 'damaged line')} of the checkpoint.")
            file.damaged = 0
        elif self._setup not in file.setups and (self._first_release is None or self._first_release.flaw):
            self.explain()

    def take(self, position: int, parts: Parts) -> Row | Draws | None:
        """The saved answer to a row. If there is none, `keep` will save it."""
        key, older = self._keys.next(parts), self._first_release.take(parts) if self._first_release else None
        if row := self._file.rows.pop(key, older):
            self._unused = 0
            self._run.untimed += key not in self._file.times_s
            self._run.time_s += self._file.times_s.pop(key, 0)
        else:
            self._pending_keys[position] = key
            self._since = self._since or time.perf_counter()
        return row

    def keep(self, position: int, row: Row | Draws) -> None:
        """A row with no answer is not saved, so the next run tries it again."""
        answers = row.rows if isinstance(row, Draws) else [row]
        if (key := self._pending_keys.pop(position, None)) is None:
            return
        # Rows overlap in a batch, so each is charged the time since the one before it ended.
        now = time.perf_counter()
        time_s, self._since = now - (self._since or now), now
        self._run.time_s += time_s
        if any(each.error is None for each in answers):
            self._added += 1
            # The setup goes with two rows, so that no one damaged line loses it.
            self._file.add(key, position, row, time_s, self._run.name, self._setup if self._added <= 2 else None)

    def explain(self) -> None:
        """Say why, if the file has rows and none has been taken."""
        count, self._unused = self._unused, 0
        if count:
            rows = counted(count, "row") + ("" if self._run.name is None else f" of {visible(self._run.name)}")
            self._remark(f"The checkpoint has {rows}, and none is reused: {self._cause()}.")

    def _cause(self) -> str:
        if {each.of_variant for each in self._earlier} == {not self._setup.of_variant}:
            kinds = ("a plain model", "a variant") if self._setup.of_variant else ("a variant", "a plain model")
            return "they are from {}, and this is {}".format(*kinds)
        changes = [self._setup.differences(each) for each in reversed(self._earlier)]
        if names := min(changes, key=len, default=None):
            return visible(f"{', '.join(names[:-1])}{' and ' * (len(names) > 1)}{names[-1]} changed")
        if changes:
            return "the model and the settings are the same, but the prompts changed"
        if self._first_release and self._first_release.flaw:
            return f"it is from an earlier release, which {self._first_release.flaw}"
        return "it is from an earlier release, and from another model, other settings or other prompts"
