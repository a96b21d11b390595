"""The two ways to get a model's answers: by generating them, and by the likelihood of each option's letter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbkit.analysis.evaluating import exam
from nbkit.analysis.evaluating.likelihood import LetterScorer
from nbkit.analysis.evaluating.options import Question
from nbkit.core.config import MAX_TOP_LOGPROBS, TEMPLATE_OPTIONS
from nbkit.core.errors import InputError
from nbkit.models.llm import LLM
from nbkit.models.mapping.answering import Settings
from nbkit.models.mapping.mapper import Mapper
from nbkit.models.mapping.method import _reporter
from nbkit.models.mapping.prompts import RowPrompts
from nbkit.results.views.markup import counted

if TYPE_CHECKING:
    import pandas as pd

_FRAMING = (*TEMPLATE_OPTIONS, "raw", "detail")
_SERVER_ALTERNATIVES = 20
_BEFORE, _AFTER = "nbkit_before_question", "nbkit_after_question"


class Generating:
    """Through `LLM.map`, and greedy unless the caller says otherwise."""

    method = ""

    def __init__(self, llm: LLM, frame: pd.DataFrame, template: str, settings: dict[str, Any]) -> None:
        greedy = "temperature" in llm.capabilities.options
        self._settings = {"temperature": 0, **settings} if greedy else settings
        self._llm, self._frame, self._template, self._earlier = llm, frame, template, llm.last_map
        self.notes: list[str] = []

    def run(self) -> None:
        self._llm.map(self._frame, self._template, **self._settings)

    def answers(self) -> pd.DataFrame | None:
        """As far as they got."""
        return None if self._llm.last_map is self._earlier else self._llm.last_map


class Weighing:
    """MMLU's method. Without a system message, thinking or images, it applies no chat template."""

    def __init__(
        self,
        llm: LLM,
        frame: pd.DataFrame,
        template: str,
        settings: dict[str, Any],
        prompts: RowPrompts,
        questions: Sequence[Question],
        examples: exam.Examples | None,
    ) -> None:
        framing = _framing(llm, settings, prompts)
        before = [
            exam.heading(subject) + (examples.before(prompts, at, question, subject) if examples else "")
            if not question.error
            else None
            for at, (question, subject) in enumerate(zip(questions, exam.subjects(frame), strict=True))
        ]
        around: dict[str, Any] = {_BEFORE: before, _AFTER: list(map(exam.listing, questions))}
        self._mapper = Mapper(
            llm,
            frame.assign(**around),
            f"{{{{{_BEFORE}}}}}{template}{{{{{_AFTER}}}}}",
            Settings(framing),
            images=settings.get("images"),
            checkpoint=settings.get("checkpoint"),
        )
        self._questions = questions
        shots = examples.shots if examples else 0
        self.method = f"log-likelihood, {shots}-shot" + ("" if framing["raw"] else ", in the chat template")
        self.notes = []
        if examples and examples.fewest < shots:
            self.notes.append(f"Some rows have {examples.fewest} of the {counted(shots, 'example')} asked for.")
        if len(counts := {len(question.options) for question in questions if not question.error}) > 1:
            self.notes.append(f"The rows have from {min(counts)} to {max(counts)} options.")

    def run(self) -> None:
        mapper, letters = self._mapper, [list(question.options) for question in self._questions]
        mapper.run(_reporter(mapper), LetterScorer(mapper.llm, mapper.config, letters))

    def answers(self) -> pd.DataFrame | None:
        if self._mapper.ending is None:
            return None
        probs = [(row and row.choice_probs) or {} for row in self._mapper.rows]
        letters = max((question.options for question in self._questions), key=len)
        found: pd.DataFrame = self._mapper.result[["output", "confidence", "stop_reason", "generated_tokens", "error"]]
        return found.assign(**{f"p_{letter}": [each.get(letter, math.nan) for each in probs] for letter in letters})


def _framing(llm: LLM, settings: dict[str, Any], prompts: RowPrompts) -> dict[str, Any]:
    instead = 'To generate the answers instead, put the options in the template and pass metric="multiple_choice".'
    if not llm.capabilities.score:
        raise InputError(f"The {llm.info.backend} backend cannot give the log-likelihood of an option. {instead}")
    for name, value in settings.items():
        if (
            name not in (*_FRAMING, "images", "checkpoint")
            and value is not None
            and (name, value) != ("temperature", 0)
        ):
            raise InputError(f"These options are scored by log-likelihood, which takes no {name}. {instead}")
    framing = {name: settings[name] for name in _FRAMING if settings.get(name) is not None}
    pictures = settings.get("images") is not None or any(not isinstance(p, str) for p in _first_parts(prompts))
    framing.setdefault("raw", not (pictures or framing.keys() & TEMPLATE_OPTIONS))
    if "top_logprobs" in llm.capabilities.options:
        framing["top_logprobs"] = MAX_TOP_LOGPROBS if llm.capabilities.logits else _SERVER_ALTERNATIVES
    return framing


def _first_parts(prompts: RowPrompts) -> Sequence[object]:
    for at in range(len(prompts)):
        try:
            return prompts.parts(at)
        except InputError:
            continue
    return []
