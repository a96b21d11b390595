"""What `map` keeps of each answer."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nbkit.core.calls.tool_call import ToolCall
from nbkit.core.config import GenerationConfig
from nbkit.core.tokens import StopReason
from nbkit.results.generation import Generation, fields_of, unanswered

NOT_DONE = "Not done: the run ended before this row did."
_STORED: dict[str, Any] = {
    "output": str,
    "stop_reason": str,
    "confidence": float | int | None,
    "generated_tokens": int | None,
    "seed": int | None,
    "choice_probs": dict | None,
}


class Tally(NamedTuple):
    """Of a row's samples: how many gave its answer, how many voted, and how many ran out of tokens."""

    agreeing: int
    voters: int
    cut_off: int

    @property
    def agreement(self) -> float | None:
        return self.agreeing / self.voters if self.voters else None


@dataclass(frozen=True, kw_only=True, slots=True)
class Row:
    """One answer, without its tokens."""

    output: str | None = None
    stop_reason: str
    confidence: float | None = None
    generated_tokens: int | None = None
    seed: int | None = None
    choice_probs: dict[str, float] | None = None
    field_probs: dict[str, float] | None = None
    """Under a schema. A row that an earlier release saved has none."""
    tool_calls: list[dict[str, Any]] | None = None
    tally: Tally | None = None
    error: str | None = None

    @classmethod
    def of(cls, answer: Generation, error: BaseException | None = None) -> Row:
        """An answer that failed keeps the text that it had."""
        fields = fields_of(answer)
        return cls(
            output=answer.answer if answer.answered and (answer.tokens or error is None) else None,
            stop_reason=answer.stop_reason.value,
            confidence=answer.confidence,
            generated_tokens=answer.profile.generated_tokens,
            seed=answer.seed,
            choice_probs=answer.choice_probs,
            field_probs=None if fields is None else fields.top_level(),
            tool_calls=list(map(_plain_call, answer.tool_calls)) if answer.config.tools else None,
            error=str(error) if error else None if answer.answered else unanswered(answer),
        )

    @classmethod
    def failed(cls, error: BaseException | str) -> Row:
        return cls(stop_reason=StopReason.ERROR.value, error=str(error))

    def calls(self) -> list[ToolCall]:
        return [ToolCall(**call) for call in self.tool_calls or ()]

    def to_json(self) -> dict[str, Any]:
        data = {name: getattr(self, name) for name in _STORED}
        known = self.confidence is not None and math.isfinite(self.confidence)
        data |= {"confidence": self.confidence if known else None, "choice_probs": _finite(self.choice_probs)}
        # As text, arguments may hold a number that a strict line of JSON cannot, such as infinity.
        calls = self.tool_calls and [{**call, "arguments": json.dumps(call["arguments"])} for call in self.tool_calls]
        optional = {"field_probs": _finite(self.field_probs), "tool_calls": calls, "error": self.error}
        return data | {name: value for name, value in optional.items() if value is not None}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Row:
        calls, error = data.get("tool_calls"), data.get("error")
        row = cls(
            **{name: data[name] for name in _STORED},
            field_probs=None if data.get("field_probs") is None else dict(data["field_probs"]),
            tool_calls=None if calls is None else list(map(_stored_call, calls)),
            error=None if error is None else str(error),
        )
        if not all(isinstance(data[name], kind) for name, kind in _STORED.items() if name != "output" or not error):
            raise TypeError("a field has the wrong type")
        probs = [*(row.choice_probs or {}).values(), *(row.field_probs or {}).values()]
        if not all(isinstance(p, (int, float)) for p in probs):
            raise TypeError("a probability is not a number")
        if not all(0 <= (number or 0) < 2**64 for number in (row.seed, row.generated_tokens)):
            raise ValueError("a count is out of range")
        return row


class Draws(NamedTuple):
    """A row's samples before their vote, in the order they were drawn. Equal ones are kept once, with a count."""

    rows: list[Row]
    counts: list[int]

    @classmethod
    def of(cls, samples: Iterable[Row]) -> Draws:
        equal: dict[object, list[Row]] = {}
        for each in samples:
            equal.setdefault((each.output, each.stop_reason, each.error, repr(each.tool_calls)), []).append(each)
        rows = [replace(group[0], generated_tokens=_total_tokens(group)) for group in equal.values()]
        return cls(rows, [len(group) for group in equal.values()])

    def standing_for_all(self, at: int) -> Row:
        """One of the rows, with the seed that draws them all again and the sum of their tokens."""
        return replace(self.rows[at], seed=self.rows[0].seed, generated_tokens=_total_tokens(self.rows))

    def to_json(self) -> dict[str, Any]:
        return {"samples": [{"count": n, **row.to_json()} for row, n in zip(self.rows, self.counts, strict=True)]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Draws:
        draws = cls(list(map(Row.from_json, data["samples"])), [each["count"] for each in data["samples"]])
        if not draws.rows or not all(type(count) is int and count > 0 for count in draws.counts):
            raise ValueError("a count is out of range")
        return draws


def _total_tokens(rows: Iterable[Row]) -> int | None:
    counts = [row.generated_tokens for row in rows]
    return None if None in counts else sum(filter(None, counts))


def parsed_value(row: Row, config: GenerationConfig) -> tuple[Any, str | None]:
    """A row's value under the schema, if there is one, and what is wrong with the row."""
    if row.error is None and (problem := next(filter(None, (call.problem for call in row.calls())), None)):
        return None, problem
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


def _finite(probs: dict[str, float] | None) -> dict[str, float] | None:
    return probs and {name: p for name, p in probs.items() if math.isfinite(p)}


def _plain_call(call: ToolCall) -> dict[str, Any]:
    broken = {"problem": call.problem, "text": call.text} if call.problem else {}
    return {"name": call.name, "arguments": call.arguments, **broken}


def _stored_call(stored: Mapping[str, Any]) -> dict[str, Any]:
    broken = {key: str(stored[key]) for key in ("problem", "text") if key in stored}
    return {"name": str(stored["name"]), "arguments": dict(json.loads(stored["arguments"])), **broken}
