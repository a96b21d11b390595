"""Which tokens to score for a text, alone or after a prompt, and which of the text's bytes each one stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbkit.core.errors import InputError
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.text import TextEncoder

_NOTHING_LEFT = "This tokenizer drops the whole text, so there is nothing to score."


@dataclass(frozen=True)
class ScoringPlan:
    """`ids` is all that the model reads. Those from `first` on are reported, with the bytes in `pieces`."""

    ids: list[int]
    first: int
    pieces: list[bytes]
    prompt: str | None = None
    straddler: int | None = None
    """The index of a reported token that holds the end of the prompt and the start of the text."""
    note: str | None = None

    def place(self, step: Step, position: int) -> Step:
        """The step for `ids[position]`, as it is reported."""
        index = position - self.first
        return replace(step, id=self.ids[position], piece=self.pieces[index], straddles=index == self.straddler)


def plan_ids(ids: list[int], first: int) -> ScoringPlan:
    """The tokens get numbers, but no text."""
    return ScoringPlan(ids, first, [b""] * (len(ids) - first))


def plan_text(encoder: TextEncoder, text: str) -> ScoringPlan:
    if (ids := encoder.tokenize(text)) == encoder.opening:
        raise InputError(_NOTHING_LEFT)
    return ScoringPlan(ids + encoder.closing, 0, encoder.shown(ids, text) + [b""] * len(encoder.closing))


def plan_answer(
    encoder: TextEncoder, prompt: str, prompt_ids: list[int], text: str, ids: list[int], echo: bool
) -> ScoringPlan:
    """`ids` are of prompt and text tokenized as one, as a model meets them in training. They are split by offset."""
    piece = encoder.vocabulary.piece
    first = shared_length(list(map(int, prompt_ids)), list(map(int, ids)))
    prompt_bytes = sum(len(piece(token)) for token in prompt_ids[first:])  # those that are in `ids[first:]`
    while first < len(ids) and 0 < (size := len(piece(ids[first]))) <= prompt_bytes:
        prompt_bytes -= size
        first += 1
    if first in (0, len(ids)):
        # Given ids stay as they are; and a token that swallowed the whole prompt could not be scored.
        ids, first, prompt_bytes = prompt_ids + encoder.continuation(text), len(prompt_ids), 0
    if first == len(ids):
        raise InputError(_NOTHING_LEFT)
    if echo:
        return ScoringPlan(ids, 0, encoder.shown(ids, prompt), prompt, first if prompt_bytes else None)
    pieces = [piece(token) for token in ids[first:]]
    pieces[0] = pieces[0][prompt_bytes:]
    return ScoringPlan(ids, first, pieces, prompt, 0 if prompt_bytes else None)


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many leading tokens two sequences have in common."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
