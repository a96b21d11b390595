"""The two ways to get a model's answers: by generating them, and by the likelihood of each option's letter."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from nbkit.analysis.evaluate.ground_truth import GroundTruth
from nbkit.analysis.evaluate.likelihood import score_rows
from nbkit.analysis.evaluate.mmlu_prompt import FewShotExamples, heading, listing, subjects
from nbkit.analysis.evaluate.options import Question
from nbkit.analysis.evaluate.voting import vote_key
from nbkit.core.config import MAX_TOP_LOGPROBS, PROMPT_OPTIONS, TEMPLATE_OPTIONS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.options import build
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.models.mapping.api import MapCall
from nbkit.models.mapping.prompts import RowPrompts
from nbkit.models.mapping.run import MapRun, progress_reporter
from nbkit.models.mapping.template import Template
from nbkit.views.markup import counted

if TYPE_CHECKING:
    import pandas as pd

_RUN_OPTIONS = ("images", "checkpoint")
_COLUMNS = ["output", "confidence", "stop_reason", "generated_tokens", "error"]
_GRADES = ("references", "score")
_SERVER_ALTERNATIVES = 20
_BEFORE, _AFTER = "nbkit_before_question", "nbkit_after_question"


class Method(NamedTuple):
    """`answers` gives the frame as far as `run` got, or `None` if it did not begin. It may add to `notes`."""

    run: Callable[[], object]
    answers: Callable[[], pd.DataFrame | None]
    config: GenerationConfig
    name: str = ""
    notes: Sequence[str] = ()


def by_generation(
    llm: LLM,
    frame: pd.DataFrame,
    template: Template,
    settings: dict[str, Any],
    truth: GroundTruth,
    variables: Mapping[str, Any] | None,
) -> Method:
    """As `LLM.map` would, and greedy unless the caller says otherwise or takes a vote."""
    if (samples := settings.get("samples")) is None and "temperature" in llm.capabilities.options:
        settings = {"temperature": 0, **settings}
    (key, voted_on), notes = vote_key(truth, settings), []
    call = MapCall(client_of(llm), frame, template, key, _GRADES, variables, **settings)

    def answers() -> pd.DataFrame | None:
        if call.progress.ending is None:
            return None
        if samples is not None:
            notes.append(f"Each answer is the majority of {counted(samples, 'sample')}, which voted on {voted_on}.")
        notes.extend(call.progress.caveats())
        return call.progress.result

    return Method(call.run, answers, call.progress.layout.config, notes=notes)


def by_likelihood(
    llm: LLM,
    frame: pd.DataFrame,
    template: Template,
    settings: dict[str, Any],
    prompts: RowPrompts,
    questions: Sequence[Question],
    examples: FewShotExamples | None,
    variables: Mapping[str, Any] | None,
) -> Method:
    """MMLU's method. Without a system message, thinking or images, it applies no chat template."""
    options = _scoring_options(llm, settings, prompts)
    before: list[str | None] = []
    for at, (question, subject) in enumerate(zip(questions, subjects(frame), strict=True)):
        solved = examples.before(prompts, at, question, subject) if examples and not question.error else ""
        before.append(None if question.error else heading(subject) + solved)
    around: dict[str, Any] = {_BEFORE: before, _AFTER: list(map(listing, questions))}
    frame, template = frame.assign(**around), template.around(f"{{{{{_BEFORE}}}}}", f"{{{{{_AFTER}}}}}")
    config, (images, checkpoint) = build(GenerationConfig, None, options), map(settings.get, _RUN_OPTIONS)
    run = MapRun(
        client_of(llm), frame, template, config, options, images=images, variables=variables, checkpoint=checkpoint
    )
    letters = [list(question.options) for question in questions]

    def answers() -> pd.DataFrame | None:
        if run.progress.ending is None:
            return None
        probs = [(row and row.choice_probs) or {} for row in run.progress.rows]
        columns = {f"p_{letter}": [each.get(letter, math.nan) for each in probs] for letter in max(letters, key=len)}
        return run.progress.result[_COLUMNS].assign(**columns)

    shots, notes = examples.shots if examples else 0, []
    if examples and examples.fewest < shots:
        notes.append(f"Some rows have {examples.fewest} of the {counted(shots, 'example')} asked for.")
    if len(counts := {len(question.options) for question in questions if not question.error}) > 1:
        notes.append(f"The rows have from {min(counts)} to {max(counts)} options.")
    name = f"log-likelihood, {shots}-shot" + ("" if options["raw"] else ", in the chat template")
    scorer = partial(score_rows, run.client, run.config, letters)
    return Method(lambda: run.run(progress_reporter(run.progress), scorer), answers, run.config, name, notes)


def _scoring_options(llm: LLM, settings: dict[str, Any], prompts: RowPrompts) -> dict[str, Any]:
    instead = 'To generate the answers instead, put the options in the template and pass metric="multiple_choice".'
    if not llm.capabilities.score:
        raise InputError(f"The {llm.info.backend} backend cannot give the log-likelihood of an option. {instead}")
    for name, value in settings.items():
        if name not in PROMPT_OPTIONS + _RUN_OPTIONS and value is not None and (name, value) != ("temperature", 0):
            raise InputError(f"These options are scored by log-likelihood, which takes no {name}. {instead}")
    if prompts.template.is_chat and prompts.template.turns[-1]["role"] == "assistant":
        raise InputError(
            f"An option's letter is scored as the whole reply, so end the messages with the user's. {instead}"
        )
    options = {name: settings[name] for name in PROMPT_OPTIONS if settings.get(name) is not None}
    plain = settings.get("images") is None and all(isinstance(part, str) for part in _first_parts(prompts))
    options.setdefault("raw", plain and not (prompts.template.is_chat or options.keys() & TEMPLATE_OPTIONS))
    if "top_logprobs" in llm.capabilities.options:
        options["top_logprobs"] = MAX_TOP_LOGPROBS if llm.capabilities.logits else _SERVER_ALTERNATIVES
    return options


def _first_parts(prompts: RowPrompts) -> Sequence[object]:
    for at in range(len(prompts)):
        with suppress(InputError):
            return prompts.parts(at)
    return []
