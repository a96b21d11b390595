"""An evaluation: the score, its calibration, and the rows with the confident mistakes first."""

from __future__ import annotations

import math
from operator import itemgetter
from typing import Any

from nbkit.results.display import view_of
from nbkit.results.evaluation import Evaluation, commonest_reference, cut_off, failed, view_details
from nbkit.views import graded_rows, markup, plots
from nbkit.views.error_bars import error_bar
from nbkit.views.graded_rows import SHOWN_GROUPS, flat, footer_of, group_name, lookalikes, share
from nbkit.views.markup import BLUE, ORANGE, QUIET, RULE, SMALL, WASH, View, block, counted, escape
from nbkit.views.plots import INK, NARROW_PX
from nbkit.views.report_parts import heading, headline, partial_note, quiet, report, swatch
from nbkit.views.scales import percent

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
    if result.baseline is not None:
        figures[f"baseline (always {_guess(result)})"] = f"{result.baseline:.1%}"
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
    warnings = _against_baseline(result)
    above = "".join(block(f"<b>{escape(each)}</b>", f"{SMALL};color:{ORANGE}") for each in warnings)
    parts, groups = [headline(figures), f"<div style='margin-top:6px'>{above}{markup.notes(remarks)}</div>"], ""
    if result.grouped_by is not None:
        table, groups = _groups(result.by(result.grouped_by))
        parts += [heading(f"By {escape(flat(result.grouped_by, 40))}"), table]
    if plot := _calibration_columns(result.calibration()):
        parts += [heading("Calibration"), plot]
    if rows:
        parts += [heading(f"Answers, with the {'confident ' * _any_confidence(rows)}mistakes first"), _table(rows)]
    text = [
        ", ".join(f"{name} {value}" for name, value in figures.items()),
        *warnings,
        *remarks,
        groups,
        _plain(rows[: graded_rows.OPEN_ROWS]),
    ]
    return report(parts, text, footer_of(result.model, facts))


def _against_baseline(result: Evaluation) -> list[str]:
    """A warning, unless the whole interval is above the baseline."""
    score, interval, baseline = result.score, result.interval, result.baseline
    if score is None or interval is None or not baseline or interval.low > baseline:
        return []
    how = "no better" if score <= baseline + 1e-9 else "not clearly better"
    return [f"This is {how} than always answering {_guess(result)}."]


def _guess(result: Evaluation) -> str:
    return f"“{flat(commonest_reference(result) or '', 24)}”"


def _groups(table: Any) -> tuple[str, str]:
    """As HTML and as text. Of many groups, the largest are shown."""
    shown = table.iloc[sorted((-table["rows"].to_numpy()).argsort(kind="stable")[:SHOWN_GROUPS])]
    head = [flat(str(table.index.name), 24), "rows", "score", "95% interval", "baseline"]
    html, text = [[quiet(escape(name)) for name in head]], [head]
    for label, (rows, score, low, high, baseline) in zip(shown.index, shown.to_numpy().tolist(), strict=True):
        span = f"{low:.0%} to {high:.0%}" if rows else ""
        text.append(line := [group_name(label), f"{rows:,.0f}", share(score), span, share(baseline)])
        colour = ORANGE if score <= baseline + 1e-9 else BLUE
        bar = error_bar(score, low, high, colour, mark=None if math.isnan(baseline) else baseline) if rows else ""
        html.append([escape(line[0]), line[1], f"<b>{line[2]}</b>", f"{bar} {quiet(span)}", line[4]])
    key = "The upright line is the group's own baseline."
    rest = lookalikes(table.index)
    if len(table) > len(shown):
        rest.append(f"These are the {len(shown)} largest of {len(table):,} groups. by() has them all.")
    return markup.table(html) + markup.notes([key, *rest]), "\n".join([markup.aligned(text), *rest])


def _table(rows: list[Any]) -> str:
    answered = [row for row in rows if not graded_rows.error(row)] or rows
    texts = (itemgetter("text"), graded_rows.answer, graded_rows.expected)
    needs = [min(60, max(18, *(len(text(row)) for row in answered))) for text in texts]
    if any(row["pictures"] for row in rows):
        needs[0] = max(needs[0], 40)
    room = 71 if _any_confidence(rows) else 92
    widths = ["8%", *(f"{room * need // sum(needs)}%" for need in needs), "21%"]
    head = _heads(rows)
    return graded_rows.folded_table(head, [_cells(row)[: len(head)] for row in rows], widths)


def _any_confidence(rows: list[Any]) -> bool:
    return any(row["votes"] or not math.isnan(row["confidence"]) for row in rows)


def _heads(rows: list[Any]) -> list[str]:
    return ["row", "input", "answer", "expected", *["confidence"] * _any_confidence(rows)]


def _cells(row: Any) -> list[str]:
    colour, confidence = BLUE if row["score"] == 1 else ORANGE, escape(_confidence(row))
    if not math.isnan(row["confidence"]):
        confidence = f"{markup.bar(row['confidence'], colour, width='40px')} {confidence}"
    return [
        graded_rows.label_cell(row),
        graded_rows.input_cell(row),
        graded_rows.answer_cell(row, colour),
        graded_rows.expected_cell(row),
        confidence + (row["votes"] and f"<div>{quiet(row['votes'])}</div>"),
    ]


def _plain(rows: list[Any]) -> str:
    lines, head = [], _heads(rows)
    for row in rows:
        answer = f"{graded_rows.mark(row)} {flat(graded_rows.answer(row), 30)}"
        confidence = ", ".join(filter(None, [_confidence(row), row["votes"]]))
        line = [flat(row["label"], 12), flat(row["text"], 40), answer, flat(graded_rows.expected(row), 20), confidence]
        lines.append(line[: len(head)])
    return markup.aligned([head, *lines]) if lines else ""


def _confidence(row: Any) -> str:
    confidence = row["confidence"]
    return "–" if math.isnan(confidence) else percent(math.log(confidence) if confidence else -math.inf)


def _votes(agreement: float, voters: int) -> str:
    return "" if math.isnan(agreement) else f"{round(agreement * voters)} of {counted(voters, 'vote')}"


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
