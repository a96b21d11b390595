"""A confusion matrix, with each class's precision and recall."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbkit.results.confusion import Confusion, class_figures, pooled
from nbkit.results.display import view_of
from nbkit.views import markup
from nbkit.views.graded_rows import flat, footer_of, group_name, share
from nbkit.views.markup import BLUE, ORANGE, View, counted, escape
from nbkit.views.report_parts import heading, headline, quiet, report

_MOST_IN_GRID, _MOST_LISTED, _MOST_PAIRS, _MOST_GROUPS = 12, 30, 10, 12
_HEAD_CHARS = 40
"""For all the columns' names together. Past it, the columns are numbered."""
_MOST_OPAQUE = 0.62


@view_of(Confusion)
def confusion_view(result: Confusion) -> View:
    whole = pooled(result)
    counts = whole.to_numpy()
    figures = {"accuracy": share(counts.trace() / counts.sum()), "macro F1": share(result.macro_f1)}
    table, plain = _matrix(whole, _MOST_LISTED)
    html, text = [headline(figures), table], [", ".join(f"{name} {value}" for name, value in figures.items()), plain]
    facts = [counted(int(counts.sum()), "row"), f"{len(whole)} class{'es' * (len(whole) != 1)}"]
    if (index := result.matrix.index).nlevels > 1:
        starts = range(0, len(index), len(whole))
        for start in starts[:_MOST_GROUPS]:
            part = result.matrix.iloc[start : start + len(whole)].droplevel(0)
            title = f"{flat(str(index.names[0]), 40)}: {group_name(index[start][0])}"
            title += f", {counted(int(part.to_numpy().sum()), 'row')}"
            table, plain = _matrix(part, _MOST_IN_GRID)
            html.append(markup.fold(escape(title), table, "margin-top:8px", is_open=len(starts) <= 2))
            text.append(f"{title}\n{plain}")
        facts.append(f"the first {_MOST_GROUPS} of " * (len(starts) > _MOST_GROUPS) + counted(len(starts), "group"))
    return report(html, text, footer_of(result.model, facts))


def _matrix(matrix: Any, most: int) -> tuple[str, str]:
    """The counts beside the classes' figures, or under them on a narrow page."""
    parts = [_grid(matrix) if len(matrix) <= _MOST_IN_GRID else _pairs(matrix), _figures(class_figures(matrix), most)]
    box = "<div style='display:inline-block;vertical-align:top;max-width:100%;margin-right:{}px'>{}</div>".format
    html = f"<div>{box(24, parts[0][0])}{box(0, parts[1][0])}</div>"
    return html, "\n\n".join(filter(None, (text for _, text in parts)))


def _grid(matrix: Any) -> tuple[str, str]:
    """A cell is tinted by its share of its row."""
    counts, names = matrix.to_numpy(), [flat(name, 18) for name in matrix.columns]
    heads, labels = names, names[: len(matrix)]
    if sum(map(len, names)) > _HEAD_CHARS:
        heads, labels = [str(at) for at in range(1, len(names) + 1)], [f"{x} {at}" for at, x in enumerate(labels, 1)]
    key = ", ".join(f"{at} is {name}" for at, name in list(zip(heads, names, strict=True))[len(matrix) :] if at != name)

    def cell(row: int, column: int) -> tuple[str, str]:
        if not (count := counts[row, column]):
            return "·", "opacity:.5"
        alpha = round(255 * _MOST_OPAQUE * (0.1 + 0.9 * count / counts[row].sum()))
        red, green, blue = bytes.fromhex((BLUE if row == column else ORANGE)[1:])
        return f"{count:,}", f"padding:6px 0;background-color:rgba({red},{green},{blue},{alpha / 255:.2f})"

    lines = [(escape(name), [cell(row, at) for at in range(len(names))]) for row, name in enumerate(labels)]
    grid = markup.matrix([escape(name) for name in heads], lines, 56 if len(names) <= 6 else 34)
    text = [["expected \\ answered", *heads], *([x, *map(str, row)] for x, row in zip(labels, counts, strict=True))]
    title = heading("Expected (rows) and answered (columns)")
    return title + grid + markup.notes([key] * bool(key)), f"{markup.aligned(text)}\n{key}".strip()


def _pairs(matrix: Any) -> tuple[str, str]:
    """In place of a grid that would be too large."""
    wrong = np.where(np.eye(*matrix.shape), 0, matrix.to_numpy())
    rows, columns = np.unravel_index(np.argsort(-wrong, axis=None, kind="stable")[:_MOST_PAIRS], wrong.shape)
    lines = [
        [flat(matrix.index[row], 30), flat(matrix.columns[column], 30), f"{wrong[row, column]:,}"]
        for row, column in zip(rows, columns, strict=True)
        if wrong[row, column]
    ]
    return _titled("The commonest mistakes", ["expected", "answered", "rows"], lines) if lines else ("", "")


def _figures(figures: Any, most: int) -> tuple[str, str]:
    title = "Each class"
    if len(figures) > most:
        title, figures = f"The {most} classes of lowest F1", figures.sort_values("f1", kind="stable").head(most)
    lines = [
        [flat(name, 30), *map(share, (precision, recall, f1)), f"{rows:,}"]
        for name, precision, recall, f1, rows, _ in figures.itertuples()
        if not math.isnan(f1)
    ]
    return _titled(title, ["class", "precision", "recall", "F1", "rows"], lines)


def _titled(title: str, head: list[str], lines: list[list[str]]) -> tuple[str, str]:
    table = markup.table([map(quiet, head), *(map(escape, line) for line in lines)])
    return heading(title) + table, markup.aligned([head, *lines])
