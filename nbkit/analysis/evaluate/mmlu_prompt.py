"""The text around each question of a multiple-choice set, in MMLU's wording."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from nbkit.analysis.evaluate.options import Question
from nbkit.analysis.evaluate.tables import column
from nbkit.core.errors import InputError
from nbkit.models.mapping.prompts import RowPrompts

if TYPE_CHECKING:
    import pandas as pd


def listing(question: Question) -> str:
    """What follows the question."""
    return "".join(f"\n{letter}. {text}" for letter, text in question.options.items()) + "\nAnswer:"


def subjects(frame: pd.DataFrame) -> list[str | None]:
    try:
        return [cell.strip() or None if isinstance(cell, str) else None for cell in column(frame, "subject", "")]
    except InputError:
        return [None] * len(frame)


def heading(subject: str | None) -> str:
    if not subject:
        return ""
    return f"The following are multiple choice questions (with answers) about {subject.replace('_', ' ')}.\n\n"


class FewShotExamples:
    """Solved questions. Each row gets the first `shots` of its subject, but never its own question."""

    def __init__(self, frame: pd.DataFrame, prompts: RowPrompts, questions: Sequence[Question], shots: int) -> None:
        self.shots = shots
        self._by_subject: dict[str | None, list[tuple[str, str]]] = defaultdict(list)
        self.fewest = shots
        for at, (question, subject) in enumerate(zip(questions, subjects(frame), strict=True)):
            if not question.error and (text := _text(prompts, at)) is not None:
                for group in {subject, None}:
                    self._by_subject[group].append((text + listing(question), question.answers[0]))
        if not self._by_subject:
            cause = next((question.error for question in questions if question.error), "Give some whole rows.")
            raise InputError(f"None of the examples can be used. {cause}")

    def before(self, prompts: RowPrompts, at: int, question: Question, subject: str | None) -> str:
        own = (_text(prompts, at) or "") + listing(question)
        pool = self._by_subject.get(subject if len(self._by_subject) > 1 else None, [])
        chosen = list(islice((f"{text} {answer}\n\n" for text, answer in pool if text != own), self.shots))
        self.fewest = min(self.fewest, len(chosen))
        return "".join(chosen)


def _text(prompts: RowPrompts, at: int) -> str | None:
    try:
        parts: list[Any] = prompts.question(at)
    except InputError:
        return None
    if not all(isinstance(part, str) for part in parts):
        raise InputError("Few-shot examples are only for questions without images. Leave out examples and shots.")
    return "".join(parts)
