"""Making one answer of a row's samples, by a majority vote."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from nbkit.core import checks
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.tokens import StopReason
from nbkit.models.seeding import checked_count
from nbkit.results.field_columns import field_columns
from nbkit.results.rows import Draws, Row, Tally, parsed_value
from nbkit.results.votes import CUT_OFF, answer_keys, calls_key, json_key, vote, voters

VoteKey: TypeAlias = Callable[[int, str], object]
"""What a sample votes for, from its row's position and its text. `None` abstains."""


@dataclass(frozen=True)
class Voting:
    """Without a `key`, whole answers are compared."""

    samples: int
    key: VoteKey | None = None

    @classmethod
    def of(cls, samples: object, vote_on: object, config: GenerationConfig) -> Voting | None:
        """From the caller's arguments."""
        if samples is None:
            if vote_on is not None:
                raise InputError("vote_on says what several samples vote on. Add samples=N, or leave it out.")
            return None
        return cls(checked_count("samples", samples), None if vote_on is None else _key(vote_on, config))

    def winner(self, position: int, draws: Draws, config: GenerationConfig) -> Row:
        """The first sample of the largest group. If `key` fails, the first of all, with that error."""
        endings = [_ending(row, config) for row in draws.rows]
        able = [row if votes else None for row, votes in zip(draws.rows, voters(endings), strict=True)]
        try:
            groups = vote(self._keys(position, able, config)).groups
        except Exception as error:  # the caller's function may raise anything
            cause = f"vote_on failed ({type(error).__name__}: {error}). To abstain, it must return None."
            return replace(draws.standing_for_all(0), stop_reason=StopReason.ERROR.value, error=cause)
        sizes = {group[0]: sum(draws.counts[at] for at in group) for group in groups}
        best = max(sorted(sizes), key=sizes.__getitem__, default=0)
        cut_off = sum(n for row, n in zip(draws.rows, draws.counts, strict=True) if row.stop_reason in CUT_OFF)
        tally = Tally(sizes.get(best, 0), sum(sizes.values()), cut_off)
        return replace(draws.standing_for_all(best), tally=tally)

    def _keys(self, position: int, rows: list[Row | None], config: GenerationConfig) -> list[object]:
        """If every sample abstains, their whole answers are compared."""
        texts = [row.output if row else None for row in rows]
        if self.key and vote(keys := [None if text is None else self.key(position, text) for text in texts]).groups:
            return keys
        whole = zip(rows, answer_keys(texts, config), strict=True)
        return [calls_key(row.calls()) if row and row.tool_calls else key for row, key in whole]


def _ending(row: Row, config: GenerationConfig) -> StopReason | None:
    """As `votes.ending`. Besides, an answer that the schema's class refuses, or a broken call, cannot win."""
    unfinished = config.constraint is not None and row.stop_reason != StopReason.EOS
    if unfinished or parsed_value(row, config)[1] is not None:
        return None
    return next((reason for reason in StopReason if reason == row.stop_reason), None)


def _key(vote_on: object, config: GenerationConfig) -> VoteKey:
    if callable(vote_on):
        return lambda _, text: vote_on(text)
    if not isinstance(vote_on, str) or config.schema is None:
        checks.refuse("vote_on", "a function of an answer's text or, under a schema, a field's name", vote_on)
    if vote_on not in (fields := [column.field for column in field_columns(config.schema, ())]):
        hint = did_you_mean(vote_on, fields) or " Name one, or pass a function of the answer's text."
        raise InputError(f"vote_on is {vote_on[:60]!r}, which is no top-level field of the schema.{hint}")

    def field_key(_: int, text: str) -> object:
        value = json.loads(text)
        if not isinstance(value, dict) or vote_on not in value:
            return None
        return json_key(json.dumps(value[vote_on]))

    return field_key
