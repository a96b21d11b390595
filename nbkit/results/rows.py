"""What `map` keeps of each answer, and the frame that it makes of them."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbkit.core.config import GenerationConfig
from nbkit.core.tokens import StopReason
from nbkit.results.generation import Generation, unanswered

if TYPE_CHECKING:
    import pandas as pd

NOT_DONE = "Not done: the run ended before this row did."
_STORED: dict[str, Any] = {
    "output": str,
    "stop_reason": str,
    "confidence": float | int | None,
    "generated_tokens": int | None,
    "seed": int | None,
    "choice_probs": dict | None,
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Row:
    """One answer, without its tokens."""

    output: str | None = None
    stop_reason: str
    confidence: float | None = None
    generated_tokens: int | None = None
    seed: int | None = None
    choice_probs: dict[str, float] | None = None
    error: str | None = None

    @classmethod
    def of(cls, answer: Generation, error: BaseException | None = None) -> Row:
        """An answer that failed keeps the text that it had."""
        return cls(
            output=answer.answer if answer.answered and (answer.tokens or error is None) else None,
            stop_reason=answer.stop_reason.value,
            confidence=answer.confidence,
            generated_tokens=answer.profile.generated_tokens,
            seed=answer.seed,
            choice_probs=answer.choice_probs,
            error=str(error) if error else None if answer.answered else unanswered(answer),
        )

    @classmethod
    def failed(cls, error: BaseException | str) -> Row:
        return cls(stop_reason=StopReason.ERROR.value, error=str(error))

    def to_json(self) -> dict[str, Any]:
        data = {name: getattr(self, name) for name in _STORED}
        probs = self.choice_probs and {choice: p for choice, p in self.choice_probs.items() if math.isfinite(p)}
        known = self.confidence is not None and math.isfinite(self.confidence)
        return {**data, "confidence": self.confidence if known else None, "choice_probs": probs}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Row:
        row = cls(**{name: data[name] for name in _STORED})
        if not all(isinstance(data[name], kind) for name, kind in _STORED.items()):
            raise TypeError("a field has the wrong type")
        if not all(isinstance(p, (int, float)) for p in (row.choice_probs or {}).values()):
            raise TypeError("a probability is not a number")
        if not all(0 <= (number or 0) < 2**64 for number in (row.seed, row.generated_tokens)):
            raise ValueError("a count is out of range")
        return row


def rows_frame(
    rows: Sequence[Row | None], index: pd.Index[Any], config: GenerationConfig, ending: StopReason | None
) -> pd.DataFrame:
    """A row that is `None` was not reached, and gets the `ending` of the run as its stop reason."""
    import pandas as pd

    unreached = Row(stop_reason=(ending or StopReason.USER).value, error=NOT_DONE)
    whole = [row or unreached for row in rows]
    parsed = [parsed_value(row, config) for row in whole]
    columns: dict[str, tuple[list[Any], Any]] = {
        "output": ([row.output for row in whole], object),
        "confidence": ([row.confidence for row in whole], "float64"),
        "stop_reason": ([row.stop_reason for row in whole], object),
        "generated_tokens": ([row.generated_tokens for row in whole], "Int64"),
        "error": ([error for _, error in parsed], object),
    }
    for choice in config.choices or ():
        columns[f"p_{choice}"] = [(row.choice_probs or {}).get(choice) for row in whole], "float64"
    if config.schema is not None:
        columns["value"] = [value for value, _ in parsed], object
    if config.seed is None and config.temperature != 0:
        columns["seed"] = [row.seed for row in whole], "Int64"
    frame = pd.DataFrame({name: pd.Series(values, dtype=kind) for name, (values, kind) in columns.items()})
    return frame.set_axis(index)


def parsed_value(row: Row, config: GenerationConfig) -> tuple[Any, str | None]:
    """A row's value under the schema, if there is one, and what is wrong with the row."""
    if config.schema is None or row.error is not None or row.output is None:
        return None, row.error
    if row.stop_reason != StopReason.EOS:
        cure = "Raise max_tokens." if row.stop_reason == StopReason.LENGTH else "See stop_reason."
        return None, f"The answer ended before its schema allowed. {cure}"
    try:
        model = config.schema.model
        return json.loads(row.output) if model is None else model.model_validate_json(row.output), None
    except Exception as error:  # a class's own validators may raise anything
        return None, f"The answer does not fit the schema: {' '.join(str(error).split())[:400]}"
