"""A transcript as rows: when each segment is spoken, and its words."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import Token
from nbkit.results.subtitles import Segment
from nbkit.views import heatmap, markup
from nbkit.views.audio import clock
from nbkit.views.markup import MONO, RULE, View, block, counted, escape, visible
from nbkit.views.report_parts import footer, footer_line
from nbkit.views.scales import Scale

_LATEST = 8
_TIMES = f"{MONO};font-size:11.5px;line-height:23px;opacity:.72;white-space:pre"
_ROW = f"display:flex;flex-wrap:wrap;padding:2px 0;border-top:1px solid {RULE}"


def segments_view(
    segments: Sequence[Segment], tokens: Sequence[Token], scale: Scale | None, *, hover: bool = True
) -> View:
    """With a `scale`, the words are tinted."""
    times = [f"{_tenths(each.start_s)} – {_tenths(each.end_s)}" for each in segments]
    width = max(map(len, times), default=0)
    rows, lines = [], []
    for when, each in zip(times, segments, strict=True):
        words = block(_words(each, tokens, scale, hover), f"{heatmap.TEXT};unicode-bidi:plaintext")
        left = f"<div style='{_TIMES};margin-right:14px'>{when:>{width}} </div>"
        rows.append(f"<div style='{_ROW}'>{left}<div style='flex:1 1 220px;min-width:0'>{words}</div></div>")
        lines.append(f"{when:>{width}}  {each.text}")
    return View("".join(rows), visible("\n".join(lines)))


def latest_segments(model: ModelInfo, segments: Sequence[Segment], tokens: Sequence[Token], scale: Scale) -> View:
    """While it is being written. Only the last few are drawn, so an update costs the same at any length."""
    count = len(segments)
    rows = segments_view(segments[max(0, count - _LATEST) : count], tokens, scale, hover=False)
    earlier = [f"{counted(count - _LATEST, 'earlier segment')} will be shown at the end"] if count > _LATEST else []
    line = footer_line(model, [counted(count, "segment"), "transcribing…"])
    return View(markup.card(markup.notes(earlier), rows.html, footer(line)), f"{rows.text}\n\n{visible(line)}")


def _words(segment: Segment, tokens: Sequence[Token], scale: Scale | None, hover: bool) -> str:
    """A segment that was edited no longer matches its tokens, and is shown as plain text."""
    offset = attrgetter("offset")
    first = bisect_left(tokens, segment.offset, key=offset)
    if first and tokens[first - 1].offset + len(tokens[first - 1].text) > segment.offset:
        first -= 1  # it begins with the space before the segment
    own = tokens[first : bisect_left(tokens, segment.offset + len(segment.text), key=offset)]
    if scale is None or not own or "".join(token.text for token in own).strip() != segment.text:
        return escape(segment.text)
    own = [replace(own[0], text=own[0].text.lstrip()), *own[1:]]
    return "".join(heatmap.span(token, scale, hover=hover) for token in own)


def _tenths(seconds: float) -> str:
    whole, tenths = divmod(round(seconds * 10), 10)
    return f"{clock(whole)}.{tenths}"
