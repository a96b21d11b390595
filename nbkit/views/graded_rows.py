"""How a graded row's input, answer and references are written, in an evaluation and in an experiment."""

from __future__ import annotations

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from nbkit.core.identity import ModelInfo
from nbkit.results.evaluation import THUMBNAIL_SIDE
from nbkit.views import markup
from nbkit.views.markup import RULE, escape
from nbkit.views.pictures import thumbnail
from nbkit.views.report_parts import footer_line, quiet

OPEN_ROWS, SHOWN_GROUPS = 8, 30
CELL = f"vertical-align:top;padding:6px 8px 6px 0;line-height:1.45;border-top:1px solid {RULE}"
_PROMPT_CHARS, _ANSWER_CHARS = 420, 200


def folded_table(head: Iterable[str], lines: Sequence[list[str]], widths: Sequence[str], others: str = "") -> str:
    """The first lines, and the rest in a fold. `others` says where to find any that are left out."""
    first, rest = [list(map(quiet, head)), *lines[:OPEN_ROWS]], lines[OPEN_ROWS:]
    summary = f"{len(rest)} more" + f" ({others})" * bool(others)
    more = markup.fold(summary, markup.table(rest, cell=CELL, widths=widths)) if rest else ""
    return markup.table(first, cell=CELL, widths=widths) + more


def label_cell(row: Any) -> str:
    return quiet(_short(row["label"], 24))


def input_cell(row: Any) -> str:
    pictures = "".join(thumbnail(image, THUMBNAIL_SIDE) for image in row["pictures"])
    pictures = pictures and markup.styled(pictures) + markup.unstyled("[image] ", inline=True)
    return pictures + "".join(f"<div>{line}</div>" for line in _short(row["text"], _PROMPT_CHARS).split("\n"))


def answer_cell(row: Any, colour: str) -> str:
    text = _short(answer(row), _ANSWER_CHARS) or quiet("empty")
    return f"<b style='color:{colour}'>{mark(row)}</b> {text}" + f" {quiet('(cut off)')}" * bool(row["cut"])


def expected_cell(row: Any) -> str:
    return _short(expected(row), _ANSWER_CHARS)


def mark(row: Any) -> str:
    if error(row):
        return "error"
    return {0: "✗", 1: "✓"}.get(row["score"]) or f"{row['score']:.2f}"


def error(row: Any) -> str:
    return _text(row["error"])


def answer(row: Any) -> str:
    return error(row) or _with_option(_text(row["output"]), row)


def expected(row: Any) -> str:
    counts = Counter(map(str, row["references"]))
    return " · ".join(_with_option(text, row) + f" ×{count}" * (count > 1) for text, count in counts.items())


def flat(text: str, most: int) -> str:
    """Plain text on one line."""
    return _cut(" ".join(text.split()), most)


def share(value: float) -> str:
    return "–" if math.isnan(value) else f"{value:.1%}"


def group_name(label: Any) -> str:
    import pandas as pd

    return "(missing)" if pd.isna(label) else flat(str(label), 40) or "(blank)"


def lookalikes(labels: Iterable[Any]) -> list[str]:
    """A remark if two groups are likely one, typed in two ways."""
    first: dict[str, str] = {}
    for label in (each for each in labels if isinstance(each, str)):
        key = "".join(unicodedata.normalize("NFKC", label).casefold().split())
        if (other := first.setdefault(key, label)) != label:
            return [f"{other[:40]!r} and {label[:40]!r} are separate groups. If they are one, spell them alike."]
    return []


def footer_of(model: ModelInfo | None, facts: Sequence[object]) -> str:
    """Answers that were given to `grade` have no model."""
    return footer_line(model, facts) if model else " · ".join(fact for fact in facts if isinstance(fact, str))


def _with_option(text: str, row: Any) -> str:
    """An option's letter with its text."""
    return f"{text}. {row['options'][text]}" if text in row["options"] else text


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _cut(text: str, most: int) -> str:
    """Both ends are kept, since a question often follows its passage, and an answer its reasoning."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}"


def _short(text: str, most: int) -> str:
    return escape(_cut("\n".join(line for line in text.strip().split("\n") if line.strip()), most))
