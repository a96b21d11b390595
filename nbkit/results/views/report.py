"""An evaluation: the score, its calibration, and the rows with the confident mistakes first."""

from __future__ import annotations

import math
from operator import itemgetter
from typing import Any

from nbkit.core.tokens import StopReason
from nbkit.results.evaluation import Evaluation, cut_off
from nbkit.results.views import calibration, markup
from nbkit.results.views.cards import footer, footer_line
from nbkit.results.views.figures import ORANGE, heading, headline, quiet
from nbkit.results.views.markup import BLUE, RULE, View, counted, escape, visible
from nbkit.results.views.scales import percent

_OPEN_ROWS = 8
_PROMPT_CHARS, _ANSWER_CHARS = 420, 200
_KEPT = "The figures are for the rows finished until then, which are kept in nbkit.Evaluation.last."
_ENDINGS = {StopReason.USER: f"Interrupted. {_KEPT}", StopReason.ERROR: f"Failed. {_KEPT}"}


def evaluation_view(result: Evaluation) -> View:
    remarks = list(filter(None, [_ENDINGS.get(result.stop_reason), result.reading, *result.notes]))
    figures = {result.metric: _share(result.score)}
    if result.interval:
        figures[f"95% interval ({result._interval[1]})"] = " to ".join(map(_share, result.interval))
    if result.truncated:
        figures["answers cut off"] = f"{result.truncated:,} of {result.scored_rows:,}"
    if left_out := int((result._failed() & result._rows["score"].isna().to_numpy()).sum()):
        figures["rows left out"] = f"{left_out:,} of {result.total_rows:,}"
    if result.calibration_error is not None:
        figures["calibration error"] = _share(result.calibration_error)
    facts = [
        f"{result.scored_rows:,} of {counted(result.total_rows, 'row')} scored",
        bool(result.errors) and counted(result.errors, "error"),
        not result._method and result.unparsed is not None and f"{result.unparsed:,} unparsed",
        result._method or None,
        markup.seconds(result.time_s),
    ]
    line, shown = footer_line(result.model, facts), result._rows.iloc[list(result._shown)]
    rows = [
        {**record, **glimpse._asdict(), "label": str(label), "cut": bool(cut)}
        for label, record, glimpse, cut in zip(
            shown.index, shown.to_dict("records"), result._shown.values(), cut_off(shown), strict=True
        )
    ]
    parts = [headline(figures), f"<div style='margin-top:6px'>{markup.notes(remarks)}</div>"]
    if plot := calibration.columns(result.calibration()):
        parts += [heading("Calibration"), plot]
    if rows:
        parts += [heading("Answers, with the confident mistakes first"), _table(rows)]
    text = [", ".join(f"{name} {value}" for name, value in figures.items()), *remarks, _plain(rows[:_OPEN_ROWS]), line]
    return View(markup.card(*parts, footer(line)), visible("\n\n".join(filter(None, text))))


def _share(value: float | None) -> str:
    return "–" if value is None else f"{value:.1%}"


def _table(rows: list[Any]) -> str:
    answered = [row for row in rows if not _text(row["error"])] or rows
    texts = (itemgetter("text"), _answer, _expected)
    needs = [min(60, max(18, *(len(text(row)) for row in answered))) for text in texts]
    if any(row["pictures"] for row in rows):
        needs[0] = max(needs[0], 40)
    widths = ["8%", *(f"{71 * need // sum(needs)}%" for need in needs), "21%"]

    def table(lines: list[list[str]]) -> str:
        cell = f"vertical-align:top;padding:6px 8px 6px 0;line-height:1.45;border-top:1px solid {RULE}"
        return markup.table(lines, cell=cell, widths=widths)

    head = [quiet(name) for name in ("row", "input", "answer", "expected", "confidence")]
    lines = list(map(_cells, rows))
    rest = lines[_OPEN_ROWS:]
    return table([head, *lines[:_OPEN_ROWS]]) + (markup.fold(f"{len(rest)} more", table(rest)) if rest else "")


def _cells(row: Any) -> list[str]:
    colour = BLUE if row["score"] == 1 else ORANGE
    answer = _short(_answer(row), _ANSWER_CHARS) or quiet("empty")
    pictures = row["pictures"] and markup.styled(row["pictures"]) + markup.unstyled("[image] ", inline=True)
    sure = escape(_confidence(row))
    if not math.isnan(row["confidence"]):
        sure = f"{markup.bar(row['confidence'], colour, width='40px')} {sure}"
    return [
        quiet(_short(row["label"], 24)),
        pictures + "".join(f"<div>{line}</div>" for line in _short(row["text"], _PROMPT_CHARS).split("\n")),
        f"<b style='color:{colour}'>{_mark(row)}</b> {answer}" + f" {quiet('(cut off)')}" * row["cut"],
        _short(_expected(row), _ANSWER_CHARS),
        sure,
    ]


def _plain(rows: list[Any]) -> str:
    def flat(text: str, most: int) -> str:
        return _cut(" ".join(text.split()), most)

    lines = [
        [
            flat(row["label"], 12),
            flat(row["text"], 40),
            f"{_mark(row)} {flat(_answer(row), 30)}",
            flat(_expected(row), 20),
            _confidence(row),
        ]
        for row in rows
    ]
    return markup.aligned([["row", "input", "answer", "expected", "confidence"], *lines]) if lines else ""


def _mark(row: Any) -> str:
    if _text(row["error"]):
        return "error"
    return {0: "✗", 1: "✓"}.get(row["score"]) or f"{row['score']:.2f}"


def _answer(row: Any) -> str:
    return _text(row["error"]) or _spelt_out(_text(row["output"]), row)


def _expected(row: Any) -> str:
    references = list(map(str, row["references"]))
    counts = {reference: references.count(reference) for reference in references}
    return " · ".join(_spelt_out(text, row) + f" ×{count}" * (count > 1) for text, count in counts.items())


def _spelt_out(text: str, row: Any) -> str:
    """An option's letter with its text."""
    options = row["options"]
    return f"{text}. {options[text]}" if text in options else text


def _confidence(row: Any) -> str:
    confidence = row["confidence"]
    return "–" if math.isnan(confidence) else percent(math.log(confidence) if confidence else -math.inf)


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _cut(text: str, most: int) -> str:
    """Both ends are kept, since a question often follows its passage, and an answer its reasoning."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}"


def _short(text: str, most: int) -> str:
    return escape(_cut("\n".join(line for line in text.strip().split("\n") if line.strip()), most))
