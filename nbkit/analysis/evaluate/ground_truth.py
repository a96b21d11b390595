"""What kind of set a table is, and what is right in each of its rows."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nbkit import metrics
from nbkit.analysis.evaluate import keys, references, tables
from nbkit.analysis.evaluate.grading import Key, Metric, is_built_in
from nbkit.analysis.evaluate.keys import KeyColumn
from nbkit.analysis.evaluate.options import Question, read_options, refuse_nan_options
from nbkit.core import checks, constraints
from nbkit.core.config import CONSTRAINTS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.options import build
from nbkit.core.tables.headers import normalized

if TYPE_CHECKING:
    import pandas as pd

_FOR_OPTIONS = (None, metrics.exact_match, metrics.multiple_choice)
_BY_PLACE = ("letters", "from_0", "from_1")


@dataclass(frozen=True)
class GroundTruth:
    """`description` says how the answers were read. Only multiple choice has `questions` and solved `examples`."""

    metric: Metric
    keys: list[Key]
    description: str
    questions: list[Question] = field(default_factory=list)
    by_likelihood: bool = False
    examples: list[Question] = field(default_factory=list)

    def prediction(self, at: int, output: str) -> str:
        """What the metric is given for a row's output."""
        return (self.questions[at].meant_by(output) or "") if self.questions else output


def read_ground_truth(
    frame: pd.DataFrame,
    used: Sequence[str],
    settings: Mapping[str, Any],
    answers: Any,
    answers_as: str | None,
    metric: Metric | None,
    options: Any,
    examples: pd.DataFrame | None,
    *,
    written: bool = False,
) -> GroundTruth:
    """`used` names the template's columns, and `written` means the answers exist already. See `evaluate`."""
    if isinstance(settings.get("choices"), str):
        raise InputError("choices lists the answers that every row may get. Name a column of options with options=.")
    choices = () if settings.get("choices") is None else constraints.choices("choices", settings["choices"])
    cells = tables.column(frame, answers, "answers")
    if options is None:
        names, vague = tables.option_columns(frame, answers)
    else:
        names, vague = list(options) if isinstance(options, (list, tuple)) else [options], False
    shown = not {normalized(name) for name in names}.isdisjoint(map(normalized, used))
    generated = written or shown or any(settings.get(name) is not None for name in CONSTRAINTS)
    for_options = metric in _FOR_OPTIONS and not (generated and metric is metrics.exact_match)
    if options is not None and names and not for_options:
        raise InputError('options is for multiple-choice sets. Pass metric="multiple_choice" with it, or leave it out.')
    column = _key_column(frame, names, answers, "frame") if names and for_options else None
    asked = metric is metrics.multiple_choice or answers_as in _BY_PLACE
    if column and options is None and not _is_multiple_choice(column, cells, choices, vague, generated, asked):
        column = None
    if column:
        _check_reading(answers_as, tuple(keys.READINGS), "a multiple-choice set")
        refuse_nan_options(frame, names, "frame")
        solved = None
        if examples is not None and not generated:
            solved = _key_column(examples, names, answers, "examples")
            refuse_nan_options(examples, names, "examples")
        way = answers_as or column.reading(solved)
        questions = column.with_answers(way)
        shots = []
        if solved:
            their_way = answers_as if answers_as and solved.mostly(answers_as) else solved.reading(column)
            shots = solved.with_answers(their_way)
        accepted = [Key(list(each.answers), each.error) for each in questions]
        description = f"{column.description(way)}, for the options in {', '.join(map(str, names))}"
        truth = GroundTruth(metrics.multiple_choice, accepted, description, questions, not generated, shots)
    else:
        metric = metric or (metrics.multiple_choice if asked else metrics.exact_match)
        lettered = metric is metrics.multiple_choice
        _check_reading(answers_as, _BY_PLACE if lettered else references.READINGS, "these answers")
        if answers_as is None and not lettered and _asks_for_collection(settings):
            answers_as = "text"  # JSON in a cell is the answer, and no list of answers
        truth = GroundTruth(metric, *references.read_references(frame, cells, metric, answers_as))
    if all(key.error for key in truth.keys):
        cure = " If the rows are not multiple choice, pass options=[]." if column and options is None else ""
        raise InputError(f"No row can be scored. {truth.keys[0].error}{cure}")
    if choices and is_built_in(truth.metric):
        _refuse_unreachable(frame, truth, choices)
    return truth


def _key_column(frame: pd.DataFrame, names: Sequence[Any], answers: Any, table: str) -> KeyColumn:
    return KeyColumn(frame, read_options(frame, names, table), tables.column(frame, answers, "answers", table), table)


def _is_multiple_choice(
    column: KeyColumn, cells: Sequence[Any], choices: Sequence[str], vague: bool, generated: bool, asked: bool
) -> bool:
    """Whether columns that only have the usual names for options are that."""
    if not generated:
        lettered = sum(isinstance(keys.letter_or_number(keys.key_text(cell)), str) for cell in cells)
        return not vague or column.mostly(*keys.READINGS) or 2 * lettered > len(cells)
    if not asked and any(key in choices or (vague and key[1:].isalpha()) for key in column.unmatched().values()):
        return False  # a further label, such as a tie between A and B
    if column.mostly("letters") or (asked and column.mostly(*keys.READINGS)):
        return True
    if vague or not column.mostly(*keys.READINGS):
        return False
    if choices:
        return not {keys.key_text(cell) for cell in cells} <= {"", *(choice.strip() for choice in choices)}
    if "text" not in column.fitting and column.mostly(*_BY_PLACE):
        raise InputError(
            "The answers are the options' numbers, and the model may answer with a letter or a number. Pass "
            'metric="multiple_choice" if it is asked for a letter, or metric="exact_match" if for that number.'
        )
    return True


def _asks_for_collection(settings: Mapping[str, Any]) -> bool:
    schema = build(GenerationConfig, None, {"schema": settings.get("schema")}).schema
    return schema is not None and schema.get("type") in ("object", "array")


def _check_reading(given: object, allowed: Sequence[str], what: str) -> None:
    if given is not None and not (isinstance(given, str) and given in allowed):
        checks.refuse(f"For {what}, answers_as", " or ".join(f'"{name}"' for name in allowed), given)


def _refuse_unreachable(frame: pd.DataFrame, truth: GroundTruth, choices: Sequence[str]) -> None:
    reached = set()
    for at, key in enumerate(truth.keys):
        case = (tuple(key.references), tuple(truth.questions[at].options.values()) if truth.questions else ())
        if key.error or case in reached:
            continue
        if not any(truth.metric(truth.prediction(at, choice), key.references) for choice in choices):
            raise InputError(
                f"The answer {reprlib.repr(key.references[0])} in {tables.row_name(frame, at)} is none of the choices "
                f"{reprlib.repr(list(choices))}, so the model could not give it. Add it to choices, or spell the "
                "answers as the choices are."
            )
        reached.add(case)
