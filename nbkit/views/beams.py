"""The answers of a beam search, each from where it leaves the better ones."""

from __future__ import annotations

from dataclasses import replace

from nbkit.core.tokens import StopReason, Token
from nbkit.results.beams import Beam, Beams
from nbkit.results.display import view_of
from nbkit.views import heatmap, markup
from nbkit.views.markup import MONO, QUIET, View, block, counted, escape
from nbkit.views.report_parts import footer_line, partial_note, quiet, report, time_fact
from nbkit.views.scales import SCALES, Scale

_ROWS, _FOLDED_ROWS = 16, 8
_TOKENS, _FOLDED_TOKENS = 80, 32
_SHORT_START, _CONTEXT = 20, 4
_UNFINISHED = {
    StopReason.LENGTH: "cut off",
    StopReason.CONTEXT: "cut off",
    StopReason.USER: "interrupted",
    StopReason.ERROR: "failed",
}


@view_of(Beams)
def beams_view(beams: Beams) -> View:
    remarks = partial_note(beams.profile.stop_reason, "These are the best so far.")
    scale, config = SCALES["probability"], beams.config
    listed = _table(beams, scale, _ROWS, _TOKENS, whole_best=True) if beams else View("", "")
    legend = heatmap.legend([token for beam in beams for token in beam.tokens], scale) if beams else ""
    facts = [counted(config.beams or 1, "beam"), f"length penalty {config.length_penalty:g}", time_fact(beams.profile)]
    html = [markup.notes(remarks), listed.html, legend]
    return report(html, [*remarks, listed.text], footer_line(beams.model, facts))


def beams_section(beams: Beams, scale: Scale | None) -> View:
    """To go under the best answer."""
    listed = _table(beams, scale, _FOLDED_ROWS, _FOLDED_TOKENS, whole_best=False)
    return View(markup.fold(f"The best {len(beams)} answers", listed.html, "margin-top:8px", is_open=True), listed.text)


def _table(beams: Beams, scale: Scale | None, most_rows: int, most_tokens: int, *, whole_best: bool) -> View:
    shown = beams[:most_rows]
    shared = [[_shared(beam, better) for better in shown[:at]] for at, beam in enumerate(shown)]
    earliest = 0 if whole_best else min((each[0] for each in shared[1:]), default=0)
    cells, lines = [["", quiet("score"), quiet("logprob"), ""]], [["", "score", "logprob", ""]]
    for place, (beam, lengths) in enumerate(zip(shown, shared, strict=True), 1):
        fork = max(lengths, default=earliest)
        before, end = "".join(map(_text, beam.tokens[:fork])), fork + most_tokens
        if fork > _SHORT_START:
            like = f"as {lengths.index(fork) + 1} " if lengths else ""
            before = f"{like}…{''.join(map(_text, beam.tokens[fork - _CONTEXT : fork]))}"
        own, ending = beam.tokens[fork:end], _ending(beam, beams[0], end)
        spans = "".join(_span(token, scale) for token in own)
        text = f"<span style='{MONO}'><span style='opacity:.55'>{escape(before)}</span>{spans}</span>{quiet(ending)}"
        numbers = [f"{value:.3f}" if abs(value) < 1000 else f"{value:.3g}" for value in (beam.score, beam.logprob)]
        cells.append([quiet(str(place)), f"<b>{numbers[0]}</b>", numbers[1], text])
        lines.append([str(place), *numbers, before + "".join(map(_text, own)) + ending])
    widths = ["20px", "52px", "56px", "auto"]
    html = markup.table(cells, cell="padding-right:6px;vertical-align:baseline", widths=widths)
    more = f"and {len(beams) - len(shown)} more, in to_frame()" if len(beams) > len(shown) else ""
    return View(html + (block(more, QUIET) if more else ""), f"{markup.aligned(lines)}\n{more}".rstrip())


def _shared(one: Beam, other: Beam) -> int:
    pairs = list(zip(one.tokens, other.tokens, strict=False))
    return next((at for at, (a, b) in enumerate(pairs) if (a.id, a.text) != (b.id, b.text)), len(pairs))


def _text(token: Token) -> str:
    return token.text.replace("\n", "↵")


def _span(token: Token, scale: Scale | None) -> str:
    return heatmap.span(replace(token, text=_text(token)), scale, hover=False) if scale else escape(_text(token))


def _ending(beam: Beam, best: Beam, shown: int) -> str:
    """How much is not shown; and how it ended, unless the best ended in the same way."""
    facts = [f"and {counted(len(beam.tokens) - shown, 'more token')}"] if len(beam.tokens) > shown else []
    if (how := _UNFINISHED.get(beam.stop_reason)) != _UNFINISHED.get(best.stop_reason):
        facts.append(how or "finished")
    return f"  ({', '.join(facts)})" if facts else ""
