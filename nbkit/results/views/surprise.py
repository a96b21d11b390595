"""A text's perplexity: the figures, the loss along the text, and its most surprising passages."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

from nbkit.core.tokens import StopReason
from nbkit.results.perplexity import PASSAGE_TOKENS, exp
from nbkit.results.views import heatmap, markup
from nbkit.results.views.cards import footer, footer_line
from nbkit.results.views.figures import ORANGE, heading, headline, swatch
from nbkit.results.views.markup import BLUE, MONO, QUIET, RULE, View, block, counted, escape, visible
from nbkit.results.views.scales import Scale

if TYPE_CHECKING:
    from nbkit.results.perplexity import Perplexity

_PASSAGES = 5
_MOST_COLUMNS = 96
_LEAD_CHARS = 40
_KEPT = "The figures are for the tokens scored until then, and are kept in nbkit.Perplexity.last."
_ENDINGS = {StopReason.USER: f"Interrupted. {_KEPT}", StopReason.ERROR: f"Failed. {_KEPT}"}
# In these passages nearly every token is below 1%, where the usual scale ends.
_SURPRISE = Scale(
    "probability",
    lambda token: token.logprob,
    lambda logprob: logprob / math.log(1e-6),
    [
        ("100%", 0),
        ("10%", math.log(0.1)),
        ("1%", math.log(0.01)),
        ("0.01%", math.log(1e-4)),
        ("0.0001%", math.log(1e-6)),
    ],
)


def perplexity_view(result: Perplexity) -> View:
    profile, spans = result.profile, result._worst(_PASSAGES, PASSAGE_TOKENS)
    remarks = [*(text for reason, text in _ENDINGS.items() if reason is profile.stop_reason), *result.notes]
    figures = {
        "perplexity": _shown(result.perplexity, ",.2f"),
        "bits per byte": _shown(result.bits_per_byte, ".3f"),
        "nats per token": _shown(result.loss, ".3f"),
    }
    facts = [
        f"{result.scored_tokens:,} of {counted(result.total_tokens, 'token')} scored",
        f"window {result.window:,}",
        f"stride {result.stride:,}",
        profile.total_time_s is not None and markup.seconds(profile.total_time_s),
    ]
    line = footer_line(result.model, facts)
    parts = [heatmap.stylesheet(), markup.notes(remarks), headline(figures), _strip(result, spans)]
    if spans:
        parts += [heading("Most surprising passages"), _passages(result, spans), heatmap.legend([], _SURPRISE)]
    passages = [
        f"{exp(loss):>10,.1f}  at {start:,}: " + "".join(t.text for t in result._tokens(start, end)).replace("\n", "↵")
        for start, end, loss in spans
    ]
    text = [*remarks, ", ".join(f"{name} {value}" for name, value in figures.items()), "\n".join(passages), line]
    return View(markup.card(*parts, footer(line)), visible("\n\n".join(filter(None, text))))


def _shown(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def _strip(result: Perplexity, spans: list[tuple[int, int, float]]) -> str:
    """The mean loss of equal stretches, as columns. Those where a listed passage starts stand out."""
    total = result.total_tokens
    if (count := min(_MOST_COLUMNS, total // 16)) < 8 or not spans:
        return ""
    stretches = list(itertools.pairwise(total * index // count for index in range(count + 1)))
    losses = [result._mean_loss(start, end) for start, end in stretches]
    tallest = max((loss for loss in losses if loss and loss < math.inf), default=1.0)
    columns = ""
    for (start, end), loss in zip(stretches, losses, strict=True):
        colour = RULE if loss is None else ORANGE if any(start <= span[0] < end for span in spans) else BLUE
        detail = "not scored" if loss is None else f"perplexity {exp(loss):,.1f}"
        columns += (
            f"<span title='tokens {start:,} to {end - 1:,}: {detail}' style='display:inline-block;"
            f"width:{85 / count - 0.001:.3f}%;margin-right:{15 / count:.3f}%;"
            f"height:{max(1, 56 * min(1, (loss or 0) / tallest)):.0f}px;background-color:{colour}'></span>"
        )
    key = f"first token to last, on a scale of 0 to {tallest:.1f} nats    {swatch(ORANGE)} holds a passage below"
    chart = f"<div style='line-height:0;white-space:nowrap'>{columns}</div>"
    drawn = markup.styled(chart + block(key, f"{QUIET};font-size:11px;margin-top:3px"))
    typed = markup.sparkline([(loss or 0) / tallest for loss in losses])
    return heading("Loss along the text") + drawn + markup.unstyled(f"{typed} (0 to {tallest:.1f} nats)")


def _passages(result: Perplexity, spans: list[tuple[int, int, float]]) -> str:
    rows = [[f"<span style='opacity:.72;white-space:nowrap'>{head}</span>" for head in ("perplexity", "at token", "")]]
    for start, end, loss in spans:
        offset = result._offsets[start]
        lead = result.text[max(0, offset - _LEAD_CHARS) : offset]
        lead = "…" + lead.split(" ", 1)[-1] if offset > _LEAD_CHARS else lead
        body = f"<span style='opacity:.55'>{escape(lead)}</span>"
        body += "".join(heatmap.span(token, _SURPRISE) for token in result._tokens(start, end))
        body = body.replace("\n", "↵")
        rows.append([f"{exp(loss):,.1f}", f"{start:,}", f"<span style='{MONO};overflow-wrap:anywhere'>{body}</span>"])
    return markup.table(rows)
