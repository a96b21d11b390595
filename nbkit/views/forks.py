"""The tree of where several answers fork, as indented lines."""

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
_LINES = f"{MONO};font-size:12.5px;line-height:1.35;white-space:pre;overflow-x:auto"
_UNFINISHED = {**dict.fromkeys(CUT_OFF, "cut off"), StopReason.USER: "interrupted", StopReason.ERROR: "failed"}


class _Row(NamedTuple):
    samples: int
    probability: float | None
    guides: str
    token: str
    rest: str
    remark: str


def tree_lines(root: Branch, answers: Sequence[Generation]) -> tuple[str, str]:
    """As HTML, and as plain text."""
    rows = list(_rows(root, _opened(root), answers))
    known = any(row.probability is not None for row in rows)

    def figures(samples: str, probability: str) -> str:
        return f"{samples:>7}  " + f"{probability:>11}  " * known

    html, plain = [quiet(figures("samples", "probability"))], [figures("samples", "probability")]
    for row in rows:
        left = figures(f"{row.samples:,}", "" if row.probability is None else percent(_log(row.probability)))
        html.append(escape(left) + _html(row))
        plain.append(f"{left}{row.guides}{row.token}{row.rest} {row.remark}")
    return markup.block("\n".join(html), _LINES), "\n".join(map(str.rstrip, plain))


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
        remark = "" if branch.tokens else "(start)"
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


def _log(probability: float) -> float:
    return math.log(max(probability, 1e-30))


def _html(row: _Row) -> str:
    tint = "" if row.probability is None else SCALES["probability"].tint(_log(row.probability))
    word = row.token.lstrip(" ")
    token = row.token.removesuffix(word) + f"<b><span{painted(tint)}>{escape(word)}</span></b>" * bool(word)
    remark = f" <i style='opacity:.6'>{row.remark}</i>" * bool(row.remark)
    return f"<span style='opacity:.45'>{row.guides}</span>{token}{escape(row.rest)}{remark}"
