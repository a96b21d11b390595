"""Tokens as tinted text, with a legend and the alternatives."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from importlib import resources

from nbkit.core.tokens import Alternative, Token
from nbkit.views import markup
from nbkit.views.markup import MONO, SMALL, attribute, block, escape, quoted
from nbkit.views.report_parts import quiet, ramp_box
from nbkit.views.scales import FORCED, IMPOSSIBLE, UNKNOWN, Scale, painted, percent

TEXT = f"{MONO};font-size:13.5px;line-height:1.75"
_HOVER_ALTERNATIVES = 5
_LEAST_LIKELY = 8


@cache
def stylesheet() -> str:
    css = resources.files(__package__).joinpath("heatmap.css").read_text(encoding="utf-8")
    rules = " ".join(re.sub(r"/\*.*?\*/", "", css, flags=re.DOTALL).split())
    return markup.styled(f"<style>{rules}</style>")


def span(token: Token, scale: Scale, *, hover: bool = True) -> str:
    return styled_span(token, scale.style(token), _details(token) if hover else None)


def styled_span(token: Token, style: str, details: str | None) -> str:
    if not token.text.strip("\n"):
        style += ";padding-left:.4em"  # so that a token with no width shows, and can be hovered
    if token.straddles:
        style += ";border-left:2px dashed #888"
    styled = painted(style.lstrip(";"))
    if details:
        return f"<span{styled} title={attribute(details)}>{escape(token.text)}<i title></i></span>"
    return f"<span{styled}>{escape(token.text)}</span>" if style else escape(token.text)


def tinted(tokens: Sequence[Token], scale: Scale) -> str:
    return block("".join(span(token, scale) for token in tokens), TEXT)


def legend(tokens: Sequence[Token], scale: Scale) -> str:
    return legend_for({scale.style(token) for token in tokens}, scale)


def legend_for(styles: set[str], scale: Scale, marks: Sequence[tuple[str, str]] = ()) -> str:
    """The scale, and a key to each mark that these styles use."""

    def chip(style: str, label: str) -> str:
        return f"<span{painted(f'display:inline-block;white-space:pre;padding:0 5px;{style}')}> {label} </span>"

    ramp = "".join(chip(scale.tint(value), label) for label, value in scale.ticks)
    marks = [(UNKNOWN, "unknown"), (IMPOSSIBLE, "impossible"), (FORCED, "forced"), *marks]
    keys = [markup.styled(chip(mark, label), inline=True) for mark, label in marks if any(mark in s for s in styles)]
    parts = [quiet(scale.name), ramp_box(ramp), *keys]
    return block("  ".join(parts), f"{SMALL};font-size:11px;margin-top:10px")


def least_likely(tokens: Sequence[Token], scale: Scale) -> str:
    """A folded table of the least likely tokens' tooltips, for readers with a keyboard or a touch screen."""
    scored = [(token.logprob, at) for at, token in enumerate(tokens) if (token.logprob or 0) < math.log(0.9)]
    if not (rows := [_row(tokens, at, scale) for _, at in sorted(scored)[:_LEAST_LIKELY]]):
        return ""
    heads = [quiet(head) for head in ("token", "probability", "likeliest there")]
    return markup.fold("Least likely tokens", markup.table([heads, *rows], "margin:4px 0 4px 14px"), "margin-top:4px")


def in_context(tokens: Sequence[Token], style: str) -> str:
    """The last of these tokens in `style`, after the others, on one line."""
    *earlier, last = (token.text.replace("\n", "↵") for token in tokens)
    before = f"<span style='opacity:.6'>{escape(''.join(earlier).lstrip()[-30:])}</span>"
    return f"<span style='{MONO}'>{before}<span{painted(style)}>{escape(last or '∅')}</span></span>"


def _row(tokens: Sequence[Token], index: int, scale: Scale) -> list[str]:
    token = tokens[index]
    tops = [f"<span style='{MONO}'>{escape(quoted(t.text))}</span> {escape(percent(t.logprob))}" for t in token.top[:3]]
    context = in_context(tokens[max(0, index - 3) : index + 1], scale.style(token))
    return [context, escape(percent(token.logprob)), ",  ".join(tops)]


def _details(token: Token) -> str:
    rank = "" if token.rank is None else f", rank {token.rank}"
    entropy = "" if token.entropy is None else f", entropy {token.entropy:.2f}"
    marks = [mark for mark, holds in (("forced", token.forced), ("begins in the prompt", token.straddles)) if holds]
    return "\n".join([percent(token.logprob) + rank + entropy, *marks, *alternatives(token)])


def alternatives(token: Token) -> list[str]:
    """The lines of a tooltip."""
    return [_alternative(top, token) for top in token.top[:_HOVER_ALTERNATIVES]]


def _alternative(top: Alternative, token: Token) -> str:
    chosen = top.id == token.id if top.id is not None else top.text == token.text
    return f"{percent(top.logprob)}\t{quoted(top.text)}{' ✓' if chosen else ''}"
