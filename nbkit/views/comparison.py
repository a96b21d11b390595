"""A comparison: the summary, any errors by layer, each model's heatmap of KL over the text, and the worst tokens."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from operator import itemgetter

from nbkit.core.machine import size_text
from nbkit.core.tokens import Token
from nbkit.results.comparison import Comparison, Difference, ModelReading, same_tokens, summary_row, token_differences
from nbkit.results.display import view_of
from nbkit.views import formats, heatmap, markup
from nbkit.views.layer_errors import layer_errors_view
from nbkit.views.markup import MONO, SMALL, View, block, escape, quoted, visible
from nbkit.views.plots import shortened
from nbkit.views.report_parts import heading, named, quiet
from nbkit.views.scales import SCALES, UNKNOWN, Scale, percent

_CHANGED = "outline:1.5px solid #3b8ed0;outline-offset:-1px;border-bottom:1.5px solid #3b8ed0"
_KL = Scale(
    "KL",
    lambda token: None,
    lambda kl: (math.log10(max(kl, 1e-3)) + 3) / 3,
    [("0.001", 0.001), ("0.01", 0.01), ("0.1", 0.1), ("1+ nats", 1)],
)
_WORST = 8
_MOST_BYTES = 490_000
_MOST_CHARACTERS = 20_000
_RELATIVE = ("kl_mean", "kl_max", "top1_agreement")
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "kl_mean": ("mean KL", "{:.2g}".format),
    "kl_max": ("max KL", "{:.2g}".format),
    "top1_agreement": ("same top token", "{:.0%}".format),
    "perplexity": ("perplexity", "{:,.2f}".format),
    "bits_per_byte": ("bits/byte", "{:.3f}".format),
    "decoding_speed": ("tokens/s", "{:,.0f}".format),
    "memory_bytes": ("weights", size_text),
}


@view_of(Comparison)
def comparison_view(comparison: Comparison, hints: Sequence[str] = ()) -> View:
    """A long text is cut to what keeps the view within its size."""
    most = max(len(each.tokens or []) + len(each.answer.tokens if each.answer else []) for each in comparison.readings)
    while True:
        view = _view(comparison, hints, most)
        if (size := len(json.dumps(view._repr_mimebundle_()))) <= _MOST_BYTES or not most:
            return view
        most = int(0.9 * most * _MOST_BYTES / size)


def _view(comparison: Comparison, hints: Sequence[str], most: int) -> View:
    reference, heads = comparison.readings[0], [head for head, _ in _COLUMNS.values()]
    rows = [
        [each.name, each.model.engine, *_cells(summary_row(each, reference), is_reference=each is reference)]
        for each in comparison.readings
    ]
    rows[0][0] += " (reference)"
    for row, reading in zip(rows, comparison.readings, strict=True):
        row[-1] += ", shared" * bool(reading.model.changes)  # a variant's weights
    # Models are the columns, since a narrow window has no room for a column per figure.
    columns = [[named(name, engine), *figures] for name, engine, *figures in rows]
    summary = markup.table(zip(["", *map(quiet, heads)], *columns, strict=True), cell="vertical-align:top")
    remarks, verdict = [*hints, *comparison.notes], _verdict(comparison)
    layers = layer_errors_view(comparison.readings)
    lead = block(escape(verdict), f"{SMALL};font-size:13px;margin-bottom:6px")
    parts = [heatmap.stylesheet(), markup.notes(remarks), lead, summary, layers.html]
    others = {each.name: token_differences(each, reference) for each in comparison.readings[1:]}
    styles: set[str] = set()
    for reading in comparison.readings[1:]:
        differences = others[reading.name][:most]
        if same_tokens(reading, reference):
            styles.update(map(_style, differences))
            spans = "".join(heatmap.styled_span(d.token, _style(d), _details(d)) for d in differences)
            parts += [heading(escape(f"{reading.name} against {reference.name}")), block(spans, heatmap.TEXT)]
            parts.append(_left_out(others[reading.name], most))
    if styles:
        parts += [heatmap.legend_for(styles, _KL, [(_CHANGED, "top token changed")]), _worst(others)]
    aligned = all(same_tokens(each, reference) for each in comparison.readings)
    parts.append(_side_by_side(comparison.readings, most, is_open=not aligned))
    shown = comparison.text[:_MOST_CHARACTERS] + "…" * (len(comparison.text) > _MOST_CHARACTERS)
    text = [*remarks, verdict, markup.aligned([["model", "engine", *heads], *rows]), layers.text, shown]
    return View(markup.card(*parts), visible("\n\n".join(filter(None, text))))


def _left_out(tokens: Sequence[object], most: int) -> str:
    return markup.notes([f"The first {most:,} of {len(tokens):,} tokens are shown."] if len(tokens) > most else [])


def _cells(figures: dict[str, float | None], *, is_reference: bool) -> list[str]:
    """The reference's distance from itself is left blank, since a 0 would look like the best result."""
    return [
        "" if is_reference and key in _RELATIVE else "–" if (value := figures[key]) is None else show(value)
        for key, (_, show) in _COLUMNS.items()
    ]


def _verdict(comparison: Comparison) -> str:
    """One sentence on what differs most, by the best measure that there is."""
    reference, *others = comparison.readings
    own, figures = summary_row(reference, reference), [(each, summary_row(each, reference)) for each in others]
    if kls := [(kl, each) for each, known in figures if (kl := known["kl_mean"]) is not None]:
        kl, reading = max(kls, key=itemgetter(0))
        scope = "" if len(kls) == len(others) else " among those with a KL"
        if not kl:
            return f"No model{scope} differs from {reference.name} on this text."
        differences = token_differences(reading, reference)
        at = max(range(len(differences)), key=lambda index: differences[index].kl or 0)
        before = shortened("".join(d.token.text for d in differences[max(0, at - 4) : at]), 40)
        token = differences[at].token.text
        place = f"“{shortened(token if token.strip() else quoted(token), 24)}”"
        who = f"{reading.name} differs {'most ' * (len(others) > 1)}from {reference.name}{scope}"
        where = f"{place} after “{before}”" if before != "∅" else f"{place} at the start"
        return f"{who} (mean KL {kl:.2g}), above all at {where} (KL {differences[at].kl:.2g})."
    if [token.logprob for token in reference.tokens or []] == [None]:
        return "The text is one token, which has no score since nothing comes before it. Use a longer text."
    bits = [(value, each) for each, known in figures if (value := known["bits_per_byte"]) is not None]
    if (base := own["bits_per_byte"]) is None or not bits:
        return f"No model can be measured against {reference.name}, since that takes two that can score a text."
    value, reading = max(bits, key=lambda pair: abs(pair[0] - base))
    who = f"{reading.name}, which differs most," if len(bits) > 1 else reading.name
    return f"{who} needs {value:.3f} bits a byte for this text, where {reference.name} needs {base:.3f}."


def _style(difference: Difference) -> str:
    tint = UNKNOWN if difference.kl is None else _KL.tint(difference.kl)
    return f"{tint};{_CHANGED}" if difference.top1_agrees is False else tint


def _likeliest(token: Token | None) -> str:
    return f"{quoted(token.top[0].text)} {percent(token.top[0].logprob)}" if token and token.top else "unknown"


def _details(d: Difference) -> str:
    before = percent(d.reference.logprob if d.reference else None)
    lines = [f"KL\t{'unknown' if d.kl is None else f'{d.kl:.2g}'}", f"this\t{before} → {percent(d.token.logprob)}"]
    return "\n".join([*lines, f"top\t{_likeliest(d.reference)} → {_likeliest(d.token)}"])


def _worst(others: dict[str, list[Difference]]) -> str:
    found = [(d.kl, name, index) for name, each in others.items() for index, d in enumerate(each) if d.kl]
    rows = []
    for kl, name, index in sorted(found, reverse=True)[:_WORST]:
        d = others[name][index]
        context = heatmap.in_context([each.token for each in others[name][max(0, index - 3) : index + 1]], _style(d))
        tops = f"<span style='{MONO}'>{escape(f'{_likeliest(d.reference)} → {_likeliest(d.token)}')}</span>"
        rows.append([escape(name), context, f"{kl:.2g}", tops])
    heads = list(map(quiet, ["model", "token", "KL", "reference's top → its own"]))
    return heading("Worst tokens") + markup.table([heads, *rows]) if rows else ""


def _side_by_side(readings: Sequence[ModelReading], most: int, *, is_open: bool) -> str:
    """Each model's own answer; or else the text in its own tokens."""
    columns = []
    for reading in readings:
        tokens = reading.answer.tokens if reading.answer else reading.tokens if is_open else None
        if tokens:
            if any(token.logprob is not None for token in tokens):
                body = heatmap.tinted(tokens[:most], SCALES["probability"])
            else:
                body = formats.as_text("".join(token.text for token in tokens[:most]))
            body += _left_out(tokens, most)
            style = "display:inline-block;vertical-align:top;width:47%;min-width:260px;margin-right:2%"
            columns.append(f"<div style='{style}'>{heading(escape(reading.name))}{body}</div>")
    label = "Each model's own answer" if readings[0].answer else "The text in each model's tokens"
    summary = f"{label}, tinted by probability"
    return markup.fold(summary, "".join(columns), "margin-top:10px", is_open=is_open) if columns else ""
