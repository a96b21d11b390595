"""What a cell shows while it runs: a progress bar, or the tail of an answer."""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.core.identity import ModelInfo
from nbkit.core.machine import size_text
from nbkit.core.progress import Progress
from nbkit.core.tokens import Token
from nbkit.views import heatmap, markup
from nbkit.views.markup import BLUE, QUIET, View, block, counted, escape, visible
from nbkit.views.pictures import beside
from nbkit.views.report_parts import footer, footer_line
from nbkit.views.scales import Scale

_TAIL = 400
_TAIL_STEP = 100  # the tail's start moves in jumps, so that its lines do not reflow on every frame
_CURSOR = f"<span style='border-left:2px solid {BLUE};margin-left:1px'></span>"


def progress_view(progress: Progress, hints: Sequence[str] = (), pictures: str = "") -> View:
    line, bar = f"{progress.label}…", ""
    if progress.done is not None and progress.total:
        amounts = {
            "bytes": f"{size_text(progress.done)} of {size_text(progress.total)}",
            "tokens": f"{progress.done:,.0f} of {progress.total:,.0f} tokens",
            "percent": f"{progress.done / progress.total:.0%}",
        }
        line = f"{progress.label}: {amounts[progress.unit]}"
        bar = markup.bar(progress.done / progress.total, BLUE, width="320px")
    body = beside(pictures, block(escape(line), QUIET) + bar)
    return View(markup.card(markup.notes(hints), body), visible("\n".join([*hints, line])))


class StreamingView:
    """Each token is rendered once and only the tail is sent, so an update costs the same at any length."""

    def __init__(self, model: ModelInfo, scale: Scale | None, hints: Sequence[str] = (), pictures: str = "") -> None:
        self._model, self._scale, self._hints, self._pictures = model, scale, markup.notes(hints), pictures
        self._spans: dict[int, str] = {}

    def of(self, settled: Sequence[Token], doing: str = "generating", tentative: Sequence[Token] = ()) -> View:
        """`tentative` tokens follow in grey: a beam search may yet take them back."""
        tokens = [*settled, *tentative] if tentative else settled
        end = len(tokens)
        start, sure = max(0, end - _TAIL + _TAIL_STEP - 1) // _TAIL_STEP * _TAIL_STEP, end - len(tentative)
        self._spans = {index: self._spans.get(index) or self._span(tokens[index]) for index in range(start, sure)}
        times = [token.time_s for token in tokens[start:end] if token.time_s is not None]
        elapsed = times[-1] - times[0] if times else 0
        facts = [counted(end, "token"), elapsed > 0 and markup.speed((len(times) - 1) / elapsed), f"{doing}…"]
        line = footer_line(self._model, facts)
        earlier = markup.notes([f"{start:,} earlier tokens will be shown when the answer ends"] if start else [])
        unsure = "".join(token.text for token in tokens[max(start, sure) : end])
        grey = unsure and f"<span style='opacity:.55'>{escape(unsure)}</span>"
        body = block("".join(self._spans.values()) + grey + _CURSOR, heatmap.TEXT)
        text = "".join(token.text for token in tokens[start:end])
        html = markup.card(self._hints, earlier, beside(self._pictures, body), footer(line))
        return View(html, visible(f"{text}\n\n{line}"))

    def _span(self, token: Token) -> str:
        if self._scale is None or token.logprob is None:
            return escape(token.text)
        return heatmap.span(token, self._scale, hover=False)
