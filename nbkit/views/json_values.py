"""JSON, indented, with each value tinted by its probability and its alternatives beside it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbkit.core.json_reader import JsonValue
from nbkit.core.tokens import Token
from nbkit.results.fields import TOLERANCE, Field, tokens_over
from nbkit.views import heatmap, markup
from nbkit.views.markup import SMALL, attribute, block, counted, escape, terminal_width, visible
from nbkit.views.scales import FORCED, SCALES, UNKNOWN, painted, percent

SCALE = SCALES["probability"]
_MOST_LINES = 400
_COLUMN = 40  # the figures line up after lines as wide as this
_BESIDE, _ON_HOVER = 3, 8
_OPTION_CHARS = 28


class _Line(NamedTuple):
    before: str
    value: str = ""
    after: str = ""
    field: Field | None = None

    @property
    def text(self) -> str:
        return self.before + self.value + self.after


def tinted_json(
    text: str, root: JsonValue, fields: Sequence[Field], tokens: Sequence[Token], rest: str = "", brackets: str = ""
) -> markup.View:
    """`root` and `tokens` have their places in `text`. `rest` is what follows a root that is not whole.

    `brackets` are drawn around the members of a root that is written in another syntax.
    """
    lines = list(_lines(text, root, {field.source: field for field in fields}, "", "", ""))
    if brackets:
        lines = [_Line(brackets[0]), *lines[1 : len(lines) - root.whole], *[_Line(brackets[1])] * root.whole]
    shown, hidden = lines[:_MOST_LINES], lines[_MOST_LINES:]
    widths = [terminal_width(visible(line.text)) for line in shown]
    column = max((width for width in widths if width <= _COLUMN), default=0)
    html, plain = [], []
    for line, width in zip(shown, widths, strict=True):
        gap, figures = " " * max(0, column - width) + "  ", beside(line.field, tokens) if line.field else []
        html.append(_row(_tinted(line, tokens) + gap, *figures) if figures else _tinted(line, tokens) + "\n")
        plain.append(line.text + (gap + "  ".join(figures) if figures else ""))
    rest = rest.removeprefix(",").strip()
    indent = lines[-1].before[: len(lines[-1].before) - len(lines[-1].before.lstrip())]
    rest = rest and indent + "  " * (lines[-1].value in ("{", "[")) + rest
    unread = f"<span style='opacity:.6'>{escape(rest)}</span>" if rest else ""
    body = block("".join(html) + ("" if hidden else unread), heatmap.TEXT)
    if hidden:
        more = block(escape("".join(line.text + "\n" for line in hidden)) + unread, heatmap.TEXT)
        body += markup.fold(f"{counted(len(hidden), 'more line')}, not tinted", more)
    return markup.View(body, visible("\n".join([*plain, *(line.text for line in hidden), rest]).rstrip()))


def legend(fields: Sequence[Field]) -> str:
    return heatmap.legend_for({_style(field) for field in fields}, SCALE)


def _lines(
    text: str, value: JsonValue, fields: dict[JsonValue, Field], indent: str, key: str, comma: str
) -> Iterator[_Line]:
    if value in fields or not value.members:
        yield _Line(indent + key, text[value.start : value.end], comma, fields.get(value))
        return
    yield _Line(indent + key + text[value.start])
    for number, (name, member) in enumerate(value.members, 1):
        label = f"{json.dumps(name, ensure_ascii=False)}: " if isinstance(name, str) else ""
        yield from _lines(text, member, fields, indent + "  ", label, "," * (number < len(value.members)))
    if value.whole:
        yield _Line(indent + text[value.end - 1] + comma)


def _style(field: Field) -> str:
    if math.isnan(field.probability):
        return UNKNOWN
    tint = FORCED if _is_fixed(field) else SCALE.tint(_log(field.probability))
    return f"{tint};{UNKNOWN}".lstrip(";") if field.note else tint


def _is_fixed(field: Field) -> bool:
    return len(field.options or ()) == 1


def _tinted(line: _Line, tokens: Sequence[Token]) -> str:
    value = escape(line.value)
    if field := line.field:
        value = f"<span{painted(_style(field))} title={attribute(_details(field, tokens))}>{value}<i title></i></span>"
    return escape(line.before) + value + escape(line.after)


def _row(code: str, figure: str, others: str = "") -> str:
    """The figures wrap in a column of their own. They are left out of a selection, so that what is copied is JSON."""
    own = f"<span style='display:inline-block;min-width:42px'>{escape(figure)}</span>"
    aside = f"{SMALL};opacity:.72;flex:1 0 120px;min-width:0;margin-left:8px;-webkit-user-select:none;user-select:none"
    parts = f"<span style='min-width:0'>{code}</span><span style='{aside}'>{own} {escape(others)}\n</span>"
    return f"<span style='display:flex;align-items:baseline'>{parts}</span>"


def beside(field: Field, tokens: Sequence[Token]) -> list[str]:
    """Its probability and its alternatives, as far as there is anything to say."""
    if math.isnan(field.probability) or _is_fixed(field):
        return []
    others = [f"{_short(text)} {_share(share)}" for text, share in _rivals(field)[:_BESIDE]]
    if field.options is None and field.probability < 0.9:
        others = _other_beginnings(field, tokens)[:_BESIDE]
    return [_share(field.probability) + " raw" * bool(field.note), *([f"or {', '.join(others)}"] if others else [])]


def _rivals(field: Field) -> list[tuple[str, float | None]]:
    own = json.dumps(field.source.value)
    return [(text, share) for text, share in (field.options or {}).items() if json.dumps(json.loads(text)) != own]


def _least_sure(field: Field, tokens: Sequence[Token]) -> tuple[str, Token | None]:
    """The value's least likely token, and the value's text before it."""
    over = tokens_over(tokens, field.source.start, field.source.end)
    free = [token for token in over if token.top and not token.forced]
    weakest = min(free, key=lambda t: t.constrained_logprob or t.logprob or 0, default=None)
    before = "".join(token.text for token in over if weakest and token.offset < weakest.offset)
    return before[max(0, field.source.start - over[0].offset) :] if over else "", weakest


def _other_beginnings(field: Field, tokens: Sequence[Token]) -> list[str]:
    """How the value would have gone on with the other likely tokens, where the model was least sure."""
    before, token = _least_sure(field, tokens)
    if token is None or token.offset < field.source.start:
        return []
    is_text = isinstance(field.source.value, str)
    others = [top.text for top in token.top if top.text != token.text and top.logprob > math.log(0.01)]
    fitting = [text for text in others if (text.isprintable() and "\\" not in text if is_text else text.isdigit())]
    own = json.dumps(field.source.value, ensure_ascii=False)
    fitting = [text for text in fitting if not (is_text and (before + text).startswith(own))]
    start = before if len(before) <= 14 else '"' * is_text + "…" + before[-12:]
    ends = (text[: text.index('"') + 1] if '"' in text else text + "…" + '"' * is_text for text in fitting)
    return [start + end for end in dict.fromkeys(ends)]


def _details(field: Field, tokens: Sequence[Token]) -> str:
    head = "\t".join(filter(None, [_share(field.probability), _short(field.path, 60)]))
    if field.options:
        rivals = _rivals(field)
        listed = [f"{_share(share)}\t{_short(text, 60)}" for text, share in rivals[:_ON_HOVER]]
        return "\n".join([head, *(listed or ["the only option"]), *(["…"] if rivals[_ON_HOVER:] else [])])
    if not (token := _least_sure(field, tokens)[1]):
        return head
    return "\n".join([head, "Raw, at its least likely token:", *heatmap.alternatives(token)])


def _short(text: str, most: int = _OPTION_CHARS) -> str:
    return (text if len(text) <= most else text[: most - 1] + "…").replace("\n", "↵")


def _share(share: float | None) -> str:
    return f"<{TOLERANCE:.1%}" if share is None else percent(_log(share))


def _log(share: float) -> float:
    return math.log(share) if share else -1000.0
