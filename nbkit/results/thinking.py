"""Finding a model's thinking at the start of its text."""

from __future__ import annotations

from dataclasses import dataclass

_TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")]


@dataclass(frozen=True)
class Thinking:
    text: str
    answer_offset: int | None
    """Where the answer begins; `None` while the thinking is still open."""


def find_thinking(prompt: str, text: str) -> Thinking | None:
    """The thinking that `text` opens with. Some templates write the opening tag into the prompt."""
    for opening, closing in _TAGS:
        if text.lstrip().startswith(opening):
            start = text.index(opening) + len(opening)
        elif prompt.rstrip().endswith(opening):
            start = 0
        else:
            continue
        thought, closed, answer = text[start:].partition(closing)
        return Thinking(thought.strip(), len(text) - len(answer.lstrip()) if closed else None)
    return None
