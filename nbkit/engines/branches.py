"""What a branch takes from the answer that it leaves."""

from __future__ import annotations

import re
from collections.abc import Sequence

from nbkit.core.errors import InputError
from nbkit.core.identity import ModelInfo
from nbkit.decoding.choices import spaced
from nbkit.decoding.detokenizer import Step, step_of
from nbkit.decoding.prompts import PromptEncoder
from nbkit.decoding.text import TextEncoder
from nbkit.results.generation import Generation

_KEPT = re.compile(r"The numbers of (?:the first|tokens \d+ to) (\d+)(?: tokens)? are from (.*)\.", re.DOTALL)


def kept_steps(encoder: TextEncoder, parent: Generation, at: int) -> list[Step]:
    ids = [token.id for token in parent.tokens]
    if not parent.prompt_ids or None in ids:
        raise InputError("That answer has no token ids. Generate it with an in-process backend.")
    known = [token for token in ids if token is not None]
    encoder.require_own(known, parent.text, parent.model.name, () if parent.images else parent.prompt_ids)
    return [step_of(token, encoder.vocabulary.piece(i)) for i, token in zip(known, parent.tokens[:at], strict=False)]


def forced_ids(encoder: TextEncoder, token: int | str) -> list[int]:
    ids = [token] if isinstance(token, int) else encoder.data_ids(token)
    encoder.check_ids(ids)
    if not ids:
        raise InputError(f"This tokenizer has no tokens for {token!r}. Use other text.")
    return ids


def next_in_choices(encoder: PromptEncoder, answer: Generation, start: Sequence[int | None]) -> list[int | None]:
    """For each of an answer's choices, the token that follows `start` in it; `None` if it does not begin so."""
    space = first_space(encoder, answer) and encoder.space_before_answer("", answer.config)
    end = sorted(encoder.vocabulary.end_ids)[:1]
    whole = [[*encoder.data_ids(text), *end] for text in spaced(answer.choice_probs or (), space)]
    return [ids[len(start)] if ids[: len(start)] == list(start) and ids[len(start) :] else None for ids in whole]


def first_space(encoder: TextEncoder, answer: Generation) -> str:
    first = encoder.vocabulary.piece(answer.tokens[0].id or 0)[:1] if answer.tokens else b""
    return first.decode() if first.isspace() else ""


def hidden_space(encoder: TextEncoder, answer: Generation) -> str:
    """The chat template's space, which the first token has and the text has not."""
    return "" if answer.text[:1].isspace() else first_space(encoder, answer)


def notes_on_kept(parent: Generation, at: int, here: ModelInfo) -> list[str]:
    """Whose numbers a branch keeps, unless all are this model's. `parent` may be a branch with such notes."""
    earlier = [(min(int(found[1]), at), found[2]) for note in parent.notes if (found := _KEPT.fullmatch(note))]
    stretches: list[tuple[int, int, str]] = []
    for end, model in [*earlier, (at, str(parent.model))]:
        if end > (start := stretches[-1][1] if stretches else 0):
            stretches.append((start, end, model))
    while stretches and stretches[-1][2] == str(here):
        stretches.pop()
    return [
        f"The numbers of {f'tokens {start + 1} to {end}' if start else f'the first {end} tokens'} are from {model}."
        for start, end, model in stretches
    ]
