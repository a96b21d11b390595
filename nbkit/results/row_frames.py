"""The frame that `map` makes of its rows."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from nbkit.core.config import GenerationConfig
from nbkit.core.tokens import StopReason
from nbkit.results.field_columns import field_columns
from nbkit.results.rows import NOT_DONE, Row, parsed_value

if TYPE_CHECKING:
    import pandas as pd

_Columns: TypeAlias = dict[str, tuple[list[Any], Any]]
"""The values and the dtype of each."""


class FrameLayout:
    """A run's columns, which follow from its options alone. No field's column gets a name that is `taken`."""

    def __init__(self, config: GenerationConfig, samples: int | None, taken: Collection[str]) -> None:
        self.config, self.samples = config, samples
        used = {*taken, *self._columns([], [])}
        self.fields = [] if config.schema is None else field_columns(config.schema, used)

    def frame(self, rows: Sequence[Row | None], index: pd.Index[Any], ending: StopReason | None) -> pd.DataFrame:
        """A row that is `None` was not reached, and gets the `ending` of the run as its stop reason."""
        import pandas as pd

        unreached = Row(stop_reason=(ending or StopReason.USER).value, error=NOT_DONE)
        whole = [row or unreached for row in rows]
        parsed = [parsed_value(row, self.config) for row in whole]
        columns = self._columns(whole, parsed) | self._field_columns(whole, parsed)
        frame = pd.DataFrame({name: pd.Series(values, dtype=kind) for name, (values, kind) in columns.items()})
        return frame.set_axis(index)

    def _columns(self, rows: Sequence[Row], parsed: Sequence[tuple[Any, str | None]]) -> _Columns:
        config = self.config
        columns: _Columns = {
            "output": ([row.output for row in rows], object),
            "confidence": ([row.confidence for row in rows], "float64"),
            "stop_reason": ([row.stop_reason for row in rows], object),
            "generated_tokens": ([row.generated_tokens for row in rows], "Int64"),
            "error": ([error for _, error in parsed], object),
        }
        for choice in config.choices or ():
            columns[f"p_{choice}"] = [(row.choice_probs or {}).get(choice) for row in rows], "float64"
        if config.schema is not None:
            columns["value"] = [value for value, _ in parsed], object
        if config.tools:
            columns["tool_calls"] = [row.tool_calls for row in rows], object
        if config.seed is None and config.temperature != 0:
            columns["seed"] = [row.seed for row in rows], "Int64"
        if self.samples:
            for name, kind in (("agreement", "float64"), ("voters", "Int64"), ("cut_off", "Int64")):
                columns[name] = [row.tally and getattr(row.tally, name) for row in rows], kind
        return columns

    def _field_columns(self, rows: Sequence[Row], parsed: Sequence[tuple[Any, str | None]]) -> _Columns:
        if not self.fields:
            return {}
        objects, columns = [], _Columns()
        for row, (value, error) in zip(rows, parsed, strict=True):
            if error is None and self.config.schema.model is not None:  # as written, and not as the class holds it
                value = json.loads(row.output or "")
            objects.append(value if isinstance(value, dict) else {})
        for column in self.fields:
            field, both = column.field, zip(rows, objects, strict=True)
            values = [each.get(field) for each in objects]
            probs = [(row.field_probs or {}).get(field) if field in each else None for row, each in both]
            columns |= {column.name: (values, column.dtype(values)), f"p_{column.name}": (probs, "float64")}
        return columns
