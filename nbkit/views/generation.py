"""A generation: notes, the text, a legend and one footer line."""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.core.config import GenerationConfig, is_greedy
from nbkit.core.tokens import StopReason, Token
from nbkit.results.display import view_of
from nbkit.results.generation import Generation, thought_length
from nbkit.views import formats, heatmap, markup
from nbkit.views.audio import player
from nbkit.views.beams import beams_section
from nbkit.views.fields import json_view
from nbkit.views.markup import BLUE, GREY, RULE, View, counted, visible
from nbkit.views.pictures import beside, gallery
from nbkit.views.report_parts import bar_table, footer, footer_line
from nbkit.views.scales import Scale, scale_named
from nbkit.views.tool_calls import calls_view
from nbkit.views.transcript import segments_view

_MOST_CHOICES = 12
ENDINGS = {
    StopReason.EOS: "finished (eos)",
    StopReason.LENGTH: "cut off at max_tokens (length)",
    StopReason.STOP_SEQUENCE: "stopped (stop_sequence)",
    StopReason.CONTEXT: "cut off: context full (context)",
    StopReason.USER: "interrupted (user)",
    StopReason.ERROR: "failed (error)",
}


@view_of(Generation)
def generation_view(
    generation: Generation, *, by: str | None = None, form: str | None = None, hints: Sequence[str] = ()
) -> View:
    """`form` is one of `formats.FORMATS`, and `hints` are shown above the notes.

    With neither `by` nor `form`, it is a heatmap, or under a schema the JSON with its values tinted.
    """
    scale, tokens, profile = scale_named("probability" if by is None else by), generation.tokens, generation.profile
    as_json = form == "json" or (form is None and by is None and generation.config.schema)
    values = json_view(generation, scale) if as_json else None
    form = form or "heatmap"
    timed = generation.segments and segments_view(generation.segments, tokens, scale if form == "heatmap" else None)
    remarks = [*hints, *generation.notes]
    if form == "heatmap" and tokens and all(token.logprob is None for token in tokens):
        form = "text"
    split = 0 if generation.thinking is None else thought_length(generation)
    body = ""
    if split:
        thinking = generation.thinking or ""
        thought = heatmap.tinted(tokens[:split], scale) if form == "heatmap" else formats.as_text(thinking)
        style = f"margin-bottom:8px;padding-left:10px;border-left:3px solid {RULE}"
        body = markup.fold(f"Thinking, {counted(split, 'token')}", thought, style, is_open=not generation.answer)
    if own := timed or values:
        body += own.html
    elif form == "heatmap":
        body += heatmap.tinted(tokens[split:], scale)
    elif generation.answer or not generation.tool_calls:
        body += _formatted(generation.answer, form, remarks)
    if generation.incomplete and generation.answered:
        remarks.append(f"This answer is incomplete: it ended before its {generation.config.constraint} allowed.")
    plain = own.text if own else generation.text
    if generation.tool_calls:
        calls = calls_view(generation, with_legend=form != "heatmap" or scale.name != "probability")
        body += ("" if form == "heatmap" else heatmap.stylesheet()) + calls.html
        plain += f"\n\n{calls.text}"
    if probs := generation.choice_probs:
        ranked = sorted(probs.items(), key=lambda item: -item[1])
        rows = [(choice, p, BLUE if choice == generation.answer else GREY, f"{p:.1%}") for choice, p in ranked]
        body += bar_table(rows, _MOST_CHOICES, "margin-top:8px")
        plain += "\n\n" + "\n".join(f"{share:6.1%}  {choice}" for choice, share in probs.items())
    if (beams := generation.beams) and len(beams) > 1:
        others = beams_section(beams, scale if form == "heatmap" else None)
        body, plain = body + others.html, f"{plain}\n\n{others.text}"
    # The detail stays "auto" only where a server decides it.
    detail = "the backend’s own" if generation.config.detail == "auto" else generation.config.detail
    facts = [
        counted(generation.config.beams, "beam") if generation.config.beams else seed_fact(generation.config),
        generation.images and f"{counted(len(generation.images), 'image')} at {detail} detail",
        counted(len(generation.segments), "segment") if generation.segments else None,
        profile.generated_tokens is not None and counted(max(profile.generated_tokens, len(tokens)), "token"),
        profile.guessed_tokens is not None and f"{profile.guessed_tokens:,} guessed",
        profile.ttft_s is not None and f"first in {markup.seconds(profile.ttft_s)}",
        profile.decoding_speed is not None and markup.speed(profile.decoding_speed),
        profile.real_time_factor is not None and f"real-time factor {profile.real_time_factor:.2f}",
        ENDINGS.get(generation.stop_reason),
    ]
    line = footer_line(generation.model, facts)
    body = "".join(map(player, generation.audio)) + body
    tinted = tokens if form == "heatmap" and not values else []
    return tokens_card(remarks, body, plain, line, tinted, scale, gallery(generation.images))


def seed_fact(config: GenerationConfig) -> str | None:
    """A greedy answer is the same at any seed."""
    return None if is_greedy(config) or config.seed is None else f"seed {config.seed}"


def tokens_card(
    remarks: Sequence[str], body: str, text: str, line: str, tinted: Sequence[Token], scale: Scale, pictures: str = ""
) -> View:
    """Remarks, `body` and the footer `line`, with a legend and the least likely of the `tinted` tokens, if any."""
    if tinted:
        body += heatmap.legend(tinted, scale) + heatmap.least_likely(tinted, scale)
    parts = [heatmap.stylesheet() if tinted else "", markup.notes(remarks), beside(pictures, body), footer(line)]
    return View(markup.card(*parts), visible("\n\n".join([*remarks, text, line])))


def _formatted(answer: str, form: str, remarks: list[str]) -> str:
    if form == "markdown":
        return formats.as_markdown(answer)
    if form == "code":
        return formats.as_code(formats.code_in(answer))
    if form == "json":
        try:
            return formats.as_code(formats.indented_json(formats.code_in(answer)))
        except (ValueError, RecursionError) as error:
            remarks.append(f"The answer is not valid JSON ({error}), so it is shown as text.")
    return formats.as_text(answer)
