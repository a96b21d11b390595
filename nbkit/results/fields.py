"""The values of an answer under a schema, each with its probability."""

from __future__ import annotations

import json
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from nbkit.core.json_reader import JsonValue, leaves, path_to, read_json
from nbkit.core.schemas.enums import enums_in, spelt
from nbkit.core.schemas.reading import Node
from nbkit.core.tokens import Token

if TYPE_CHECKING:
    import pandas as pd

Shares: TypeAlias = dict[str, float | None]
"""A field's likeliest options as JSON texts, with their shares. One that is under `TOLERANCE` may have `None`."""

TOLERANCE = 0.005
MAX_OPTIONS = 1000
MAX_PASSES = 256
_NOT_SCORED = "Options were not scored: this server or beam search cannot, it was interrupted, or the file is old."
_OVER_THE_LIMIT = (
    f"Options were not scored: the limits are {MAX_OPTIONS:,} options and {MAX_PASSES} more passes of the model."
)
_NOT_RENORMALISED = "What the schema allowed is not known: the tokens are from a server, a branch or an early release."


@dataclass(frozen=True)
class Field:
    """One value. Where its `probability` is NaN, `note` says why."""

    path: str
    source: JsonValue
    probability: float
    options: Shares | None = None
    """For an enum or a boolean."""
    note: str = ""


def token_at(tokens: Sequence[Token], offset: int) -> int:
    """The index of the first token that holds this character, or a part of it."""
    return bisect_left(tokens, offset + 1, key=lambda token: token.offset + max(1, len(token.text)))


def tokens_over(tokens: Sequence[Token], start: int, end: int) -> Sequence[Token]:
    """Those that hold any of these characters."""
    return tokens[token_at(tokens, start) : bisect_left(tokens, end, key=lambda token: token.offset)]


def span_probability(tokens: Sequence[Token], start: int, end: int, *, constrained: bool) -> float:
    """The product over the tokens of these characters, raw or among those that a constraint allowed; or NaN."""
    over = tokens_over(tokens, start, end)
    logprobs = [token.constrained_logprob if constrained else token.logprob for token in over]
    known = [logprob for logprob in logprobs if logprob is not None]
    return math.exp(min(0.0, sum(known))) if known and len(known) == len(over) else math.nan


def token_fields(tokens: Sequence[Token], root: JsonValue, *, constrained: bool) -> list[Field]:
    """The innermost values of any JSON, each with the probability of its tokens."""
    return [
        Field(path, value, span_probability(tokens, value.start, value.end, constrained=constrained))
        for path, value in leaves(root)
    ]


class AnswerFields:
    """`shares` has those of the scored fields, by where each value starts in `text`. It is empty past a limit."""

    def __init__(
        self, tokens: Sequence[Token], answer: slice | None, schema: Node, shares: Mapping[int, Shares], cut_off: bool
    ) -> None:
        self.tokens, self.text = tokens, "".join(token.text for token in tokens)
        self.root = answer and read_json(self.text, answer.start, answer.stop, cut_off=cut_off)
        self._schema, self._shares = schema, shares

    @cached_property
    def enums(self) -> dict[JsonValue, list[str]]:
        return enums_in(self.root, self._schema) if self.root else {}

    def all(self) -> list[Field]:
        """The innermost whole values, in their order."""
        return list(self._inside(self.root, "")) if self.root else []

    def top_level(self) -> dict[str, float]:
        """The probability of each whole member of an object, whatever its type."""
        members = dict(self.root.members if self.root else ()).items()
        return {key: self.at(key, each).probability for key, each in members if isinstance(key, str) and each.whole}

    def at(self, path: str, value: JsonValue) -> Field:
        if (options := self.enums.get(value)) is None:
            probability = span_probability(self.tokens, value.start, value.end, constrained=True)
            return Field(path, value, probability, note=_NOT_RENORMALISED if math.isnan(probability) else "")
        own, stored = spelt(value.value), self._shares.get(value.start)
        shares = {own: 1.0} if len(options) == 1 else stored or self._listed(value, own, options)
        if (share := shares.get(own)) is None:
            return Field(path, value, math.nan, {}, _NOT_SCORED if stored is None else _OVER_THE_LIMIT)
        return Field(path, value, share, dict(shares))

    def shares_within(self, count: int) -> dict[int, Shares]:
        """Those that the first tokens settle. A number at their end may yet go on."""
        end = sum(len(token.text) for token in self.tokens[:count])
        kept = (each.start for each in self.enums if each.end + self.text[each.end - 1].isdigit() <= end)
        return {start: self._shares[start] for start in kept if start in self._shares}

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        found = self.all()
        index = pd.Index([each.path for each in found], name="path", dtype=str)
        options = [
            [(json.loads(text), share) for text, share in (each.options or {}).items() if share is not None]
            for each in found
        ]
        columns: dict[str, tuple[list[Any], type]] = {
            "value": ([each.source.value for each in found], object),
            "probability": ([each.probability for each in found], float),
            "options": (options, object),
            "note": ([each.note for each in found], str),
        }
        return pd.DataFrame({name: pd.Series(cells, index, dtype=kind) for name, (cells, kind) in columns.items()})

    def _inside(self, value: JsonValue, path: str) -> Iterator[Field]:
        if value.whole and (not value.members or value in self.enums):
            yield self.at(path, value)
            return
        for key, member in dict(value.members).items():
            yield from self._inside(member, path_to(path, key))

    def _listed(self, value: JsonValue, own: str, options: list[str]) -> Shares:
        """From the likeliest tokens there, where each option is one token: `true`, `false` or `null`."""
        token, *more = tokens_over(self.tokens, value.start, value.end)
        lead = token.text.removesuffix(own)
        natural = not (more or lead.strip() or self.text[: token.offset].endswith(" "))
        if not (natural and {"true", "false", "null"}.issuperset(options)) or token.logprob is None or not token.top:
            return {}
        listed = {each.text: math.exp(each.logprob) for each in reversed(token.top)}
        listed[token.text] = math.exp(token.logprob)
        known = {option: listed[lead + option] for option in options if lead + option in listed}
        unlisted = (len(options) - len(known)) * min(math.exp(token.top[-1].logprob), max(0, 1 - sum(listed.values())))
        if not (total := sum(known.values())) or unlisted > TOLERANCE * total:
            return {}
        return ranked({option: known[option] / (total + unlisted) if option in known else None for option in options})


def ranked(shares: Shares) -> Shares:
    return dict(sorted(shares.items(), key=lambda item: -(item[1] or 0)))
