"""From a model's answers to scores, with every row that has none accounted for."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbkit import metrics
from nbkit.core.errors import InputError
from nbkit.metrics.letters import letter
from nbkit.results.evaluation import cut_off, failed
from nbkit.results.rows import NOT_DONE
from nbkit.views.markup import counted

if TYPE_CHECKING:
    import pandas as pd

Metric = Callable[[Any, Any], float]


class Key(NamedTuple):
    """A row's accepted answers, or why it cannot be scored. `written` is the text that they were unpacked from."""

    references: list[Any]
    error: str | None = None
    written: str = ""

    def accepted(self, output: str) -> list[Any]:
        """The references, or the output itself if it repeats what was written."""
        verbatim = self.written and "".join(output.split()) == "".join(self.written.split())
        return [output] if verbatim else list(self.references)


def is_built_in(metric: Metric) -> bool:
    return getattr(metric, "__module__", None) == metrics.__name__


def graded(
    answers: pd.DataFrame, predictions: Sequence[Any], keys: Sequence[Key], metric: Metric
) -> tuple[pd.DataFrame, Exception | None]:
    """`answers` with columns of `references` and each prediction's `score`; and the metric's first error, if any."""
    import pandas as pd

    scores, errors, raised = [], [], None
    for output, failure, key in zip(predictions, answers["error"], keys, strict=True):
        score, error = math.nan, key.error or (failure if isinstance(failure, str) else None)
        if error is None:
            try:
                score = _checked(metric(output, key.accepted(output)))
            except Exception as problem:
                error, raised = f"The metric failed ({type(problem).__name__}: {problem})", raised or problem
        elif not key.error and error != NOT_DONE:
            score = 0.0
        scores.append(score)
        errors.append(error)
    rows = answers.assign(error=pd.Series(errors, dtype=object).array).astype({"error": object})
    rows.insert(1, "references", pd.Series([key.references for key in keys], dtype=object).to_numpy())
    rows.insert(2, "score", scores)
    return rows, raised


def unparsed(rows: pd.DataFrame, predictions: Sequence[Any]) -> int:
    return sum(fine and letter(output) is None for output, fine in zip(predictions, rows["error"].isna(), strict=True))


def caveats(rows: pd.DataFrame) -> list[str]:
    """What a reader must know to trust the score."""
    wrong = failed(rows)
    scored, fine = rows["score"].notna().to_numpy(), rows["error"].isna().to_numpy()
    notes = []
    if count := int((wrong & scored).sum()):
        rest = f" The others alone score {rows['score'][fine].mean():.1%}." if fine.any() else ""
        notes.append(f"{counted(count, 'row')} failed and scored 0.{rest}")
    if (left_out := wrong & ~scored).any():
        cause = rows["error"][left_out].iloc[0]
        notes.append(f"Left out {counted(int(left_out.sum()), 'row')} that could not be scored. The first: {cause}")
    if (cut := cut_off(rows)).any():
        whole = rows["score"][scored & ~cut]
        rest = f" The others alone score {whole.mean():.1%}." if len(whole) else ""
        notes.append(f"{counted(int(cut.sum()), 'answer')} ran out of tokens before the end. Raise max_tokens.{rest}")
    return notes


def _checked(score: object) -> float:
    if not isinstance(score, (numbers.Real, np.bool_)) or not -1e-9 <= float(score) <= 1 + 1e-9:
        raise InputError(f"it must give a number from 0 to 1, not {reprlib.repr(score)}")
    return min(1.0, max(0.0, float(score)))
