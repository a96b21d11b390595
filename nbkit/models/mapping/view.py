"""How a run over a frame looks: a bar and the latest rows while it goes, and a summary when it has ended."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice

from nbkit.core.errors import NbkitError
from nbkit.core.tokens import StopReason
from nbkit.models.mapping.mapper import Mapper
from nbkit.models.mapping.prompts import ImageFile
from nbkit.results.rows import Row
from nbkit.results.views import markup
from nbkit.results.views.cards import footer, footer_line, seed_fact
from nbkit.results.views.live import LiveOutput
from nbkit.results.views.markup import BLUE, RULE, SMALL, WASH, View, block, counted, escape, visible
from nbkit.results.views.pictures import thumbnail

_FRAME_S = 0.25
_ROWS, _ERRORS, _CHOICES = 8, 3, 8
_ORANGE, _GREY = "#e08a2e", "#9aa1a9"
_ENDINGS = {StopReason.USER: "interrupted", StopReason.ERROR: "stopped by an error"}
_CUT_OFF = {"length": "max_tokens", "context": "the end of the context"}


class MapView:
    """Only a few rows are drawn, so an update costs the same for any frame."""

    def __init__(self, mapper: Mapper, hints: Sequence[str] = ()) -> None:
        self._mapper, self._hints = mapper, hints
        mapper.in_view = True
        self._inputs: dict[int, tuple[str, str]] = {}
        self._drawn_at = -math.inf

    def ticker(self, output: LiveOutput) -> Callable[[], None]:
        def tick() -> None:
            if time.monotonic() - self._drawn_at >= _FRAME_S:
                output.update(self.running())
                self._drawn_at = time.monotonic()

        return tick

    def running(self) -> View:
        mapper = self._mapper
        left = mapper.left_s()
        state = mapper.stage or ("starting" if left is None else f"about {duration(left)} left")
        return self._card(state, list(mapper.latest), [], [])

    def ended(self, kept_in: str) -> View:
        """`kept_in` is where the user finds the frame."""
        mapper, result = self._mapper, self._mapper.result
        finished = (position for position, row in enumerate(mapper.rows) if row)
        shown = list(islice(finished, _ROWS))
        errors = [(at, error) for at, error in enumerate(result["error"]) if error and mapper.rows[at]]
        remarks = self._errors(errors)
        for reason, limit in _CUT_OFF.items():
            if count := int(((result["stop_reason"] == reason) & result["error"].isna()).sum()):
                remarks.append(f"{counted(count, 'answer')} cut off at {limit}.")
        more = f"The first {len(shown)} are shown. " if mapper.done > len(shown) else ""
        resume = " Run it again to go on." if mapper.checkpoint and mapper.done < len(mapper.rows) else ""
        remarks.append(f"{more}All rows are in {kept_in}.{resume}")
        counts = Counter(row.output for row in mapper.rows if row and not row.error)
        choices = sorted(((choice, counts[choice]) for choice in mapper.config.choices or ()), key=lambda c: -c[1])
        return self._card(_ENDINGS.get(mapper.ending), shown, choices, remarks, dict(errors))  # type: ignore[arg-type]

    def _card(
        self,
        state: str | None,
        positions: Sequence[int],
        choices: Sequence[tuple[str, int]],
        remarks: Sequence[str],
        errors: dict[int, str] | None = None,
    ) -> View:
        mapper = self._mapper
        total, failed = len(mapper.rows), mapper.failed if errors is None else len(errors)
        count = counted(total, "row") if mapper.done == total else f"{mapper.done:,} of {counted(total, 'row')}"
        facts = [
            (mapper.resumed and f"{mapper.resumed:,} from the checkpoint", _GREY),
            (failed and f"{failed:,} failed", _ORANGE),
            (state, None),
        ]
        marked = "".join(
            f" <span style='margin-left:12px'>{_dot(dot)}{escape(fact)}</span>" for fact, dot in facts if fact
        )
        head = block(f"<b style='font-size:14px'>{count}</b>{marked}", SMALL)
        shares = [(mapper.resumed, _GREY), (mapper.done - mapper.resumed - failed, BLUE), (failed, _ORANGE)]
        self._inputs = {at: self._inputs.get(at) or self._input(at) for at in positions}
        rows = [self._row(at, row, (errors or {}).get(at)) for at in positions if (row := mapper.rows[at])]
        hints, line = [*self._hints, *mapper.notes], self._footer()
        html = markup.card(
            markup.notes(hints),
            head,
            _track(shares, total),
            _choice_bars(choices),
            _grid([cells for cells, _ in rows], wraps=mapper.ending is not None),
            markup.notes(remarks),
            footer(line),
        )
        summary = " · ".join([count, *(fact for fact, _ in facts if fact)])
        tally = ", ".join(f"{choice}: {number:,}" for choice, number in choices[:_CHOICES])
        text = [*hints, summary, tally, markup.aligned([cells for _, cells in rows]), *remarks, line]
        return View(html, visible("\n".join(filter(None, text))))

    def _row(self, position: int, row: Row, error: str | None) -> tuple[list[str], list[str]]:
        """Its cells as HTML, and as text."""
        label, (given, picture) = self._label(position), self._inputs[position]
        error = error or row.error
        said = _excerpt(error or row.output or "", 160)
        share = row.confidence
        sure = "" if error or share is None or math.isnan(share) else f"{share:.0%}"
        cells = [
            f"<span style='opacity:.6'>{escape(label)}</span>",
            f"{picture}<span style='opacity:.72'>{escape(given)}</span>",
            f"{_dot(_ORANGE)}<i>{escape(said)}</i>" if error else f"<span style='font-size:13px'>{escape(said)}</span>",
            sure and f"{markup.bar(share or 0, BLUE, width='44px')} {sure}",
        ]
        return cells, [label, _excerpt(given, 40), _excerpt(f"error: {said}" if error else said, 60), sure]

    def _input(self, position: int) -> tuple[str, str]:
        """What a row put into the template: its text, and a thumbnail of its first image."""
        row = self._mapper.rows[position]
        text, picture = _excerpt(" · ".join(self._mapper.prompts.texts(position)), 110), ""
        try:
            if row and row.output is not None and (image := self._mapper.prompts.first_image(position)):
                small = thumbnail(image.opened() if isinstance(image, ImageFile) else image, 44)
                picture = f"<span style='display:inline-block;vertical-align:middle;margin-right:8px'>{small}</span>"
        except NbkitError:  # it has been moved since
            pass
        return text, picture

    def _errors(self, errors: Sequence[tuple[int, str]]) -> list[str]:
        counts, first = Counter(error for _, error in errors), {error: at for at, error in reversed(errors)}
        lines = []
        for error, count in counts.most_common(_ERRORS):
            others = f" and {count - 1:,} more" if count > 1 else ""
            lines.append(f"Row {self._label(first[error])}{others}: {_excerpt(error, 300)}")
        return lines + (["The error column has the other errors."] if len(counts) > _ERRORS else [])

    def _label(self, position: int) -> str:
        label = self._mapper.prompts.index[position]
        try:
            return _excerpt(", ".join(map(str, label)) if isinstance(label, tuple) else str(label), 24)
        except Exception:  # a label's own str
            return f"at {position}"

    def _footer(self) -> str:
        mapper = self._mapper
        pace = mapper.rows_per_s()
        facts = [
            seed_fact(mapper.config),
            pace is not None
            and (f"{pace:,.{int(pace < 10)}f} rows/s" if pace >= 1 else f"{markup.seconds(1 / pace)} a row"),
            bool(mapper.tokens) and counted(mapper.tokens, "token"),
            duration(mapper.elapsed_s()),
        ]
        return footer_line(mapper.llm.info, facts)


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(1, round(seconds)), 60)
    if minutes >= 60:
        return f"{minutes // 60:,} h {minutes % 60} min"
    return f"{minutes} min" if minutes >= 10 else f"{minutes} min {rest} s" if minutes else f"{rest} s"


def _excerpt(text: str, most: int) -> str:
    line = " ".join(text[: 4 * most].split())
    return line if len(line) <= most and len(text) <= 4 * most else f"{line[: most - 1].rstrip()}…"


def _dot(colour: str | None) -> str:
    shape = "display:inline-block;width:8px;height:8px;border-radius:2px;margin-right:5px"
    return f"<span style='{shape};background-color:{colour}'></span>" if colour else ""


def _track(shares: Sequence[tuple[int, str]], total: int) -> str:
    fills = "".join(
        f"<div style='width:{count / total:.2%};min-width:2px;background-color:{colour}'></div>"
        for count, colour in shares
        if count
    )
    shape = "display:flex;height:8px;margin:5px 0 10px;border-radius:2px;overflow:hidden"
    return f"<div style='{shape};background-color:{WASH}'>{fills}</div>"


def _choice_bars(choices: Sequence[tuple[str, int]]) -> str:
    if not (total := sum(count for _, count in choices)):
        return ""
    rows = [
        [
            escape(_excerpt(choice, 40)),
            markup.bar(count / total, BLUE, width="240px"),
            f"{count:,} ({count / total:.0%})",
        ]
        for choice, count in choices[:_CHOICES]
    ]
    rest = [[f"and {len(choices) - _CHOICES} more"]] if len(choices) > _CHOICES else []
    return markup.table([*rows, *rest], "margin-bottom:10px")


def _grid(rows: Sequence[Sequence[str]], *, wraps: bool) -> str:
    """While the rows change, each is one line, so that the page holds still."""
    if not rows:
        return ""
    head = [f"<span style='opacity:.6'>{name}</span>" for name in ("row", "input", "output", "confidence")]

    clip = "" if wraps else ";white-space:nowrap;overflow:hidden;text-overflow:ellipsis"
    cell = f"padding:3px 8px 3px 0;border-bottom:1px solid {RULE}{clip}"
    return markup.table([head, *rows], "margin-bottom:8px", cell=cell, widths=("26px", "34%", "36%", "84px"))
