"""How a SIMIT run looks, while it goes on and when it is over, and how a tuning looks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbkit.core.tokens import StopReason
from nbkit.results.display import view_of
from nbkit.results.generation import Generation
from nbkit.simit.result import Example, SIMITResult
from nbkit.simit.tuned import TUNED, Tuning, summary
from nbkit.views import formats, heatmap, markup
from nbkit.views.markup import BLUE, QUIET, RULE, SMALL, WASH, View, block, counted, escape, visible
from nbkit.views.pictures import thumbnail
from nbkit.views.report_parts import footer, footer_line
from nbkit.views.scales import scale_named

if TYPE_CHECKING:
    from PIL.Image import Image

_SIDE = 104
_ADVICE = 'A small model does better with SIMITConfig(synthesis="decomposed"), and with skills= naming just a few.'
_ENDINGS = {None: "working…", StopReason.USER: "interrupted (user)", StopReason.ERROR: "failed (error)"}
_CUT_OFF = {StopReason.LENGTH: "cut off at max_tokens", StopReason.CONTEXT: "cut off: context full"}
_BORDERS = {"kept": f"1.5px solid {BLUE}", "dropped": f"1px solid {RULE}", "working": "1px dashed #888"}


class ResultView:
    """Each picture is encoded once, however often the view is redrawn."""

    def __init__(self, by: str = "probability", hints: Sequence[str] = ()) -> None:
        self._scale, self._hints = scale_named(by), hints
        self._pictures: dict[int, tuple[Image, str]] = {}

    def of(self, result: SIMITResult) -> View:
        over, tinted = result.stop_reason is not None, []
        parts = [View(markup.notes(self._hints), "\n".join(self._hints)), self._query(result)]
        if first := result.first:
            parts += [self._answer("First answer", first, over)]
            tinted += first.tokens
        if result.budget is not None:
            parts += [_gauge(result, result.budget)]
        if result.candidates:
            tally = f"{len(result.examples)} kept of {len(result.candidates)} tried"
            cards = [self._card(example) for example in result.candidates]
            grid = "display:flex;flex-wrap:wrap;gap:8px"
            parts += [
                _heading("Imagined examples", tally + (", until the time limit" if result.timed_out else "")),
                View(f"<div style='{grid}'>{''.join(c.html for c in cards)}</div>", "\n".join(c.text for c in cards)),
            ]
        if final := result.final:
            parts += [self._answer("Final answer", final, over)]
            tinted += final.tokens
        if not over:
            parts += [_heading(f"{current_stage(result)}…")]
        elif result.first and result.generation is result.first:
            parts += [_heading("The first answer stands")]
            failed = result.candidates and not result.examples and result.stop_reason == StopReason.COMPLETED
            if failed and result.config.synthesis == "batch":
                parts += [View(block(_ADVICE, QUIET), _ADVICE)]
        if over and any(token.logprob is not None for token in tinted):
            parts += [View(heatmap.stylesheet() + heatmap.legend(tinted, self._scale), "")]
        line = _cost(result)
        text = "\n\n".join(filter(None, [*(part.text for part in parts), line]))
        return View(markup.card(*(part.html for part in parts), footer(line)), visible(text))

    def _query(self, result: SIMITResult) -> View:
        question = "".join(part for part in result.query if isinstance(part, str)).strip()
        question = question if len(question) <= 400 else f"{question[:400]}…"
        pictures = [self._picture(part, "the query's picture") for part in result.query if not isinstance(part, str)]
        return View(_beside(*pictures, block(escape(question), f"{SMALL};font-size:14px")), question)

    def _answer(self, title: str, generation: Generation, over: bool) -> View:
        sure = generation.confidence
        remark = "confidence unknown" if sure is None else f"confidence {sure:.2f}"
        ending = (_ENDINGS | _CUT_OFF).get(generation.stop_reason)
        heading = _heading(title, f"{remark}, {ending}" if ending else remark)
        if sure is None:
            body = formats.as_text(generation.text)
        else:
            body = block("".join(heatmap.span(t, self._scale, hover=over) for t in generation.tokens), heatmap.TEXT)
        return View(heading.html + body, f"{heading.text}\n{generation.text.strip()}")

    def _card(self, example: Example) -> View:
        facts = [
            example.skill,
            example.score is not None and f"critic {example.score}",
            example.rounds > 1 and f"round {example.rounds}",
            example.confidence is not None and f"confidence {example.confidence:.2f}",
        ]
        verdict = {"kept": "✓ Kept", "dropped": "✕ Dropped.", "working": f"{example.reason}…"}[example.status]
        why = f" {example.reason}" if example.status == "dropped" else ""
        place = f"slot {example.slot + 1}, attempt {example.attempt + 1}"
        numbers = " · ".join([place, *(fact for fact in facts if isinstance(fact, str))])
        solved = [f"{mark}: {text}" for mark, text in (("Q", example.question), ("A", example.answer)) if text]
        words = (
            block(f"<b>{escape(verdict)}</b>{escape(why)}", SMALL)
            + block(escape("\n".join(solved)), f"{SMALL};font-size:13px")
            + block(escape(example.description or ""), f"{QUIET};font-style:italic;line-height:1.4")
            + block(escape(numbers), f"{QUIET};font-size:11px;margin-top:3px")
        )
        pictures = [self._picture(example.image, example.description or "")] if example.image else []
        style = f"border:{_BORDERS[example.status]};border-radius:6px;padding:8px 10px;flex:1 1 360px"
        # The export has no borders, and sets a quotation apart instead.
        quote = f"<blockquote style='margin:0;padding:0;border:0'>{_beside(*pictures, words)}</blockquote>"
        html = f"<div data-status='{example.status}' style='{style}'>{quote}</div>"
        return View(html, "\n    ".join([f"{verdict}{why} ({numbers})", *solved]))

    def _picture(self, image: Image, alt: str) -> str:
        if id(image) not in self._pictures:  # the image is held too, so that its id is not reused
            self._pictures[id(image)] = image, thumbnail(image, _SIDE, alt)
        return self._pictures[id(image)][1]


@view_of(SIMITResult)
def result_view(result: SIMITResult) -> View:
    return ResultView().of(result)


@view_of(Tuning)
def tuning_view(tuning: Tuning) -> View:
    head = [tuning.metric, "plain", "tuned", "mean budget"]
    rows = [
        [f"{counted(size, 'row')} {side}", f"{plain:.3f}", f"{tuned:.3f}", f"{cost:.2f}"]
        for size, side, plain, tuned, cost in summary(tuning)
    ]
    drawn = [[side, _bar(plain, markup.GREY), _bar(tuned, BLUE), cost] for side, plain, tuned, cost in rows]
    found = " · ".join(f"{name} {getattr(tuning.config, name):.3g}" for name in TUNED)
    line = found if tuning.config.enabled else "Nothing that was allowed beat the plain answer, so imagining is off."
    html = markup.card(markup.table([[f"<b>{escape(cell)}</b>" for cell in head], *drawn]), footer(line))
    return View(html, visible(f"{markup.aligned([head, *rows])}\n\n{line}"))


def _bar(score: str, colour: str) -> str:
    return f"{markup.bar(float(score), colour, width='120px')} {score}"


def current_stage(result: SIMITResult) -> str:
    if result.budget is None:
        return "Answering"
    if not result.candidates or any(example.status == "working" for example in result.candidates):
        return f"Imagining examples: {len(result.examples)} of {result.budget} so far"
    return f"Answering again, with {counted(len(result.examples), 'example')}"


def _gauge(result: SIMITResult, budget: int) -> View:
    """A bar of confidence from 0 to 1, divided into each budget's interval, with a mark at the first answer's."""
    config, p0 = result.config, result.p0
    if not config.enabled or not config.use_aba or p0 is None:
        line = f"Budget: {counted(budget, 'example')}, whatever the confidence."
        return View(block(line, f"{QUIET};margin-top:6px"), line)
    starts = {**config.thresholds(), config.k_max: 0.0}
    intervals: list[tuple[int, float, float]] = []
    end = 1.0
    for k, start in starts.items():
        if start < end:
            intervals, end = [(k, start, end), *intervals], start
    track, ticks = "", ""
    for k, start, end in intervals:
        width = f"display:inline-block;box-sizing:border-box;width:{end - start:.2%};white-space:nowrap;overflow:hidden"
        fill = "rgba(59,142,208,.45);font-weight:600" if k == budget else WASH
        edge = "border-left:1px solid #888;vertical-align:top"
        track += f"<span style='{width};{edge};text-align:center;background-color:{fill}'>{k}</span>"
        ticks += f"<span style='{width};{edge};padding-left:3px;font-size:11px;opacity:.72'>{start:.2f}</span>"
    mark = f"<span style='display:inline-block;width:0;margin-left:{p0:.2%};text-indent:-6px'>▼</span>"
    line = f"Examples to imagine at each confidence. {p0:.2f} calls for {budget}."
    table = ", ".join(f"{k} from {start:.2f}" for k, start, _ in reversed(intervals))
    gauge = markup.styled(block(f"{mark}\n{track}\n{ticks}", f"{SMALL};max-width:520px;white-space:pre"))
    html = gauge + block(line, QUIET) + markup.unstyled(table)
    return View(html, f"Budget: {counted(budget, 'example')} ({table})")


def _cost(result: SIMITResult) -> str:
    """While the run goes on it has no time in it, so the view is sent again only when it changes."""
    cost, over = result.cost, result.stop_reason is not None
    plain_s = result.first.profile.total_time_s if result.first and cost.requests > 1 else None
    facts = [
        f"seed {result.seed}",
        over and counted(cost.requests, "request"),
        over and cost.prompt_tokens is not None and f"{cost.prompt_tokens:,} tokens read",
        over and cost.generated_tokens is not None and f"{cost.generated_tokens:,} written",
        over and markup.seconds(cost.time_s) + (f", {cost.time_s / plain_s:.1f}× the first answer" if plain_s else ""),
        _ENDINGS.get(result.stop_reason),
    ]
    return footer_line(result.model, facts)


def _heading(title: str, remark: str = "") -> View:
    html = f"<b>{escape(title)}</b>  <span style='opacity:.72'>{escape(remark)}</span>"
    return View(block(html, f"{SMALL};font-size:13px;margin:14px 0 4px"), f"{title} ({remark})" if remark else title)


def _beside(*parts: str) -> str:
    """Pictures, and then words that take the rest of the row."""
    *pictures, words = parts
    fixed = "".join(f"<div style='flex:none'>{picture}</div>" for picture in pictures)
    return f"<div style='display:flex;flex-wrap:wrap;gap:10px'>{fixed}<div style='flex:1 1 180px'>{words}</div></div>"
