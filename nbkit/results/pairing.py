"""Which rows of two evaluations are the same question.

An index proves little, since it may be reset or repeated. So rows are known by what they hold, and by their index only
where that leaves a doubt and nothing speaks against it.
"""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbkit.core.errors import InputError
from nbkit.results.baselines import distinct_references
from nbkit.results.evaluation import Evaluation, column_of, question_columns, rows_of, template_columns, view_details

if TYPE_CHECKING:
    import pandas as pd

INDEX = "index"
_MOSTLY = 0.8
_WRITTEN_BY_MAP = ("output", "stop_reason", "generated_tokens", "error", "seed", "voters", "cut_off")
_CURE = 'If they are the same questions, name a column that identifies each with on=, or pass on="index".'


class Pairs(NamedTuple):
    """The positions of the same rows in the reference and in the other run. `blind` if only the index says so."""

    reference: Any
    other: Any
    blind: bool = False


def paired(runs: dict[str, Evaluation], on: Sequence[str] | None) -> Pairs:
    """Of two runs, the reference first. Runs that cannot be paired for certain are refused."""
    both, (first, second) = " and ".join(map(repr, runs)), runs.values()
    if _metric(first) != _metric(second):
        raise InputError(
            f"{both} were scored by different metrics, {first.metric} and {second.metric}. Score them by the same "
            "one: nbkit.grade(evaluation.to_frame(), answers='references', metric=...) needs no new answers."
        )
    size, (references, lists) = first.total_rows, distinct_references(chain(*(_references(r) for r in (first, second))))
    if len(lists) > 1:  # their order means nothing
        references = distinct_references(sorted(map(str, each)) for each in lists)[0][references]
    pairs = _by_contents(first, second, references, both) if on is None else _by_name(first, second, on, both)
    scored = _scored(first)[pairs.reference] & _scored(second)[pairs.other]
    if len(unlike := np.flatnonzero((references[pairs.reference] != references[size + pairs.other]) & scored)):
        at, other_at = pairs.reference[unlike[0]], pairs.other[unlike[0]]
        shown = reprlib.repr(_references(first).iloc[at]), reprlib.repr(_references(second).iloc[other_at])
        cure = "Grade both against the same answers."
        if pairs.blind:
            cure = "If the rows were reordered, keep their index, or a column with the question or an id."
        raise InputError(
            f"{both} have different references in {len(unlike):,} of {len(scored):,} rows: {_row(first, at)} has "
            f"{shown[0]} and {shown[1]}. {cure}"
        )
    return pairs


def _by_name(first: Evaluation, second: Evaluation, on: Sequence[str], both: str) -> Pairs:
    def cells(run: Evaluation, name: str) -> Any:
        return rows_of(run).index if name == INDEX and name not in question_columns(run) else column_of(run, name, "on")

    keys, size = _combined([_codes(cells(first, name), cells(second, name)) for name in on]), first.total_rows
    if not _unique(keys, size):
        raise InputError(f"on={list(on)!r} does not identify the rows of {both}: some values repeat. Add a column.")
    if not len((pairs := _joined(keys, size)).other):
        raise InputError(f"{both} share no value of {', '.join(on)}. Evaluate both on the same rows.")
    return pairs


def _by_contents(first: Evaluation, second: Evaluation, references: Any, both: str) -> Pairs:
    size, columns = first.total_rows, _identifying(first, second)
    index = _codes(rows_of(first).index, rows_of(second).index)
    keys = _combined([np.zeros_like(index), *columns.values()])
    telling = bool(columns) and _mostly_distinct(keys, size)
    if all(np.array_equal(each[:size], each[size:]) for each in (index, keys, references)):
        return Pairs(np.arange(size), np.arange(size), not columns)
    by_index = _joined(_numbered(index, size), size)._replace(blind=not telling)
    agree = np.array_equal(keys[by_index.reference], keys[size + by_index.other])
    pairs = None
    if columns and _unique(keys, size):
        pairs = _joined(keys, size)
    elif _unique(index, size) and agree and len(by_index.other):
        pairs = by_index
    elif telling and not any(_has_pictures(run) for run in (first, second)):
        pairs = _joined(_numbered(keys, size, references), size)  # a question that is asked twice is the same one
    elif not _unique(index, size) and _unique(labelled := _combined([index, keys]), size):
        pairs = _joined(labelled, size)._replace(blind=True)
    if pairs is not None:
        _refuse_changed_rows(columns, pairs, size, both)
    if pairs is not None and len(pairs.other):
        return pairs
    for name, codes in columns.items():
        if len(unlike := np.flatnonzero(codes[by_index.reference] != codes[size + by_index.other])):
            at, other_at = by_index.reference[unlike[0]], by_index.other[unlike[0]]
            cells = _cell(first, name, at), _cell(second, name, other_at)
            problem = "share no row" if pairs else "have rows that cannot be matched"
            raise InputError(
                f"{both} {problem}: in {_row(first, at)}, {name} is {cells[0]} and {cells[1]}. "
                f"Evaluate both on the same rows. {_CURE}"
            )
    if pairs or not len(by_index.other):
        raise InputError(f"{both} share no row. Evaluate both on the same rows. {_CURE}")
    raise InputError(
        f"The rows of {both} cannot be matched: their index repeats, and no column tells them apart. "
        "Evaluate both on the same frame, or give it a column of ids and name that with on=."
    )


def _refuse_changed_rows(columns: dict[str, Any], pairs: Pairs, size: int, both: str) -> None:
    """If one column matches the rows that were left over, another changed, and the rest are no fair sample."""
    for name, codes in columns.items():
        ours, theirs = np.delete(codes[:size], pairs.reference), np.delete(codes[size:], pairs.other)
        count = int(np.isin(ours, theirs).sum())
        if 2 * count > min(len(ours), len(theirs)) and _mostly_distinct(codes, size):
            same = _joined(_numbered(codes, size), size)
            changed = [
                other for other, each in columns.items() if (each[same.reference] != each[size + same.other]).any()
            ]
            raise InputError(
                f"In {both}, rows with the same {name} differ in {', '.join(changed)[:200]}. "
                f"If they are the same questions, pass on={name!r}."
            )


def _identifying(first: Evaluation, second: Evaluation) -> dict[str, Any]:
    """The codes of the columns that a row is known by: the templates', then other text, then whole numbers."""
    from pandas.api.types import is_float_dtype, is_numeric_dtype

    ours, theirs, size = question_columns(first), question_columns(second), first.total_rows
    shared = [name for name in ours if name in theirs]
    shown = [name for name in shared if name in (*template_columns(first), *template_columns(second))]
    rest = [name for name in shared if name not in (*shown, *_WRITTEN_BY_MAP) and not is_float_dtype(ours[name])]
    columns = {name: _codes(ours[name], theirs[name]) for name in shown}
    for numeric in (False, True):
        if columns and _mostly_distinct(_combined(list(columns.values())), size):
            break
        for name in (name for name in rest if is_numeric_dtype(ours[name]) == numeric):
            codes = _codes(ours[name], theirs[name])
            # What is the same in all of a run's rows, such as the model's name, is about the run.
            if len(codes) == 2 or np.ptp(codes[:size]) or np.ptp(codes[size:]):
                columns[name] = codes
    return columns


def _codes(ours: Any, theirs: Any) -> Any:
    """A number for each cell of both, the same for equal cells."""
    import pandas as pd

    return pd.factorize(np.concatenate([ours.to_numpy(object), theirs.to_numpy(object)]))[0] + 1


def _combined(columns: Sequence[Any]) -> Any:
    import pandas as pd

    keys = columns[0]
    for codes in columns[1:]:
        keys = pd.factorize(keys * (codes.max() + 1) + codes)[0]
    return keys


def _numbered(keys: Any, size: int, order: Any = None) -> Any:
    """Keys made unique within each run by counting their repeats, in the order of the rows or else of `order`."""
    import pandas as pd

    places = np.arange(len(keys)) if order is None else np.argsort(order, kind="stable")
    ordered = pd.Series(keys[places], places)
    repeats = ordered.groupby([keys[places], places >= size]).cumcount().sort_index()
    return _combined([keys, repeats.to_numpy()])


def _joined(keys: Any, size: int) -> Pairs:
    places = np.full(keys.max() + 1, -1)
    places[keys[size:]] = np.arange(len(keys) - size)
    found = places[keys[:size]]
    return Pairs(np.flatnonzero(found >= 0), found[found >= 0])


def _distinct_share(keys: Any, size: int) -> float:
    return min(np.count_nonzero(np.bincount(part)) / len(part) for part in (keys[:size], keys[size:]))


def _unique(keys: Any, size: int) -> bool:
    return _distinct_share(keys, size) == 1


def _mostly_distinct(keys: Any, size: int) -> bool:
    return _distinct_share(keys, size) >= _MOSTLY


def _metric(run: Evaluation) -> str:
    """An option is right or wrong alike, whether it was generated or the likeliest."""
    return "multiple_choice" if view_details(run)[1] else run.metric


def _has_pictures(run: Evaluation) -> bool:
    return any(glimpse.pictures for glimpse in view_details(run)[0].values())


def _references(run: Evaluation) -> pd.Series[Any]:
    return rows_of(run)["references"]


def _scored(run: Evaluation) -> Any:
    return rows_of(run)["score"].notna().to_numpy()


def _row(run: Evaluation, at: int) -> str:
    return f"row {reprlib.repr(rows_of(run).index[at : at + 1].tolist()[0])}"


def _cell(run: Evaluation, name: str, at: int) -> str:
    return reprlib.repr(question_columns(run)[name].iloc[at : at + 1].tolist()[0])
