"""An evaluation: the score, its calibration, and the rows with the confident mistakes first."""

from __future__ import annotations

import math
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from nbkit.core.tokens import StopReason
from nbkit.results.views import calibration, markup
from nbkit.results.views.cards import footer, footer_line
from nbkit.results.views.figures import ORANGE, heading, headline, quiet
from nbkit.results.views.markup import BLUE, RULE, SMALL, View, block, counted, escape, visible
from nbkit.results.views.scales import percent

if TYPE_CHECKING:
    from nbkit.results.evaluation import Evaluation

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
        {**record, **glimpse._asdict(), "label": str(label)}
        for label, record, glimpse in zip(shown.index, shown.to_dict("records"), result._shown.values(), strict=True)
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
    pictured = any(row["pictures"] for row in rows)
    needs = [min(60, max(12, *(len(text(row)) for row in rows))) for text in (itemgetter("text"), _answer, _expected)]
    room = 70 if pictured else 81
    widths = [7, *([11] if pictured else []), *(room * need // sum(needs) for need in needs), 12]

    def line(row_label: str, picture: str, *rest: str) -> str:
        cells = [row_label, *([picture] if pictured else []), *rest]
        style = f"display:table-cell;vertical-align:top;padding:6px 12px 6px 0;border-top:1px solid {RULE}"
        spans = (f"<span style='{style};width:{w}%'>{cell}</span>" for w, cell in zip(widths, cells, strict=True))
        return f"<span style='display:table-row'>{''.join(spans)}</span>"

    def table(lines: list[str]) -> str:
        return block(
            f"<span style='display:table;width:100%;table-layout:fixed'>{''.join(lines)}</span>",
            f"{SMALL};line-height:1.45",
        )

    head = line(*map(quiet, ("row", "", "input", "answer", "expected", "confidence")))
    lines = [line(quiet(_short(row["label"], 24)), row["pictures"], *_cells(row)) for row in rows]
    html = table([head, *lines[:_OPEN_ROWS]])
    if rest := lines[_OPEN_ROWS:]:
        summary = f"<summary style='{markup.QUIET};cursor:pointer;display:list-item'>{len(rest)} more</summary>"
        html += f"<details>{summary}{table(rest)}</details>"
    return html


def _cells(row: Any) -> list[str]:
    right = row["score"] == 1
    colour = BLUE if right else ORANGE
    answer = _short(_answer(row), _ANSWER_CHARS)
    sure = _confidence(row)
    if not math.isnan(row["confidence"]):
        sure = f"{markup.bar(row['confidence'], colour, width='40px')} {escape(sure)}"
    return [
        _short(row["text"], _PROMPT_CHARS),
        f"<b style='color:{colour}'>{_mark(row)}</b> {answer or quiet('empty')}",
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
