"""One run's use of a checkpoint: which rows it has already, and why, if it has none."""

from __future__ import annotations

from collections.abc import Callable

from nbkit.core.config import GenerationConfig
from nbkit.models.client import LLMClient
from nbkit.models.mapping.checkpoint import Checkpoint
from nbkit.models.mapping.keys import RowKeys, Setup
from nbkit.models.mapping.migration import FirstRelease
from nbkit.models.mapping.prompts import Parts
from nbkit.results.rows import Draws, Row
from nbkit.views.markup import counted, visible


class SavedRows:
    """`remark` is called as early as it can be, so that a run that redoes hours of work can be stopped."""

    def __init__(
        self,
        file: Checkpoint,
        client: LLMClient,
        config: GenerationConfig,
        samples: int | None,
        remark: Callable[[str], None],
    ) -> None:
        self._file, self._remark = file, remark
        self._setup = Setup.of(client, config, samples, file.setups)
        self._keys = RowKeys(client, config, self._setup)
        self._first_release = FirstRelease(client, config, samples, file.rows) if file.begins_without_setup else None
        self._pending_keys: dict[int, str] = {}
        self._added = 0
        self._unused = len(file.rows)
        if file.damaged:
            remark(f"Skipped {counted(file.damaged, 'damaged line')} of the checkpoint.")
        elif self._setup not in file.setups and (self._first_release is None or self._first_release.flaw):
            self.explain()

    def take(self, position: int, parts: Parts) -> Row | Draws | None:
        """The saved answer to a row. If there is none, `keep` will save it."""
        key, older = self._keys.next(parts), self._first_release.take(parts) if self._first_release else None
        if row := self._file.rows.pop(key, older):
            self._unused = 0
        else:
            self._pending_keys[position] = key
        return row

    def keep(self, position: int, row: Row | Draws) -> None:
        """A row with no answer is not saved, so the next run tries it again."""
        answers = row.rows if isinstance(row, Draws) else [row]
        if position in self._pending_keys and any(each.error is None for each in answers):
            self._added += 1
            # The setup goes with two rows, so that no one damaged line loses it.
            self._file.add(self._pending_keys[position], row, self._setup if self._added <= 2 else None)
        self._pending_keys.pop(position, None)

    def explain(self) -> None:
        """Say why, if the file has rows and none has been taken."""
        count, self._unused = self._unused, 0
        if count:
            self._remark(f"The checkpoint has {counted(count, 'row')}, and none is reused: {self._cause()}.")

    def _cause(self) -> str:
        if {each.of_variant for each in self._file.setups} == {not self._setup.of_variant}:
            kinds = ("a plain model", "a variant") if self._setup.of_variant else ("a variant", "a plain model")
            return "they are from {}, and this is {}".format(*kinds)
        changes = [self._setup.differences(each) for each in reversed(self._file.setups)]
        if names := min(changes, key=len, default=None):
            return visible(f"{', '.join(names[:-1])}{' and ' * (len(names) > 1)}{names[-1]} changed")
        if changes:
            return "the model and the settings are the same, but the prompts changed"
        if self._first_release and self._first_release.flaw:
            return f"it is from an earlier release, which {self._first_release.flaw}"
        return "it is from an earlier release, and from another model, other settings or other prompts"
