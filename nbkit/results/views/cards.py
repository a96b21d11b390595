"""The whole output of a cell: notes, the text, a legend and one footer line."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbkit.core.config import GenerationConfig
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason, Token
from nbkit.results.views import formats, heatmap, markup
from nbkit.results.views.markup import QUIET, RULE, View, block, counted, escape, visible
from nbkit.results.views.pictures import beside, gallery
from nbkit.results.views.player import player
from nbkit.results.views.scales import Scale, scale_named

if TYPE_CHECKING:
    from nbkit.results.generation import Generation
    from nbkit.results.scores import Scores

_MOST_CHOICES = 12
_ENDINGS = {
    StopReason.EOS: "finished (eos)",
    StopReason.LENGTH: "cut off at max_tokens (length)",
    StopReason.STOP_SEQUENCE: "stopped (stop_sequence)",
    StopReason.CONTEXT: "cut off: context full (context)",
    StopReason.USER: "interrupted (user)",
    StopReason.ERROR: "failed (error)",
}


def generation_view(
    generation: Generation, *, by: str = "probability", form: str = "heatmap", hints: Sequence[str] = ()
) -> View:
    scale, tokens, profile = scale_named(by), generation.tokens, generation.profile
    remarks = [*hints, *generation.notes]
    if form == "heatmap" and tokens and not _has_numbers(tokens):
        form = "text"
    split = 0 if generation.thinking is None else generation._thought_length()
    body = ""
    if split:
        thought = (
            heatmap.tinted(tokens[:split], scale) if form == "heatmap" else formats.as_text(generation.thinking or "")
        )
        body = _fold(thought, split, is_open=not generation.answer)
    if form == "heatmap":
        body += heatmap.tinted(tokens[split:], scale)
    else:
        body += _formatted(generation.answer, form, remarks)
    if generation.incomplete and generation.answered:
        remarks.append(f"This answer is incomplete: it ended before its {generation.config.constraint} allowed.")
    plain = generation.text
    if probs := generation.choice_probs:
        body += _choice_bars(probs, generation.answer)
        plain += "\n\n" + "\n".join(f"{share:6.1%}  {choice}" for choice, share in probs.items())
    facts = [
        seed_fact(generation.config),
        media_fact(len(generation.images), generation.config.detail),
        profile.generated_tokens is not None and counted(max(profile.generated_tokens, len(tokens)), "token"),
        profile.ttft_s is not None and f"first in {markup.seconds(profile.ttft_s)}",
        profile.decoding_speed is not None and markup.speed(profile.decoding_speed),
        profile.real_time_factor is not None and f"real-time factor {profile.real_time_factor:.2f}",
        _ENDINGS.get(generation.stop_reason),
    ]
    line = footer_line(generation.model, facts)
    body = "".join(map(player, generation.audio)) + body
    return _card(remarks, body, plain, line, tokens if form == "heatmap" else [], scale, gallery(generation.images))


def scores_view(scores: Scores, by: str = "probability", hints: Sequence[str] = ()) -> View:
    scale = scale_named(by)
    facts = [
        counted(len(scores.tokens), "token"),
        scores.logprob is not None and f"logprob {scores.logprob:.2f}",
        scores.perplexity is not None and f"perplexity {scores.perplexity:,.2f}",
        scores.profile.stop_reason and _ENDINGS.get(scores.profile.stop_reason),
    ]
    body, line = heatmap.tinted(scores.tokens, scale), footer_line(scores.model, facts)
    return _card([*hints, *scores.notes], body, scores.text, line, scores.tokens, scale)


def seed_fact(config: GenerationConfig) -> str | None:
    """A greedy answer is the same at any seed."""
    greedy = config.temperature == 0 or config.top_k == 1 or config.top_p == 0
    return None if greedy or config.seed is None else f"seed {config.seed}"


def media_fact(n_images: int, detail: str) -> str | None:
    """The detail stays "auto" only where a server decides it."""
    if not n_images:
        return None
    return f"{counted(n_images, 'image')} at {'the backend’s own' if detail == 'auto' else detail} detail"


def footer_line(model: ModelInfo, facts: Sequence[str | bool | None]) -> str:
    return " · ".join([model.name, model.engine, *(fact for fact in facts if isinstance(fact, str))])


def footer(line: str) -> str:
    lines = "".join(block(f"<i style='font-style:normal'>{escape(each)}</i>", QUIET) for each in line.split("\n"))
    return f"<div style='margin-top:8px;padding-top:5px;border-top:1px solid {RULE}'>{lines}</div>"


def _card(
    remarks: Sequence[str], body: str, text: str, line: str, tinted: Sequence[Token], scale: Scale, pictures: str = ""
) -> View:
    if tinted:
        body += heatmap.legend(tinted, scale) + heatmap.least_likely(tinted, scale)
    parts = [heatmap.stylesheet() if tinted else "", markup.notes(remarks), beside(pictures, body), footer(line)]
    return View(markup.card(*parts), visible("\n\n".join([*remarks, text, line])))


def _choice_bars(probs: dict[str, float], answer: str) -> str:
    rows = [
        [
            escape(choice),
            markup.bar(share, markup.BLUE if choice == answer else "#9aa1a9", width="240px"),
            f"{share:.1%}",
        ]
        for choice, share in sorted(probs.items(), key=lambda item: -item[1])[:_MOST_CHOICES]
    ]
    rest = [[f"and {len(probs) - len(rows)} more"]] if len(probs) > len(rows) else []
    return markup.table([*rows, *rest], "margin-top:8px")


def _has_numbers(tokens: Sequence[Token]) -> bool:
    return any(token.logprob is not None for token in tokens)


def _fold(thought: str, n_tokens: int, *, is_open: bool) -> str:
    style = f"margin-bottom:8px;padding-left:10px;border-left:3px solid {RULE}"
    return markup.fold(f"Thinking, {counted(n_tokens, 'token')}", thought, style, is_open=is_open)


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
