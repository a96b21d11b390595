"""How a run over a frame looks: a bar and the latest rows while it goes, and a summary when it has ended."""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.results.row_frames import FrameLayout
from nbkit.results.rows import Row
from nbkit.views import markup
from nbkit.views.generation import seed_fact
from nbkit.views.live import LiveOutput
from nbkit.views.markup import BLUE, GREY, RULE, SMALL, WASH, View, block, counted, escape, seconds, visible
from nbkit.views.pictures import thumbnail
from nbkit.views.report_parts import bar_table, footer, footer_line, quiet

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image

_FRAME_S = 0.25
_LATEST, _ROWS, _ERRORS, _CHOICES = 5, 8, 3, 8
_ORANGE = "#e08a2e"
_ENDINGS: dict[object, str] = {StopReason.USER: "interrupted", StopReason.ERROR: "stopped by an error"}
_BESIDE_TEXT = "display:inline-block;vertical-align:middle;margin-right:8px"
_MEANS = "Mean probability of each field"
_CUT_OFF = {"length": "max_tokens", "context": "the end of the context"}


class MapProgress:
    """How far a run is. `rows` has a place for each row of the frame, which is `None` until that row ends."""

    def __init__(
        self, model: ModelInfo, layout: FrameLayout, index: pd.Index[Any], notes: Sequence[str], resumable: bool
    ) -> None:
        self.model, self.layout, self.index, self.notes, self.resumable = model, layout, index, list(notes), resumable
        self.rows: list[Row | None] = [None] * len(index)
        self.done = self.failed = self.resumed = self.tokens = self._answered = 0
        self.latest: deque[int] = deque(maxlen=_LATEST)
        self.stage = ""
        """What is going on, if no row can finish yet."""
        self.ending: StopReason | None = None
        self._began = time.monotonic()
        self._answering_since: float | None = None
        self._ended: float | None = None

    def add(self, position: int, row: Row) -> None:
        """Only a row's first outcome counts."""
        if self.rows[position] is None:
            self.rows[position] = row
            self.done += 1
            self.failed += row.error is not None
            self._answered += row.output is not None
            self.tokens += row.generated_tokens or 0
            self.latest.append(position)

    def add_resumed(self, position: int, row: Row) -> None:
        self.rows[position] = row
        self.done, self.resumed = self.done + 1, self.resumed + 1

    def start_clock(self) -> None:
        self._answering_since = self._answering_since or time.monotonic()

    def enter(self, stage: str) -> None:
        if self.stage and not stage:  # a cluster's start-up, with its first rows, does not count towards the speed
            self._answering_since, self._answered = time.monotonic(), 0
        self.stage = stage

    def end(self, reason: StopReason) -> pd.DataFrame:
        """Stop the clock, and make `result`."""
        self.ending, self._ended = reason, time.monotonic()
        self.result = self.layout.frame(self.rows, self.index, reason)
        return self.result

    def caveats(self) -> list[str]:
        """What a reader must know about the votes and the fields' columns."""
        layout, notes = self.layout, []
        tallies = [(row.tally, row.stop_reason) for row in self.rows if row and row.tally]
        if cut := sum(tally.cut_off for tally, reason in tallies if reason not in _CUT_OFF):
            notes.append(f"{counted(cut, 'sample')} ran out of tokens, and did not vote. Raise max_tokens.")
        if split := sum(tally.agreeing == 1 and tally.voters > 2 for tally, _ in tallies):
            cure = "" if layout.config.choices else " Ask for shorter answers, or use vote_on in Python."
            notes.append(f"In {counted(split, 'row')} no two samples agree, so the first one stands.{cure}")
        if renamed := [f"{each.field} is in {each.name}" for each in layout.fields if each.name != each.field]:
            notes.append(f"A field makes way for a column of the same name: {_excerpt(', '.join(renamed), 300)}.")
        if layout.fields and (old := sum(bool(row and not row.error and row.field_probs is None) for row in self.rows)):
            notes.append(
                f"An earlier version saved {counted(old, 'row')} without the fields' probabilities. "
                "To get them, name a new checkpoint."
            )
        if unknown := sum(_lacks_a_probability(row) for row in self.rows if row and not row.error):
            notes.append(
                f"In {counted(unknown, 'row')} a field has no probability, as is usual on a server. "
                "For the cause, generate one such answer and read the notes in its fields."
            )
        return notes

    def elapsed_s(self) -> float:
        return (self._ended or time.monotonic()) - self._began

    def rows_per_s(self) -> float | None:
        """Of the rows that the model has answered in this run."""
        if not self._answered or self._answering_since is None:
            return None
        return self._answered / max((self._ended or time.monotonic()) - self._answering_since, 1e-3)

    def status(self) -> str:
        """The stage or the time left, if either is known."""
        speed = self.rows_per_s()
        return self.stage or (f"about {duration((len(self.rows) - self.done) / speed)} left" if speed else "")


class MapView:
    """Only a few rows are drawn, so an update costs the same for any frame. `texts` and `images` give a row's input."""

    def __init__(
        self,
        run: MapProgress,
        texts: Callable[[int], list[str]],
        images: Callable[[int], list[Image]],
        hints: Sequence[str],
    ) -> None:
        self._run, self._texts, self._images, self._hints = run, texts, images, hints
        self._inputs: dict[int, tuple[str, str]] = {}
        self._drawn_at = -math.inf

    def ticker(self, output: LiveOutput) -> Callable[[], None]:
        def tick() -> None:
            if time.monotonic() - self._drawn_at >= _FRAME_S:
                output.update(self.running())
                self._drawn_at = time.monotonic()

        return tick

    def running(self) -> View:
        return self._card(self._run.status() or "starting", list(self._run.latest), [], None)

    def ended(self, kept_in: str) -> View:
        """`kept_in` is where the user finds the frame."""
        run, result = self._run, self._run.result
        shown = list(islice((position for position, row in enumerate(run.rows) if row), _ROWS))
        errors = [(at, error) for at, error in enumerate(result["error"]) if error and run.rows[at]]
        remarks = [*self._errors(errors), *run.caveats()]
        for reason, limit in _CUT_OFF.items():
            if count := int(((result["stop_reason"] == reason) & result["error"].isna()).sum()):
                remarks.append(f"{counted(count, 'answer')} cut off at {limit}.")
        more = f"The first {len(shown)} are shown. " if run.done > len(shown) else ""
        resume = " Run it again to go on." if run.resumable and run.done < len(run.rows) else ""
        remarks.append(f"{more}All rows are in {kept_in}.{resume}")
        return self._card(_ENDINGS.get(run.ending), shown, remarks, dict(errors))

    def _card(self, state: str | None, positions: list[int], remarks: list[str], errors: dict[int, str] | None) -> View:
        """`errors` is `None` while the run goes on."""
        run = self._run
        total, failed = len(run.rows), run.failed if errors is None else len(errors)
        count = counted(total, "row") if run.done == total else f"{run.done:,} of {counted(total, 'row')}"
        facts = [
            (run.resumed and f"{run.resumed:,} from the checkpoint", GREY),
            (failed and f"{failed:,} failed", _ORANGE),
            (state, None),
        ]
        marked = "".join(
            f" <span style='margin-left:12px'>{_dot(dot)}{escape(fact)}</span>" for fact, dot in facts if fact
        )
        head = block(f"<b style='font-size:14px'>{count}</b>{marked}", SMALL)
        shares = [(run.resumed, GREY), (run.done - run.resumed - failed, BLUE), (failed, _ORANGE)]
        self._inputs = {at: self._inputs.get(at) or self._input(at) for at in positions}
        rows = [self._row(at, row, (errors or {}).get(at)) for at in positions if (row := run.rows[at])]
        hints, line = [*self._hints, *run.notes], self._footer()
        choices, fields = ([], []) if errors is None else (self._choice_counts(errors), self._field_means())
        measure = "agreement" if run.layout.samples else "confidence"
        html = markup.card(
            markup.notes(hints),
            head,
            _progress_bar(shares, total),
            _choice_bars(choices),
            _field_bars(fields),
            _grid([cells for cells, _ in rows], measure, wraps=run.ending is not None),
            markup.notes(remarks),
            footer(line),
        )
        summary = " · ".join([count, *(fact for fact, _ in facts if fact)])
        tally = ", ".join(f"{choice}: {number:,}" for choice, number in choices[:_CHOICES])
        means = ", ".join(f"{name} {mean:.0%}" for name, mean in fields[:_CHOICES])
        text = [
            *hints,
            summary,
            tally,
            means and f"{_MEANS}: {means}",
            markup.aligned([cells for _, cells in rows]),
            *remarks,
            line,
        ]
        return View(html, visible("\n".join(filter(None, text))))

    def _choice_counts(self, errors: dict[int, str]) -> list[tuple[str, int]]:
        """The rows with each choice, or with a call of each tool."""
        rows = [row for at, row in enumerate(self._run.rows) if row and at not in errors]
        if not (choices := self._run.layout.config.choices):
            called = ([call["name"] for call in row.tool_calls] for row in rows if row.tool_calls is not None)
            return Counter(" + ".join(dict.fromkeys(names)) or "(no call)" for names in called).most_common()
        counts = Counter(row.output for row in rows)
        return sorted(((choice, counts[choice]) for choice in choices), key=lambda c: -c[1])

    def _field_means(self) -> list[tuple[str, float]]:
        """Each field's mean probability, the lowest first."""
        known = ((each.field, self._run.result[f"p_{each.name}"].dropna()) for each in self._run.layout.fields)
        return sorted(((_excerpt(name, 40), probs.mean()) for name, probs in known if probs.size), key=lambda f: f[1])

    def _row(self, position: int, row: Row, error: str | None) -> tuple[list[str], list[str]]:
        """Its cells as HTML, and as text."""
        label, (given, picture) = self._label(position), self._inputs[position]
        error = error or row.error
        output = _excerpt(error or " ".join([*map(str, row.calls()), row.output or ""]), 160)
        share = row.tally.agreement if row.tally else row.confidence
        confidence = "" if error or share is None or math.isnan(share) else f"{share:.0%}"
        if confidence and row.tally:
            confidence = f"{row.tally.agreeing}/{row.tally.voters}"
        said = escape(output)
        cells = [
            f"<span style='opacity:.6'>{escape(label)}</span>",
            picture + quiet(escape(given)),
            f"{_dot(_ORANGE)}<i>{said}</i>" if error else f"<span style='font-size:13px'>{said}</span>",
            confidence and f"{markup.bar(share or 0, BLUE, width='44px')} {confidence}",
        ]
        return cells, [label, _excerpt(given, 40), _excerpt(f"error: {output}" if error else output, 60), confidence]

    def _input(self, position: int) -> tuple[str, str]:
        """What a row put into the template: its text, and a thumbnail of its first image."""
        row, picture = self._run.rows[position], ""
        if row and row.output is not None and (images := self._images(position)):
            picture = f"<span style='{_BESIDE_TEXT}'>{thumbnail(images[0], 44)}</span>"
        return _excerpt(" · ".join(self._texts(position)), 110), picture

    def _errors(self, errors: Sequence[tuple[int, str]]) -> list[str]:
        counts, first = Counter(error for _, error in errors), {error: at for at, error in reversed(errors)}
        lines = []
        for error, count in counts.most_common(_ERRORS):
            others = f" and {count - 1:,} more" if count > 1 else ""
            lines.append(f"Row {self._label(first[error])}{others}: {_excerpt(error, 300)}")
        return lines + (["The error column has the other errors."] if len(counts) > _ERRORS else [])

    def _label(self, position: int) -> str:
        label = self._run.index[position]
        try:
            return _excerpt(", ".join(map(str, label)) if isinstance(label, tuple) else str(label), 24)
        except Exception:  # a label's own str
            return f"at {position}"

    def _footer(self) -> str:
        run, speed = self._run, self._run.rows_per_s()
        pace = speed and (f"{speed:,.{int(speed < 10)}f} rows/s" if speed >= 1 else f"{seconds(1 / speed)} a row")
        tokens = run.tokens and counted(run.tokens, "token")
        samples = run.layout.samples and f"{counted(run.layout.samples, 'sample')} a row"
        return footer_line(run.model, [samples, seed_fact(run.layout.config), pace, tokens, duration(run.elapsed_s())])


def _lacks_a_probability(row: Row) -> bool:
    return any(map(math.isnan, (row.field_probs or {}).values()))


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


def _progress_bar(shares: Sequence[tuple[int, str]], total: int) -> str:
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
    rows = [(_excerpt(choice, 40), n / total, BLUE, f"{n:,} ({n / total:.0%})") for choice, n in choices]
    return bar_table(rows, _CHOICES, "margin-bottom:10px")


def _field_bars(fields: Sequence[tuple[str, float]]) -> str:
    if not fields:
        return ""
    rows = [(name, mean, BLUE, f"{mean:.0%}") for name, mean in fields]
    return block(quiet(_MEANS), SMALL) + bar_table(rows, _CHOICES, "margin-bottom:10px")


def _grid(rows: Sequence[Sequence[str]], measure: str, *, wraps: bool) -> str:
    """While the rows change, each is one line, so that the page holds still."""
    if not rows:
        return ""
    head = [f"<span style='opacity:.6'>{name}</span>" for name in ("row", "input", "output", measure)]
    clip = "" if wraps else ";white-space:nowrap;overflow:hidden;text-overflow:ellipsis"
    cell = f"padding:3px 8px 3px 0;border-bottom:1px solid {RULE}{clip}"
    return markup.table([head, *rows], "margin-bottom:8px", cell=cell, widths=("26px", "34%", "36%", "84px"))
