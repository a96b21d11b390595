"""An attribution: the tinted prompt, the source of each sentence of the answer, and the strongest parts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from nbkit.core.tokens import StopReason
from nbkit.results.attribution import (
    MATTERS,
    Attribution,
    Segment,
    Source,
    most_changed,
    prompt_of,
    sources_of,
    word_drops,
)
from nbkit.results.display import view_of
from nbkit.views import grids, heatmap, markup
from nbkit.views.labels import cited
from nbkit.views.markup import BLUE, MONO, ORANGE, QUIET, RULE, SANS, SMALL, View, attribute, block, counted, escape
from nbkit.views.pictures import thumbnail
from nbkit.views.report_parts import footer_line, heading, quiet, report, time_fact
from nbkit.views.scales import UNKNOWN, diverging, painted

if TYPE_CHECKING:
    from PIL.Image import Image

_LEAST_RANGE = 2.0  # nats; so that a prompt of nothing but noise stays pale
_WORD_MATTERS, _FULL_TINT = math.log(5), 10.0
_STRONGEST, _MOST_SENTENCES, _MOST_MARKED, _MOST_PICTURES = 6, 40, 150, 12
_PROMPT_CHARS, _CELL_CHARS, _SENTENCE_TOKENS = 30_000, 160, 80
_ABOUT = (
    "Drop is the logprob, in nats, that the answer loses when a part is deleted. "
    "Alone is what it gains from only that part, against none. "
    "In the answer, a number names the part that those words need most."
)


@view_of(Attribution)
def attribution_view(why: Attribution) -> View:
    drops = why.drops
    top = max(_LEAST_RANGE, float(np.abs(drops[np.isfinite(drops)]).max(initial=0)))
    sources, strongest = sources_of(why), _strongest(why)
    left_out, half = max(0, len(sources) - _MOST_SENTENCES), _MOST_SENTENCES // 2
    del sources[half : half + left_out]  # the end stays, since after a thought it is the answer
    by_token = _token_sources(why, sources)
    named = {*strongest, *by_token, *(source.part for source in sources)}
    scored = int((~np.isnan(drops)).sum() + (~np.isnan(why.alone)).sum())
    state = _state(why, scored)
    ticks = [(_signed(share * top), diverging(share)) for share in (-1, -0.5, 0, 0.5, 1)]
    legend = grids.legend(grids.ramp("opposes the answer", ticks, "supports it"))
    html = [heatmap.stylesheet(), markup.notes(why.notes), block(escape(state), f"{SMALL};margin-bottom:8px")]
    if why.profile.stop_reason is None:
        html += [block(markup.bar(scored / (2 * len(drops)), BLUE, width="240px"), "margin-bottom:8px")]
    html += [_prompt(why, top, named), legend]
    text = [*why.notes, state]
    if strongest:
        answer, parts = _answer(why, sources, by_token, left_out), _ranking(why, strongest, top)
        html += [heading("Where the answer came from"), answer.html]
        html += [heading("The parts that matter most"), parts.html, block(_ABOUT, f"{QUIET};margin-top:6px")]
        text += [answer.text, parts.text, _ABOUT]
    return report(html, text, footer_line(why.model, [counted(len(drops), "part"), time_fact(why.profile)]))


def _state(why: Attribution, scored: int) -> str:
    drops, reason = why.drops, why.profile.stop_reason
    if reason is not StopReason.COMPLETED:
        doing = {None: "Scoring the answer again", StopReason.USER: "Interrupted"}.get(reason, "Failed")
        return f"{doing}: {scored} of {2 * len(drops)} changed prompts."
    if np.isnan(drops).all():
        return "The backend gave no probability for some token of this answer, so its drops are unknown."
    most, least = int(np.nanargmax(drops)), int(np.nanargmin(drops))
    against = f" Part {least + 1} opposes it: without that, it is {_times(-drops[least])} as likely."
    against *= bool(drops[least] <= -MATTERS)
    if drops[most] >= MATTERS:
        word = most_changed(why)[most] or ""
        return (
            f"The answer rests most on part {most + 1}, which makes it {_times(drops[most])} as likely. "
            f"The word that needs it most is {cited(word.strip() or word)}.{against}"
        )
    enough = np.flatnonzero(why.alone >= max(MATTERS, np.nan_to_num(why.alone).max() / 2))
    twice = f" Each of parts {', '.join(str(part + 1) for part in enough[:_STRONGEST])} supports it alone."
    return f"The answer needs no single part.{twice * (len(enough) > 1)}{against}"


def _strongest(why: Attribution) -> list[int]:
    """Those with the largest drops either way, and those that do most alone; in the order of their drops."""
    drops, alone = why.drops, np.nan_to_num(why.alone)
    known = np.flatnonzero(~np.isnan(drops)).tolist()
    chosen = {*sorted(known, key=lambda part: -abs(drops[part]))[:_STRONGEST]}
    chosen |= {part for part in sorted(known, key=lambda part: -alone[part])[:2] if alone[part] >= MATTERS}
    return sorted(chosen, key=lambda part: (-drops[part], part))


def _prompt(why: Attribution, top: float, named: set[int | None]) -> str:
    segments, images = prompt_of(why)
    pictures, drops, alone = iter(images[:_MOST_PICTURES]), why.drops, why.alone
    words, fits = most_changed(why), sum(len(each.text) for each in segments) <= _PROMPT_CHARS
    longest = _PROMPT_CHARS if fits else max(40, _PROMPT_CHARS // len(segments))

    def span(segment: Segment) -> str:
        content = _content(segment, pictures, longest)
        if (part := segment.part) is None:
            return content
        label = _number(part) if part in named else ""
        style = UNKNOWN if math.isnan(drops[part]) else diverging(float(drops[part]) / top)
        style += ";display:inline-block;padding:5px;margin:2px" * (segment.kind == "image")
        details = f"part {part + 1}\ndrop\t{_signed(drops[part])}\nalone\t{_signed(alone[part])}"
        details += f"\nmost for\t{markup.quoted(word[:_CELL_CHARS])}" if (word := words[part]) else ""
        return f"{label}<span{painted(style)} title={attribute(details)}>{content}<i title></i></span>"

    turns = [(role, "".join(map(span, group))) for (_, role), group in groupby(segments, lambda each: each[:2])]
    role_style = f"{QUIET};font-size:11px;margin-top:6px"
    return "".join(
        block(escape(_short(role)), role_style) * (len(turns) > 1) + block(body, heatmap.TEXT) for role, body in turns
    )


def _content(segment: Segment, pictures: Iterator[Image], longest: int) -> str:
    if segment.kind == "image" and (picture := next(pictures, None)):
        return thumbnail(picture, 116, segment.text)
    text = segment.text
    return escape(text if len(text) <= longest else f"{text[: longest // 2]} … {text[-longest // 2 :]}")


def _answer(why: Attribution, sources: list[Source], by_token: list[int | None], left_out: int) -> View:
    rows, lines = [[quiet(name) for name in ("sentence", "main source", "drop")]], [["sentence", "main source", "drop"]]
    for tokens, part, drop, _ in sources:
        source = "no single part" if part is None else f"{part + 1}  {_short(why.parts[part])}"
        shown, sentence = quiet(source) if part is None else _named(why, part), _sentence(why, tokens, by_token)
        rows.append([sentence.html, shown, "" if part is None else _signed(drop)])
        lines.append([_short(sentence.text, 72), _short(source, 36), rows[-1][2]])
    if left_out:
        gap = f"… {counted(left_out, 'more sentence')}, in .sources"
        rows.insert(1 + len(sources) // 2, [quiet(gap), "", ""])
        lines.insert(1 + len(sources) // 2, [gap, "", ""])
    table = markup.table(rows, cell="vertical-align:baseline", widths=("52%", "38%", "10%"))
    return View(table, markup.aligned(lines))


def _token_sources(why: Attribution, sources: list[Source]) -> list[int | None]:
    """For each token, the part that its word needs most, if it needs one much and is in one of these sentences."""
    words, drops = word_drops(why)
    drops, shown = np.nan_to_num(drops, nan=-np.inf), {token for source in sources for token in source.tokens}
    needs = np.where([word.start in shown for word in words], drops.max(axis=0), 0)
    parts = drops.argmax(axis=0).tolist()
    marked = {word for word in np.argsort(-needs)[:_MOST_MARKED].tolist() if needs[word] >= _WORD_MATTERS}
    return [parts[word] if word in marked else None for word, tokens in enumerate(words) for _ in tokens]


def _sentence(why: Attribution, tokens: range, by_token: list[int | None]) -> View:
    """Tokens that need the same part are tinted together, and followed by its number."""
    html, text, shown = "", "", tokens[:_SENTENCE_TOKENS]
    for part, group in groupby(shown, by_token.__getitem__):
        run = list(group)
        words = "".join(why.tokens[token] for token in run).replace("\n", " ")
        words = words if text else words.lstrip()
        if part is None or not words.strip():
            html, text = html + escape(words), text + words
            continue
        drops = np.nan_to_num(why.token_drops[:, run].sum(axis=1), posinf=np.inf)
        top = [each for each in np.argsort(-drops)[:3].tolist() if drops[each] >= MATTERS]
        details = "\n".join(f"{_signed(drops[each])}\t{each + 1}  {_short(why.parts[each], 48)}" for each in top)
        space, style = words[: len(words) - len(words.lstrip())], painted(diverging(drops[part] / _FULL_TINT))
        html += f"{space}<span{style} title={attribute(details)}>{escape(words.lstrip())}<i title></i></span>"
        html, text = html + _number(part), f"{text}{words}[{part + 1}]"
    cut = "…" * (len(shown) < len(tokens))
    return View(f"<span style='{MONO};font-size:13px'>{html}{cut}</span>", text + cut)


def _number(part: int) -> str:
    """A badge, since a raised number after a number reads as a power."""
    looks = f"{SANS};font-size:10px;font-weight:600;padding:0 4px;margin:0 2px;border-radius:7px;vertical-align:1px"
    badge = f"<span style='{looks};background-color:{RULE}'>{part + 1}</span>"
    return markup.styled(badge, inline=True) + markup.unstyled(f"[{part + 1}]", inline=True)


def _ranking(why: Attribution, parts: list[int], top: float) -> View:
    drops, alone = why.drops.tolist(), why.alone.tolist()
    low, high = (min(top, max(0.0, *(sign * drops[part] for part in parts))) for sign in (-1, 1))
    span = max(low + high, _LEAST_RANGE)
    rows, lines = [[quiet(name) for name in ("part", "", "drop", "alone")]], [["part", "drop", "alone"]]
    for part in parts:
        drop = max(-top, min(top, drops[part]))
        bar = markup.bar(abs(drop) / span, ORANGE if drop > 0 else BLUE, start=(low + min(0, drop)) / span)
        numbers = [_signed(drops[part]), _signed(alone[part])]
        rows.append([_named(why, part), bar, *numbers])
        lines.append([f"{part + 1}  {_short(why.parts[part], 70)}", *numbers])
    return View(markup.table(rows, widths=("50%", "26%", "12%", "12%")), markup.aligned(lines))


def _named(why: Attribution, part: int) -> str:
    return f"{_number(part)} {escape(_short(why.parts[part]))}"


def _short(text: str, most: int = _CELL_CHARS) -> str:
    line = markup.visible(" ".join(text[: 4 * most].split())) or markup.quoted(text[:most])
    return line if len(line) <= most else f"{line[: most - 1]}…"


def _signed(nats: float) -> str:
    return "?" if math.isnan(nats) else f"{round(float(nats), 1) + 0:.1f}".replace("-", "−")


def _times(nats: float) -> str:
    if nats >= math.log(1e6):
        return "over a million times"
    return f"{float(f'{math.exp(nats):.2g}'):,g} times"
