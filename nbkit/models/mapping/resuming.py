"""One run's use of a checkpoint: which rows it has already, and why, if it has none."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from nbkit.core.config import GenerationConfig
from nbkit.models.mapping.checkpoint import Checkpoint
from nbkit.models.mapping.first_release import FirstRelease
from nbkit.models.mapping.keys import RowKeys, Setup
from nbkit.models.mapping.prompts import Parts
from nbkit.results.rows import Row
from nbkit.results.views.markup import counted, visible

if TYPE_CHECKING:
    from nbkit.models.llm import LLM


class SavedRows:
    """`say` gets each remark as soon as it is certain, so that a run that redoes hours of work can be stopped."""

    def __init__(self, file: Checkpoint, llm: LLM, config: GenerationConfig, say: Callable[[str], None]) -> None:
        self._file, self._say = file, say
        self._setup = Setup.of(llm, config, file.setups)
        self._keys = RowKeys(llm, config, self._setup)
        self._older = FirstRelease(llm, config, file.rows) if file.begins_without_setup else None
        self._open: dict[int, str] = {}
        self._added = 0
        self._to_explain = len(file.rows)
        if file.damaged:
            say(f"Skipped {counted(file.damaged, 'damaged line')} of the checkpoint.")
        if self._setup not in file.setups and not file.damaged and (self._older is None or self._older.flaw):
            self.explain()

    def take(self, position: int, parts: Parts) -> Row | None:
        """The saved answer to a row. If there is none, `keep` will save it."""
        key, older = self._keys.next(parts), self._older.take(parts) if self._older else None
        if row := self._file.rows.pop(key, older):
            self._to_explain = 0
        else:
            self._open[position] = key
        return row

    def keep(self, position: int, row: Row) -> None:
        """A row that failed is not saved, so the next run tries it again."""
        if position in self._open and row.error is None:
            self._added += 1
            # The setup goes with two rows, so that no one damaged line loses it.
            self._file.add(self._open[position], row, self._setup if self._added <= 2 else None)
        self._open.pop(position, None)

    def explain(self) -> None:
        """Say why, if the file has rows and none has been taken."""
        count, self._to_explain = self._to_explain, 0
        if count:
            self._say(f"The checkpoint has {counted(count, 'row')}, and none is reused: {self._cause()}.")

    def _cause(self) -> str:
        changes = [self._setup.differences(each) for each in reversed(self._file.setups)]
        if names := min(changes, key=len, default=None):
            return visible(f"{', '.join(names[:-1])}{' and ' * (len(names) > 1)}{names[-1]} changed")
        if changes:
            return "the model and the settings are the same, but the prompts changed"
        if self._older and self._older.flaw:
            return f"it is from an earlier release, which {self._older.flaw}"
        return "it is from an earlier release, and from another model, other settings or other prompts"
