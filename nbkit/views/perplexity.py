"""A text's perplexity: the figures, the loss along the text, and its most surprising passages."""

from __future__ import annotations

import itertools
import math

from nbkit.results.display import view_of
from nbkit.results.perplexity import PASSAGE_TOKENS, Perplexity, exp, mean_loss, tokens_between, worst_passages
from nbkit.views import heatmap, markup
from nbkit.views.markup import BLUE, MONO, ORANGE, QUIET, RULE, View, block, counted, escape
from nbkit.views.report_parts import footer_line, heading, headline, partial_note, report, swatch, time_fact
from nbkit.views.scales import Scale

_PASSAGES = 5
_MOST_COLUMNS = 96
_LEAD_CHARS = 40
_KEPT = "The figures are for the tokens scored until then, and are kept in nbkit.Perplexity.last."
# In these passages nearly every token is below 1%, where the usual scale ends.
_LOG_SCALE = Scale(
    "probability",
    lambda token: token.logprob,
    lambda logprob: logprob / math.log(1e-6),
    [(f"{100 * share:g}%", math.log(share)) for share in (1, 0.1, 0.01, 1e-4, 1e-6)],
)


@view_of(Perplexity)
def perplexity_view(result: Perplexity) -> View:
    profile, spans = result.profile, worst_passages(result, _PASSAGES, PASSAGE_TOKENS)
    remarks = [*partial_note(profile.stop_reason, _KEPT), *result.notes]
    figures = {
        "perplexity": markup.number(result.perplexity, ",.2f"),
        "bits per byte": markup.number(result.bits_per_byte, ".3f"),
        "nats per token": markup.number(result.loss, ".3f"),
    }
    scored = f"{result.scored_tokens:,} of {counted(result.total_tokens, 'token')} scored"
    facts = [scored, f"window {result.window:,}", f"stride {result.stride:,}", time_fact(profile)]
    parts = [heatmap.stylesheet(), markup.notes(remarks), headline(figures), _loss_chart(result, spans)]
    if spans:
        parts += [heading("Most surprising passages"), _passages(result, spans), heatmap.legend([], _LOG_SCALE)]
    passages = []
    for start, end, loss in spans:
        passage = "".join(token.text for token in tokens_between(result, start, end)).replace("\n", "↵")
        passages.append(f"{exp(loss):>10,.1f}  at {start:,}: {passage}")
    text = [*remarks, ", ".join(f"{name} {value}" for name, value in figures.items()), "\n".join(passages)]
    return report(parts, text, footer_line(result.model, facts))


def _loss_chart(result: Perplexity, spans: list[tuple[int, int, float]]) -> str:
    """The mean loss of equal stretches, as columns. Those where a listed passage starts stand out."""
    total = result.total_tokens
    if (count := min(_MOST_COLUMNS, total // 16)) < 8 or not spans:
        return ""
    stretches = list(itertools.pairwise(total * index // count for index in range(count + 1)))
    losses = [mean_loss(result, start, end) for start, end in stretches]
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
        tokens = tokens_between(result, start, end)
        offset = tokens[0].offset
        lead = result.text[max(0, offset - _LEAD_CHARS) : offset]
        lead = "…" + lead.split(" ", 1)[-1] if offset > _LEAD_CHARS else lead
        body = f"<span style='opacity:.55'>{escape(lead)}</span>"
        body += "".join(heatmap.span(token, _LOG_SCALE) for token in tokens)
        body = body.replace("\n", "↵")
        rows.append([f"{exp(loss):,.1f}", f"{start:,}", f"<span style='{MONO};overflow-wrap:anywhere'>{body}</span>"])
    return markup.table(rows)
