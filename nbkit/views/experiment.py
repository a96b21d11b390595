"""An experiment: the finding in a sentence, each run's difference from the reference, and the rows that flipped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from nbkit.core.tokens import StopReason
from nbkit.results.display import view_of
from nbkit.results.evaluation import Evaluation, commonest_reference, rows_of
from nbkit.results.experiment import Experiment, paired_rows
from nbkit.views import markup, plots
from nbkit.views.error_bars import error_bar
from nbkit.views.flips import flips_table
from nbkit.views.graded_rows import CELL, SHOWN_GROUPS, flat, group_name, lookalikes, share
from nbkit.views.markup import BLUE, GREY, ORANGE, QUIET, SANS, View, block, counted, escape
from nbkit.views.report_parts import heading, named, quiet, report
from nbkit.views.verdicts import Difference, listed, run_name, verdict

_MOST_RUNS, _MOST_FLIP_TABLES, _MOST_NOTES = 30, 6, 12
_MOST_FLIPS, _FEWEST_FLIPS = 30, 12
_CELL = f"{CELL};padding-right:14px"


@view_of(Experiment)
def experiment_view(result: Experiment) -> View:
    summary, reference = result.summary, result[result.reference]
    others = _differences(result)
    sentence = partial(verdict, result.reference, summary["score"].iloc[0], others)
    remarks = list(_remarks(result, others))
    if len(remarks) > _MOST_NOTES + 1:
        remarks[_MOST_NOTES:] = [f"And {len(remarks) - _MOST_NOTES} more remarks. Each run's own view has its figures."]
    table, plain = _runs(result, others)
    lead = block(sentence(lambda name: f"<b>{escape(run_name(name))}</b>"), f"{SANS};font-size:16px;line-height:1.4")
    html = [lead, f"<div style='margin:10px 0 8px'>{table}</div>", markup.notes(remarks)]
    text = [sentence(lambda name: f"“{run_name(name)}”"), plain, "\n".join(remarks)]
    if reference.grouped_by is not None and others:
        table, plain = _groups(result.by(reference.grouped_by))
        html += [heading(f"By {escape(flat(reference.grouped_by, 40))}"), table]
        text.append(plain)
    flipped = sorted(
        (name for name, each in others.items() if each.wins + each.losses), key=lambda n: others[n].p_value
    )
    for place, name in enumerate(flipped[:_MOST_FLIP_TABLES]):
        most, count = max(_FEWEST_FLIPS, _MOST_FLIPS // len(flipped)), others[name].wins + others[name].losses
        title = f"{counted(count, 'row')} flipped between {run_name(result.reference)} and {run_name(name)}"
        table, plain = flips_table(result, name, most)
        html.append(markup.fold(escape(title), table, "margin-top:4px") if place else heading(escape(title)) + table)
        text.append("" if place else f"{title}\n{plain}")
    return report(html, text, _footer(result, others))


def _differences(result: Experiment) -> dict[str, Difference]:
    return dict(list(zip(result.runs, Difference.each(result.summary), strict=True))[1:])


def _runs(result: Experiment, others: dict[str, Difference]) -> tuple[str, str]:
    timed, span = any(run.time_s is not None for run in result.runs.values()), _span(list(others.values()))
    html = [list(map(quiet, ["run", "score", *["difference, in points", "finding"] * bool(others), *["time"] * timed]))]
    shared = _shared_facts(result)
    text = [["run", "score", "baseline", "difference", "95% interval", "rows", "", "finding", "time" * timed]]
    for name, run in list(result.runs.items())[:_MOST_RUNS]:
        score, baseline = markup.number(run.score, ".1%"), markup.number(run.baseline, ".1%")
        under = _small(f"baseline {baseline}", f"color:{ORANGE};opacity:1" * _no_better(run)) * (baseline != "–")
        time = "–" * timed if run.time_s is None else markup.seconds(run.time_s)
        model = [fact for fact in _model_facts(run) if fact not in shared]
        compared, words = [quiet("reference"), ""] * bool(others), ["reference", "", "", "", ""]
        if found := others.get(name):
            compared, words = _compared(found, span), _words(found)
        html.append([named(run_name(name), *model), f"<b>{score}</b> {under}", *compared, *[_whole(time)] * timed])
        text.append([flat(name, 30), score, baseline, *words, time])
    return markup.table(html, cell=_CELL), markup.aligned(text)


def _model_facts(run: Evaluation) -> list[str]:
    return [flat(run.model.name, 60), flat(run.model.engine, 120)] if run.model else []


def _shared_facts(result: Experiment) -> list[str]:
    """What is true of every run's model is said once, in the footer."""
    facts = list(map(_model_facts, result.runs.values()))
    return [fact for fact in facts[0] if all(fact in each for each in facts)]


def _groups(table: Any) -> tuple[str, str]:
    """Of many groups, those that differ most surely are shown."""
    found = Difference.each(table)
    places = sorted(np.argsort(table["p_uncorrected"].to_numpy(), kind="stable")[:SHOWN_GROUPS].tolist())
    span, several = _span([found[at] for at in places]), len(table.index.levels[0]) > 1
    head = [flat(str(table.index.names[1]), 24), "score"]
    html = [[quiet(escape(name)) for name in (*head, "difference, in points", "finding")]]
    text = [[*head, "difference", "95% interval", "rows", "", "finding"]]
    for at in places:
        (name, label), scores = table.index[at], " → ".join(map(share, table.iloc[at, :2].tolist()))
        about = [run_name(name)] * several + [counted(found[at].rows, "row")]
        html.append([named(group_name(label), *about), scores, *_compared(found[at], span)])
        text.append([", ".join([group_name(label), *about[:-1]]), scores, *_words(found[at])])
    rest = [f"These are {len(places)} of {len(found):,} comparisons. by() has them all."] * (len(found) > len(places))
    rest += lookalikes(table.index.levels[1])
    return markup.table(html, cell=_CELL) + markup.notes(rest), "\n".join([markup.aligned(text), *rest])


def _compared(found: Difference, span: tuple[float, float]) -> list[str]:
    if not found.rows:
        return ["–", quiet(found.finding)]
    bar = error_bar(found.delta, found.low, found.high, found.colour, mark=0, span=span)
    finding = f"<b style='color:{found.colour}'>{found.finding}</b>" if found.real else found.finding
    figures = f"<div><b>{found.size}</b> {quiet(found.interval and f'({found.interval})')}</div>"
    evidence = ", ".join(_whole(escape(each)) for each in (*found.tally.split(", "), found.chance))
    return [f"{bar} {figures}", f"{finding} {_small(evidence)}"]


def _words(found: Difference) -> list[str]:
    return [found.size, found.interval, found.tally, found.chance, found.finding]


def _span(found: Sequence[Difference]) -> tuple[float, float]:
    """One axis for all, which includes zero."""
    ends = [0.0, *(end for each in found if each.rows for end in (each.low, each.high))]
    margin = (max(ends) - min(ends)) / 20 or 0.01
    return min(ends) - margin, max(ends) + margin


def _small(html: str, style: str = "") -> str:
    return f"<div style='{QUIET};font-size:11px;line-height:1.3;{style}'>{html}</div>"


def _whole(text: str) -> str:
    return text.replace(" ", "\u00a0")


def _no_better(run: Evaluation) -> bool:
    return run.score is not None and bool(run.baseline) and run.score <= (run.baseline or 0) + 1e-9


def _remarks(result: Experiment, others: dict[str, Difference]) -> Iterator[str]:
    """What a reader must know to trust the finding."""
    yield from result.notes
    first, reference = run_name(result.reference), result[result.reference]
    if not reference.reading.endswith(" as text."):
        yield from filter(None, [reference.reading])
    if weak := [name for name, run in result.runs.items() if _no_better(run)]:
        names = f"{listed(list(map(run_name, weak)))} {'does' if len(weak) == 1 else 'do'} no"
        yield f"{names} better than always answering “{flat(commonest_reference(result[weak[0]]) or '', 24)}”."
    for name, run in result.runs.items():
        if run.stop_reason in (StopReason.USER, StopReason.ERROR):
            how = "was interrupted" if run.stop_reason == StopReason.USER else "failed"
            yield f"{run_name(name)} {how} after {run.scored_rows:,} of {counted(run.total_rows, 'row')}."
        troubles = {"had an error": run.errors, "ran out of tokens": run.truncated, "named no option": run.unparsed}
        if said := [f"{counted(count, 'row')} {trouble}" for trouble, count in troubles.items() if count]:
            yield f"In {run_name(name)}, {', and '.join(said)}."
    for name, found in others.items():
        if 0 < found.rows < max(reference.scored_rows, result[name].scored_rows):
            yield (
                f"{run_name(name)} is compared on the {counted(found.rows, 'row')} that it and {first} both scored. "
                f"Their scores are over {result[name].scored_rows:,} and {reference.scored_rows:,}."
            )
        if found.rows and not found.wins + found.losses:
            most = 1 - 0.05 ** (1 / found.rows)
            yield f"{run_name(name)} may still differ from {first} on up to {100 * most:.2g}% of such rows."
        if unlike := _scored_unlike(result, name):
            yield (
                f"In {counted(unlike, 'row')}, {first} and {run_name(name)} gave the same answer and got different "
                "scores. Check that their metric is the same."
            )
    if any(not each.real and (each.low > 0 or each.high < 0) for each in others.values()):
        yield "An interval may leave out zero where the test, which is stricter, finds no clear difference."
    if any(each.pairs.blind for each in paired_rows(result).values()):
        yield "The rows were paired by their index, since no column tells them apart."


def _scored_unlike(result: Experiment, name: str) -> int:
    """Two metrics of the caller's may have one name, and then only this gives them away."""
    pairs, deltas = paired_rows(result)[name]
    sides = ((result.reference, pairs.reference), (name, pairs.other))
    ours, theirs = (rows_of(result[run])[["output", "error"]].iloc[at[deltas != 0]] for run, at in sides)
    fine = ours["error"].isna().to_numpy() & theirs["error"].isna().to_numpy()
    return int((ours["output"].to_numpy()[fine] == theirs["output"].to_numpy()[fine]).sum())


def _footer(result: Experiment, others: dict[str, Difference]) -> str:
    runs, compared = list(result.runs.values()), sum(bool(each.rows) for each in others.values())
    binary = all(np.isin(rows_of(run)["score"].dropna(), (0, 1)).all() for run in runs)
    facts = [
        *_shared_facts(result),
        runs[0].metric,
        counted(runs[0].total_rows, "row"),
        len(runs) > _MOST_RUNS and f"the first {_MOST_RUNS} of {len(runs):,} runs",
        compared and "95% paired bootstrap intervals",
        compared and ("exact McNemar test" if binary else "sign-flip test"),
        compared > 1 and f"Holm's correction for {compared:,} comparisons",
    ]
    return " · ".join(fact for fact in facts if isinstance(fact, str))


@plots.plot_of(Experiment)
def differences_plot(result: Experiment) -> View:
    others = _differences(result)
    if not (shown := [(name, each) for name, each in others.items() if each.rows]):
        return plots.empty_plot("No run shares a scored row with the reference, so there is no difference to show.")
    traces = []
    for colour, finding in ((BLUE, "better"), (ORANGE, "worse"), (GREY, "not clearly different")):
        if members := [(at, name, each) for at, (name, each) in enumerate(shown) if each.colour == colour]:
            traces.append(_trace(members, colour, finding))
    labels = ["<br>".join(plots.wrapped(name, 130, 2)) for name, _ in shown]
    title = f"Difference from {plots.escape_label(plots.shortened(result.reference, 24))}, with 95% intervals"
    layout = plots.titled(title, None, 96 + 40 * len(shown), l=8, r=16, t=40, b=48) | {
        "xaxis": plots.AXIS | {"title": {"text": "points"}, "zeroline": True, "zerolinecolor": plots.INK},
        "yaxis": plots.AXIS
        | {"tickvals": list(range(len(shown))), "ticktext": labels, "ticks": "outside", "tickcolor": markup.RULE},
    }
    layout["xaxis"]["range"] = [100 * end for end in _span([each for _, each in shown])]
    layout["yaxis"] |= {"range": [len(shown) - 0.5, -0.5], "fixedrange": True}
    table, text = _runs(result, others)
    return View(markup.card(table), markup.visible(text), plots.figure(traces, layout))


def _trace(members: list[tuple[int, str, Difference]], colour: str, finding: str) -> dict[str, Any]:
    places, names, found = zip(*members, strict=True)
    arms = {
        "array": [100 * (each.high - each.delta) for each in found],
        "arrayminus": [100 * (each.delta - each.low) for each in found],
    }
    words = [", ".join(filter(None, _words(each))) for each in found]
    return {
        "type": "scatter",
        "mode": "markers",
        "name": finding,
        "x": [100 * each.delta for each in found],
        "y": list(places),
        "error_x": {"type": "data", "symmetric": False, "color": colour, "width": 0, **arms},
        "marker": {"color": colour, "size": 9},
        "hovertext": [
            plots.hover_text(f"{flat(name, 60)}: {said}", 200) for name, said in zip(names, words, strict=True)
        ],
        "hoverinfo": "text",
    }
