"""The rows on which a run and the reference scored differently, with both answers side by side."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbkit.results.evaluation import (
    Evaluation,
    Glimpse,
    cut_off,
    question_columns,
    rows_of,
    template_columns,
    view_details,
)
from nbkit.results.experiment import Experiment, paired_rows
from nbkit.views import graded_rows, markup
from nbkit.views.graded_rows import flat
from nbkit.views.markup import BLUE, ORANGE, escape

_MOST_INPUTS = 3


def flips_table(experiment: Experiment, name: str, most: int) -> tuple[str, str]:
    """At most `most` rows, as HTML and as text."""
    flips = _flips(experiment, name, most)
    head = ["row", "input", flat(experiment.reference, 30), flat(name, 30), "expected"]
    html, text = [], [head]
    for both in flips:
        row = both[0]
        colours = (BLUE, ORANGE) if row["score"] > both[1]["score"] else (ORANGE, BLUE)
        answers = map(graded_rows.answer_cell, both, colours)
        html.append(
            [graded_rows.label_cell(row), graded_rows.input_cell(row), *answers, graded_rows.expected_cell(row)]
        )
        answers_text = [f"{graded_rows.mark(each)} {flat(graded_rows.answer(each), 20)}" for each in both]
        text.append([flat(row["label"], 12), flat(row["text"], 36), *answers_text, flat(graded_rows.expected(row), 16)])
    given = max(40 if row["pictures"] else len(row["text"]) for row, _ in flips)
    said = max(len(graded_rows.answer(each)) for both in flips for each in both)
    expected = max(len(graded_rows.expected(row)) for row, _ in flips)
    needs = [min(60, max(30, need)) for need in (given, said, said, expected)]
    widths = ["9%", *(f"{91 * need // sum(needs)}%" for need in needs)]
    count = int(np.count_nonzero(paired_rows(experiment)[name].deltas))
    others = f"flips({flat(name, 60)!r}) has all {count:,}" * (count > len(flips))
    table = graded_rows.folded_table(map(escape, head), html, widths, escape(others))
    return table, markup.aligned(text[: graded_rows.OPEN_ROWS + 1])


def _flips(experiment: Experiment, name: str, most: int) -> list[tuple[Any, Any]]:
    """Losses and wins in their true proportion: the largest first, then those whose pictures and options were kept."""
    first, second = experiment[experiment.reference], experiment[name]
    (ours, theirs, _), deltas = paired_rows(experiment)[name]
    kept, also_kept = view_details(first)[0], view_details(second)[0]
    order = np.lexsort((~(np.isin(ours, list(kept)) | np.isin(theirs, list(also_kept))), -np.abs(deltas)))
    sides = [order[sign * deltas[order] > 0] for sign in (-1, 1)]
    turns = sorted((rank / len(side), pair) for side in sides for rank, pair in enumerate(side[:most]))
    flips = []
    for _, pair in turns[:most]:
        at, other_at = int(ours[pair]), int(theirs[pair])
        given = kept.get(at) or also_kept.get(other_at) or _glimpse(first, at)
        flips.append((_row(first, at, given), _row(second, other_at, given)))
    return flips


def _row(run: Evaluation, at: int, given: Glimpse) -> dict[Any, Any]:
    one = rows_of(run).iloc[at : at + 1]
    return one.to_dict("records")[0] | given._asdict() | {"label": str(one.index[0]), "cut": cut_off(one)[0]}


def _glimpse(run: Evaluation, at: int) -> Glimpse:
    cells = {name: column.iloc[at] for name, column in question_columns(run).items()}
    texts = [str(cells[name]) for name in template_columns(run)]
    if not texts:  # without a template, the first text is likely the question
        texts = [cell for cell in cells.values() if isinstance(cell, str)][:1]
    return Glimpse("\n".join(texts[:_MOST_INPUTS]), (), {})
