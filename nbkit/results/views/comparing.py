"""A comparison: the summary, each model's heatmap of KL over the same text, and the worst tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nbkit.core.machine import size_text
from nbkit.core.tokens import Token
from nbkit.results.views import formats, heatmap, markup
from nbkit.results.views.markup import MONO, QUIET, SMALL, View, block, escape, quoted, visible
from nbkit.results.views.scales import SCALES, UNKNOWN, Scale, percent

if TYPE_CHECKING:
    from nbkit.results.comparison import Comparison, Difference, ModelReading

_CHANGED = "outline:1.5px solid #3b8ed0;outline-offset:-1px;border-bottom:1.5px solid #3b8ed0"
_KL = Scale(
    "KL",
    lambda token: None,
    lambda kl: (math.log10(max(kl, 1e-3)) + 3) / 3,
    [("0.001", 0.001), ("0.01", 0.01), ("0.1", 0.1), ("1+ nats", 1)],
)
_WORST = 8
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "kl_mean": ("mean KL", "{:.2g}".format),
    "kl_max": ("max KL", "{:.2g}".format),
    "top1_agreement": ("same top token", "{:.0%}".format),
    "perplexity": ("perplexity", "{:,.2f}".format),
    "bits_per_byte": ("bits/byte", "{:.3f}".format),
    "decoding_speed": ("tokens/s", "{:,.0f}".format),
    "memory_bytes": ("weights", size_text),
}


def comparison_view(comparison: Comparison, hints: Sequence[str] = ()) -> View:
    heads = ["model", "engine", *(head for head, _ in _COLUMNS.values())]
    rows = [[each.name, each.model.engine, *_cells(comparison._figures(each))] for each in comparison.readings]
    remarks = [*hints, *comparison.notes]
    summary = markup.table([_heads(heads), *([f"<b>{escape(name)}</b>", *map(escape, rest)] for name, *rest in rows)])
    parts = [heatmap.stylesheet(), markup.notes(remarks), summary]
    others = {each.name: comparison._differences(each) for each in comparison.readings[1:]}
    styles: set[str] = set()
    for reading in comparison.readings[1:]:
        differences = others[reading.name]
        if comparison._aligned(reading):
            styles.update(map(_style, differences))
            spans = "".join(heatmap.styled_span(d.token, _style(d), _details(d)) for d in differences)
            parts += [_title(f"{reading.name} against {comparison.readings[0].name}"), block(spans, heatmap.TEXT)]
    if styles:
        parts += [heatmap.legend_for(styles, _KL, [(_CHANGED, "top token changed")]), _worst(others)]
    parts += [_side_by_side(comparison.readings, is_open=not all(map(comparison._aligned, comparison.readings)))]
    return View(markup.card(*parts), visible("\n\n".join([*remarks, markup.aligned([heads, *rows]), comparison.text])))


def _cells(figures: dict[str, float | None]) -> list[str]:
    return ["–" if (value := figures[key]) is None else show(value) for key, (_, show) in _COLUMNS.items()]


def _heads(heads: Sequence[str]) -> list[str]:
    return [f"<span style='opacity:.72'>{head}</span>" for head in heads]


def _title(text: str) -> str:
    return block(escape(text), f"{SMALL};font-weight:600;margin-top:12px")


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
        tops = [f"<span style='{MONO}'>{escape(_likeliest(token))}</span>" for token in (d.reference, d.token)]
        rows.append([escape(name), context, f"{kl:.2g}", *tops])
    heads = _heads(["model", "token", "KL", "reference's top", "its own top"])
    return _title("Worst tokens") + markup.table([heads, *rows]) if rows else ""


def _side_by_side(readings: Sequence[ModelReading], *, is_open: bool) -> str:
    """Each model's own answer; or else the text in its own tokens."""
    columns = []
    for reading in readings:
        tokens = reading.answer.tokens if reading.answer else reading.tokens if is_open else None
        if tokens:
            known = any(token.logprob is not None for token in tokens)
            body = (
                heatmap.tinted(tokens, SCALES["probability"])
                if known
                else formats.as_text("".join(t.text for t in tokens))
            )
            style = "display:inline-block;vertical-align:top;width:47%;min-width:260px;margin-right:2%"
            columns.append(f"<div style='{style}'>{_title(reading.name)}{body}</div>")
    label = "Each model's own answer" if readings[0].answer else "The text in each model's tokens"
    summary = f"<summary style='{QUIET};cursor:pointer'>{label}, tinted by probability</summary>"
    return (
        f"<details{' open' * is_open} style='margin-top:10px'>{summary}{''.join(columns)}</details>" if columns else ""
    )
