"""A model's score on labelled rows."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nbkit import metrics
from nbkit.analysis.evaluating import grading, tables
from nbkit.analysis.evaluating.exam import Examples
from nbkit.analysis.evaluating.options import Question
from nbkit.analysis.evaluating.reading import read_table
from nbkit.analysis.evaluating.sittings import Generating, Weighing
from nbkit.analysis.partial import keeping_partial
from nbkit.core import checks
from nbkit.core.config import GenerationConfig, build, changed_options
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.tokens import StopReason
from nbkit.models.llm import LLM
from nbkit.models.mapping.prompts import ImageFile, RowPrompts
from nbkit.results.evaluation import SHOWN_ROWS, Evaluation, Glimpse
from nbkit.results.views.live import passing_progress
from nbkit.results.views.markup import counted
from nbkit.results.views.pictures import thumbnail

if TYPE_CHECKING:
    import pandas as pd

_SHOTS, _MOST_SHOTS = 5, 1000
_THUMBNAILS, _THUMBNAIL_SIDE = 2, 80


def evaluate(
    llm: LLM,
    frame: pd.DataFrame,
    template: str,
    *,
    answers: str = "answer",
    answers_as: str | None = None,
    metric: str | grading.Metric | None = None,
    options: str | Sequence[str] | None = None,
    examples: pd.DataFrame | None = None,
    shots: int | None = None,
    **settings: Any,
) -> Evaluation:
    """Answer `template` for each row, and score that against the `answers` column. Other keywords are `LLM.map`'s.

    A multiple-choice set is scored by log-likelihood, after `shots` solved `examples`, unless the template shows its
    options. They are in the columns that `options` names, or under a usual name such as `choices` or `A` to `D`.
    Other sets are scored by `exact_match` unless `metric` is given.
    Where the answers can be read in two ways, an error asks for `answers_as`.
    After an interrupt or an error, `Evaluation.last` holds the rows that were finished.
    """
    if not isinstance(llm, LLM):
        checks.refuse("llm", "a language model from nbkit.load", llm)
    started, given_rows = time.perf_counter(), frame
    frame, settings = tables.tidied(frame, template, "frame"), _with_config(**settings)
    prompts = RowPrompts(frame, template, llm._reader(), images=settings.get("images"))
    used = tables.used_by(template, frame)
    count = (0 if examples is None else _SHOTS) if shots is None else checks.whole("shots", shots, 0, _MOST_SHOTS)
    source = tables.tidied(examples, template, "examples") if examples is not None and count else None
    reading = read_table(
        frame,
        used,
        settings,
        answers=answers,
        answers_as=answers_as,
        metric=None if metric is None else metrics._named(metric),
        options=options,
        examples=source,
    )
    function, keys, questions, weighed = reading.metric, reading.keys, reading.questions, reading.weighed
    sitting: Generating | Weighing
    if weighed:
        source, solved = (frame, questions) if source is None else (source, reading.examples)
        pool = Examples(source, RowPrompts(source, template, llm._reader()), solved, count) if count else None
        sitting = Weighing(llm, frame, template, settings, prompts, questions, pool)
    elif examples is not None or shots:
        raise InputError(
            "examples and shots are for sets that are scored by log-likelihood. Name the options' columns with "
            "options=, or write the examples into the template."
        )
    else:
        sitting = Generating(llm, frame, template, settings)
    failures: list[Exception | None] = []

    def result(reason: StopReason) -> Evaluation | None:
        if (given := sitting.answers()) is None:
            return None
        said = [reading.said(at, each) if isinstance(each, str) else each for at, each in enumerate(given["output"])]
        rows, raised = grading.graded(given, said, keys, function)
        failures.append(raised)
        unparsed = grading.unparsed(rows, said) if function is metrics.multiple_choice else None
        notes = [*prompts.hints, *sitting.notes, *grading.accounts(rows)]
        notes += [f"{counted(unparsed, 'answer')} named no option and scored 0."] if unparsed else []
        notes += [f"Skipped {counted(empty, 'empty row')}."] if (empty := len(given_rows) - len(frame)) else []
        evaluation = Evaluation(
            metric="accuracy" if weighed else getattr(function, "__name__", "score").replace("<lambda>", "score"),
            model=llm.info,
            stop_reason=reason,
            time_s=time.perf_counter() - started,
            unparsed=unparsed,
            reading=f'The column "{answers}" was read as {reading.words}.',
            notes=tuple(notes),
            _rows=_with_inputs(rows, frame, used),
            _method=sitting.method,
        )
        shown = evaluation._order()[:SHOWN_ROWS]
        return replace(evaluation, _shown={at: _glimpse(llm, prompts, questions, at) for at in shown})

    with keeping_partial(Evaluation, result), passing_progress():
        sitting.run()
    Evaluation.last = whole = result(StopReason.COMPLETED)
    assert whole is not None
    if whole.errors == whole.total_rows:
        cause = next(error for error, key in zip(whole._rows["error"], keys, strict=True) if not key.error)
        raise InputError(f"Every row failed; they are in nbkit.Evaluation.last. The first: {cause}") from failures[-1]
    return whole


def _with_config(config: object = None, **settings: Any) -> dict[str, Any]:
    """What a `config` sets, as keywords: so it leaves a run greedy, and its `choices` are checked like any."""
    whole = build(GenerationConfig, config, {})
    return {**{name: getattr(whole, name) for name in sorted(changed_options(whole))}, **settings}


def _with_inputs(rows: pd.DataFrame, frame: pd.DataFrame, used: list[str]) -> pd.DataFrame:
    """The template's columns go first, if they hold text or numbers and their names are free."""
    from pandas.api.types import infer_dtype

    for name in reversed(dict.fromkeys(used)):
        cells = frame.iloc[:, [str(each) for each in frame.columns].index(name)]
        if name not in rows and infer_dtype(cells) not in ("mixed", "bytes"):
            rows.insert(0, name, cells.copy().set_axis(rows.index))
    return rows


def _glimpse(llm: LLM, prompts: RowPrompts, questions: Sequence[Question], at: int) -> Glimpse:
    """What cannot be read is left out: the row's error says why."""
    pictures = []
    with suppress(NbkitError):
        for part in [part for part in prompts.own_parts(at) if not isinstance(part, str)][:_THUMBNAILS]:
            image = part.opened(llm._max_pixels) if isinstance(part, ImageFile) else part
            pictures.append(thumbnail(image, _THUMBNAIL_SIDE))
    return Glimpse("\n".join(prompts.texts(at)), "".join(pictures), questions[at].options if questions else {})
