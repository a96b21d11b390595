"""The tree of where several answers fork, as rows of a table."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from nbkit.core.tokens import StopReason
from nbkit.results.forks import Branch
from nbkit.results.generation import Generation
from nbkit.results.votes import CUT_OFF
from nbkit.views import markup
from nbkit.views.markup import MONO, counted, escape, quoted
from nbkit.views.report_parts import quiet
from nbkit.views.scales import SCALES, painted, percent

_MOST_ROWS = 20
_MOST_WAYS = 5
_WIDTH = 84  # characters
_ONE_LINE = "white-space:pre;overflow:hidden;text-overflow:ellipsis"
_UNFINISHED = {**dict.fromkeys(CUT_OFF, "cut off"), StopReason.USER: "interrupted", StopReason.ERROR: "failed"}


class _Row(NamedTuple):
    samples: int
    probability: float | None
    guides: str
    token: str
    rest: str
    remark: str


def tree_table(root: Branch, answers: Sequence[Generation]) -> tuple[str, str]:
    """As HTML, and as plain text."""
    rows = list(_rows(root, _opened(root), answers))
    heads = ["samples", "probability", ""]
    if all(row.probability is None for row in rows):
        heads[1] = ""
    cells = [[str(row.samples), escape(_percent(row.probability)), _html(row)] for row in rows]
    lines = [[str(r.samples), _percent(r.probability), f"{r.guides}{r.token}{r.rest} {r.remark}"] for r in rows]
    looks = f"{_ONE_LINE};padding:0 6px 0 0;line-height:1.3"
    html = markup.table(
        [list(map(quiet, heads)), *cells], cell=looks, widths=["54px", "68px" if heads[1] else "0", "auto"]
    )
    return html, markup.aligned([heads, *lines])


def _opened(root: Branch) -> set[Branch]:
    """The forks that there is room for, those with the most samples first."""
    opened, rows, order = set[Branch](), 1, count()
    waiting = [(0, next(order), root)]
    while waiting:
        *_, branch = heapq.heappop(waiting)
        ways, others = _ways(branch)
        if ways and rows + len(ways) + bool(others) <= _MOST_ROWS:
            opened.add(branch)
            rows += len(ways) + bool(others)
            for way in ways:
                heapq.heappush(waiting, (-len(way.members), next(order), way))
    return opened


def _ways(branch: Branch) -> tuple[list[Branch], list[Branch]]:
    """Those that get a row each, and those that share one."""
    shown = _MOST_WAYS if len(branch.children) <= _MOST_WAYS else _MOST_WAYS - 1
    return branch.children[:shown], branch.children[shown:]


def _rows(
    branch: Branch, opened: set[Branch], answers: Sequence[Generation], guide: str = "", indent: str = ""
) -> Iterator[_Row]:
    first = branch.tokens[0].text if branch.parent and branch.tokens else ""
    token = _line(first) if first.strip() else quoted(first) if branch.parent and branch.tokens else ""
    rest, room = _line(branch.text[len(first) :]), max(24, _WIDTH - len(guide) - len(token))
    if branch in opened:
        remark = ""
    elif branch.children:
        remark = f"(then {len(branch.children)} ways)"
    else:
        ended = _UNFINISHED.get(answers[branch.members[0]].stop_reason, "" if branch.tokens else "ends here")
        remark = ended and f"({ended})"
    if len(rest) > (room := room - len(remark)):  # what comes just before a fork explains it
        rest = f"{rest[: room // 3]} … {rest[-room // 2 :]}" if branch in opened else f"{rest[: room - 1]}…"
    yield _Row(len(branch.members), branch.probability, guide, token, rest, remark)
    if branch in opened:
        ways, others = _ways(branch)
        for way in ways:
            last = way is ways[-1] and not others
            yield from _rows(way, opened, answers, indent + "├└"[last] + "─", indent + "│ "[last] + " ")
        if others:
            known = [way.probability for way in others if way.probability is not None]
            samples, remark = sum(len(way.members) for way in others), f"({counted(len(others), 'other token')})"
            yield _Row(samples, sum(known) if known else None, f"{indent}└─", "", "", remark)


def _line(text: str) -> str:
    return markup.visible(text).replace("\n", "↵").replace("\t", "⇥")


def _percent(probability: float | None) -> str:
    return "" if probability is None else percent(math.log(max(probability, 1e-30)))


def _html(row: _Row) -> str:
    tint = "" if row.probability is None else SCALES["probability"].tint(math.log(max(row.probability, 1e-30)))
    token = f"<b><span{painted(tint)}>{escape(row.token)}</span></b>" if row.token else ""
    remark = f" <i style='opacity:.6'>{row.remark}</i>" if row.remark else ""
    guides = f"<span style='opacity:.45'>{row.guides}</span>"
    return f"<span style='{MONO};font-size:12.5px'>{guides}{token}{escape(row.rest)}{remark}</span>"
