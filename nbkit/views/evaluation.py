"""An evaluation: the score, its calibration, and the rows with the confident mistakes first."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from nbkit.core.identity import ModelInfo
from nbkit.results.display import view_of
from nbkit.results.evaluation import Evaluation, cut_off, failed, view_details
from nbkit.views import markup, plots
from nbkit.views.markup import BLUE, ORANGE, QUIET, RULE, WASH, View, block, counted, escape
from nbkit.views.plots import INK, NARROW_PX
from nbkit.views.report_parts import footer_line, heading, headline, partial_note, quiet, report, swatch
from nbkit.views.scales import percent

_OPEN_ROWS = 8
_PROMPT_CHARS, _ANSWER_CHARS = 420, 200
_KEPT = "The figures are for the rows finished until then, which are kept in nbkit.Evaluation.last."
_COLUMN_PX = 72
_GREY = "rgba(128,128,128,.55)"
_BIN_HEADS = ["confidence", "rows", "mean confidence", "mean score"]


@view_of(Evaluation)
def evaluation_view(result: Evaluation) -> View:
    frame, (inputs, method, interval_method) = result.to_frame(), view_details(result)
    remarks = list(filter(None, [*partial_note(result.stop_reason, _KEPT), result.reading, *result.notes]))
    figures = {result.metric: markup.number(result.score, ".1%")}
    if result.interval:
        figures[f"95% interval ({interval_method})"] = "{:.1%} to {:.1%}".format(*result.interval)
    if result.samples and (shares := frame["agreement"].dropna()).size:
        figures["mean agreement"] = f"{shares.mean():.1%}"
    if result.truncated:
        figures["answers cut off"] = f"{result.truncated:,} of {result.scored_rows:,}"
    if left_out := int((failed(frame) & frame["score"].isna().to_numpy()).sum()):
        figures["rows left out"] = f"{left_out:,} of {result.total_rows:,}"
    if result.calibration_error is not None:
        figures["calibration error"] = f"{result.calibration_error:.1%}"
    facts = [
        f"{result.scored_rows:,} of {counted(result.total_rows, 'row')} scored",
        bool(result.errors) and counted(result.errors, "error"),
        not method and result.unparsed is not None and f"{result.unparsed:,} unparsed",
        method or None,
        result.time_s is not None and markup.seconds(result.time_s),
    ]
    shown = frame.iloc[list(inputs)]
    shown = shown.assign(label=list(map(str, shown.index)), cut=cut_off(shown))
    shown = shown.assign(votes=list(map(_votes, shown["agreement"], shown["voters"])) if result.samples else "")
    rows = [row | given._asdict() for row, given in zip(shown.to_dict("records"), inputs.values(), strict=True)]
    parts = [headline(figures), f"<div style='margin-top:6px'>{markup.notes(remarks)}</div>"]
    if plot := _calibration_columns(result.calibration()):
        parts += [heading("Calibration"), plot]
    if rows:
        parts += [heading("Answers, with the confident mistakes first"), _table(rows)]
    text = [", ".join(f"{name} {value}" for name, value in figures.items()), *remarks, _plain(rows[:_OPEN_ROWS])]
    return report(parts, text, footer_of(result.model, facts))


def footer_of(model: ModelInfo | None, facts: Sequence[object]) -> str:
    """Answers that were given to `grade` have no model."""
    return footer_line(model, facts) if model else " · ".join(fact for fact in facts if isinstance(fact, str))


def _table(rows: list[Any]) -> str:
    answered = [row for row in rows if not _text(row["error"])] or rows
    texts = (itemgetter("text"), _answer, _expected)
    needs = [min(60, max(18, *(len(text(row)) for row in answered))) for text in texts]
    if any(row["pictures"] for row in rows):
        needs[0] = max(needs[0], 40)
    widths = ["8%", *(f"{71 * need // sum(needs)}%" for need in needs), "21%"]
    cell = f"vertical-align:top;padding:6px 8px 6px 0;line-height:1.45;border-top:1px solid {RULE}"
    table = partial(markup.table, cell=cell, widths=widths)
    head = [quiet(name) for name in ("row", "input", "answer", "expected", "confidence")]
    lines = list(map(_cells, rows))
    rest = lines[_OPEN_ROWS:]
    return table([head, *lines[:_OPEN_ROWS]]) + (markup.fold(f"{len(rest)} more", table(rest)) if rest else "")


def _cells(row: Any) -> list[str]:
    colour = BLUE if row["score"] == 1 else ORANGE
    answer = _short(_answer(row), _ANSWER_CHARS) or quiet("empty")
    pictures = row["pictures"] and markup.styled(row["pictures"]) + markup.unstyled("[image] ", inline=True)
    confidence = escape(_confidence(row))
    if not math.isnan(row["confidence"]):
        confidence = f"{markup.bar(row['confidence'], colour, width='40px')} {confidence}"
    return [
        quiet(_short(row["label"], 24)),
        pictures + "".join(f"<div>{line}</div>" for line in _short(row["text"], _PROMPT_CHARS).split("\n")),
        f"<b style='color:{colour}'>{_mark(row)}</b> {answer}" + f" {quiet('(cut off)')}" * row["cut"],
        _short(_expected(row), _ANSWER_CHARS),
        confidence + (row["votes"] and f"<div>{quiet(row['votes'])}</div>"),
    ]


def _plain(rows: list[Any]) -> str:
    def flat(text: str, most: int) -> str:
        return _cut(" ".join(text.split()), most)

    lines = []
    for row in rows:
        label, given, answer = flat(row["label"], 12), flat(row["text"], 40), flat(_answer(row), 30)
        confidence = ", ".join(filter(None, [_confidence(row), row["votes"]]))
        lines.append([label, given, f"{_mark(row)} {answer}", flat(_expected(row), 20), confidence])
    return markup.aligned([["row", "input", "answer", "expected", "confidence"], *lines]) if lines else ""


def _mark(row: Any) -> str:
    if _text(row["error"]):
        return "error"
    return {0: "✗", 1: "✓"}.get(row["score"]) or f"{row['score']:.2f}"


def _answer(row: Any) -> str:
    return _text(row["error"]) or _with_option(_text(row["output"]), row)


def _expected(row: Any) -> str:
    counts = Counter(map(str, row["references"]))
    return " · ".join(_with_option(text, row) + f" ×{count}" * (count > 1) for text, count in counts.items())


def _with_option(text: str, row: Any) -> str:
    """An option's letter with its text."""
    return f"{text}. {row['options'][text]}" if text in row["options"] else text


def _confidence(row: Any) -> str:
    confidence = row["confidence"]
    return "–" if math.isnan(confidence) else percent(math.log(confidence) if confidence else -math.inf)


def _votes(agreement: float, voters: int) -> str:
    return "" if math.isnan(agreement) else f"{round(agreement * voters)} of {counted(voters, 'vote')}"


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _cut(text: str, most: int) -> str:
    """Both ends are kept, since a question often follows its passage, and an answer its reasoning."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}"


def _short(text: str, most: int) -> str:
    return escape(_cut("\n".join(line for line in text.strip().split("\n") if line.strip()), most))


@plots.plot_of(Evaluation)
def calibration_plot(result: Evaluation, bins: int) -> View:
    filled = result.calibration(bins=bins).dropna().to_dict("records")
    if not filled:
        return plots.empty_plot("No answer has a confidence, so there is no calibration to show.")
    text = markup.aligned([_BIN_HEADS, *map(_bin_cells, filled)])
    return View(markup.card(_calibration_table(filled)), text, _figure(filled))


def _calibration_columns(bins: Any) -> str:
    """The calibration plot without plotly: in each bin, a column for mean confidence and one for mean score."""
    if not bins["rows"].any():
        return ""
    records = bins.to_dict("records")
    cell = "<span style='display:inline-block;width:{:.2f}%;text-align:center;{}'{}>{}</span>"
    pairs = labels = ""
    for each in records:
        both = _column(each["confidence"], _GREY) + _column(each["score"], BLUE) if each["rows"] else ""
        hover = f" title='{_bin_hover(each)}'" if both else ""
        label = f"{each['low']:.0%}+\nn={each['rows']:,}" if both else f"{each['low']:.0%}+\n "
        pairs += cell.format(99.9 / len(records), "vertical-align:bottom", hover, both)
        labels += cell.format(99.9 / len(records), "white-space:pre;vertical-align:top", "", label)
    frame = f"border-top:1px dashed {RULE};border-bottom:1px solid {RULE};line-height:0;white-space:nowrap"
    strut = f"<span style='display:inline-block;height:{_COLUMN_PX}px;vertical-align:bottom'></span>"
    key = f"{swatch(_GREY)} mean confidence   {swatch(BLUE)} mean score   (0 to 100%, by bin of confidence)"
    plot = (
        f"<div style='max-width:520px'><div style='{frame}'>{strut}{pairs}</div>"
        f"{block(labels, f'{QUIET};font-size:10px;line-height:1.3;margin-top:2px')}</div>"
        f"{block(key, f'{QUIET};font-size:11px;margin-top:3px')}"
    )
    return markup.styled(plot) + markup.unstyled(_calibration_table(bins.dropna().to_dict("records")))


def _calibration_table(filled: list[Any]) -> str:
    rows = [_bin_cells(each, markup.bar(each["score"], BLUE, width="160px") + " ") for each in filled]
    return markup.table([map(quiet, _BIN_HEADS), *rows])


def _bin_cells(each: Any, bar: str = "") -> list[str]:
    edges = f"{100 * each['low']:.3g} to {100 * each['high']:.3g}%"
    return [edges, f"{each['rows']:,}", f"{each['confidence']:.0%}", f"{bar}{each['score']:.0%}"]


def _column(share: float, colour: str) -> str:
    size = f"width:34%;height:{max(1, _COLUMN_PX * share):.0f}px"
    return f"<span style='display:inline-block;vertical-align:bottom;{size};background-color:{colour}'></span>"


def _bin_hover(each: Any) -> str:
    return f"{counted(each['rows'], 'row')}: confidence {each['confidence']:.0%}, score {each['score']:.0%}"


def _figure(filled: list[Any]) -> dict[str, Any]:
    most = max(each["rows"] for each in filled)
    dashed = {"mode": "lines", "line": {"color": INK, "width": 1, "dash": "dash"}}
    ideal = {"type": "scatter", "name": "calibrated", "hoverinfo": "skip", "x": [0, 1], "y": [0, 1], **dashed}
    sizes = [6 + 16 * math.sqrt(each["rows"] / most) for each in filled]
    measured = {
        "type": "scatter",
        "name": "bins, sized by rows",
        "x": [each["confidence"] for each in filled],
        "y": [each["score"] for each in filled],
        "mode": "lines+markers",
        "line": {"color": BLUE, "width": 1.5},
        "marker": {"color": BLUE, "size": sizes, "opacity": 1, "line": {"width": 0}},
        "cliponaxis": False,
        "hovertext": list(map(_bin_hover, filled)),
        "hoverinfo": "text",
    }
    axis = {"range": [-0.04, 1.04], "tickformat": ".0%", "gridcolor": WASH, "zeroline": False, "fixedrange": True}
    layout = {
        "width": NARROW_PX,
        "height": 360,
        "margin": {"l": 60, "r": 20, "t": 36, "b": 48},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": {**axis, "title": {"text": "mean confidence"}},
        "yaxis": {**axis, "title": {"text": "mean score"}},
    }
    return plots.figure([ideal, measured], layout, responsive=False)
