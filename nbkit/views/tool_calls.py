"""Tool calls: the name and each argument, tinted by its probability, and what is wrong with a broken one."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence

from nbkit.core.calls.tool_call import ToolCall, callable_parameters
from nbkit.core.filled import Span
from nbkit.core.json_reader import JsonValue, read_json
from nbkit.core.schemas.enums import enums_in
from nbkit.core.schemas.reading import Node
from nbkit.core.tokens import Token
from nbkit.results.fields import Field, Shares, ranked, span_probability, token_fields, tokens_over
from nbkit.results.generation import Generation
from nbkit.views import formats, json_values
from nbkit.views.markup import BLUE, ORANGE, QUIET, SMALL, View, block, counted, escape, notes, visible

_MOST_CALLS = 16
_MOST_CHARS = 4000  # of a broken call's text
_RENORMALISED = "Under tool_choice, each probability is among the tokens that a valid call allows."


def calls_view(generation: Generation, *, with_legend: bool = False) -> View:
    """A part of the generation's view. Its tooltips need `heatmap.stylesheet()`."""
    calls, tokens = generation.tool_calls, generation.tokens
    held = any(token.constrained_logprob is not None for token in tokens)
    schemas = callable_parameters(generation.config.tools or (), generation.config.tool_choice)
    views, fields = [], []
    for number, call in enumerate(calls[:_MOST_CALLS], 1):
        title = "Tool call" if len(calls) == 1 else f"Tool call {number} of {len(calls)}"
        parts, own = _parts(call, schemas, generation.text, tokens, held)
        views.append(_card(title, call, parts))
        fields += own
    remarks = [f"And {counted(len(calls) - _MOST_CALLS, 'more call')}: see tool_calls."] * (len(calls) > _MOST_CALLS)
    remarks += [_RENORMALISED] * (held and bool(fields))
    known = any(token.logprob is not None for token in tokens)
    legend = json_values.legend(fields) if with_legend and fields and known else ""
    html = "".join(view.html for view in views) + notes(remarks) + legend
    return View(html, "\n\n".join([*(view.text for view in views), *remarks]))


def _parts(
    call: ToolCall, schemas: Mapping[str, Node], text: str, tokens: Sequence[Token], held: bool
) -> tuple[list[View], list[Field]]:
    parts, fields = [], []
    if call.name_span and call.name:
        name = JsonValue(*call.name_span, call.name)
        fields.append(_one_of("name", name, call.name_span, list(schemas), tokens, held))
        parts.append(json_values.tinted_json(text, name, fields, tokens))
    if call.arguments and call.arguments.keys() == call.argument_spans.keys():
        members = [(key, _value(text, *call.argument_spans[key], value)) for key, value in call.arguments.items()]
        start, end = members[0][1].start, members[-1][1].end
        root = JsonValue(start, end, call.arguments, call.readable, list(members))
        own, enums = token_fields(tokens, root, constrained=held), enums_in(root, schemas.get(call.name, {}))
        for at, field in enumerate(own):
            value, listed = field.source, map(json.loads, enums.get(field.source, ()))
            options = [each for each in listed if isinstance(each, str)]
            if value.value in options and (inside := text.find(value.value, value.start, value.end)) >= 0:
                own[at] = _one_of(field.path, value, (inside, inside + len(value.value)), options, tokens, held)
        fields += own
        parts.append(json_values.tinted_json(text, root, own, tokens, brackets="{}"))
    elif call.arguments:  # they were escaped in a string, so they have no places
        written = _shortened(json.dumps(call.arguments, ensure_ascii=False, indent=2))
        parts.append(View(formats.as_text(written), visible(written)))
    return parts, fields


def _one_of(path: str, value: JsonValue, span: Span, options: list[str], tokens: Sequence[Token], held: bool) -> Field:
    """A name or an enum's text. The token after it, which also says what comes next, counts only if it picks it."""
    start, end = span
    end += any(each != value.value and each.startswith(value.value) for each in options)
    probability = span_probability(tokens, start, end, constrained=held)
    if math.isnan(probability):
        return Field(path, value, probability)
    shares: dict[str, float] = {}
    over, before = tokens_over(tokens, start, end), 0.0
    for at, token in enumerate(over):
        written, own = "".join(each.text for each in over[:at]), token.logprob or 0
        logprob = (token.constrained_logprob or 0) if held else own
        for top in token.top:
            begun = (written + top.text)[start - over[0].offset :]
            fitting = [each for each in options if begun and (each.startswith(begun) or begun.startswith(each))]
            if len(fitting) == 1 and fitting != [value.value] and not token.forced:
                shares[fitting[0]] = shares.get(fitting[0], 0) + math.exp(before + top.logprob + logprob - own)
        before += logprob
    rivals: Shares = {
        json.dumps(each, ensure_ascii=False): min(share, 1 - probability) for each, share in shares.items()
    }
    return Field(path, value, probability, ranked({json.dumps(value.value): probability, **rivals}) if rivals else {})


def _value(text: str, start: int, end: int, value: object) -> JsonValue:
    """With its members, if it is written as JSON."""
    read = read_json(text, start, end)
    return read if read and read.whole and read.end == end and read.value == value else JsonValue(start, end, value)


def _card(title: str, call: ToolCall, parts: list[View]) -> View:
    if call.problem:
        problem = block(f"<b style='color:{ORANGE}'>⚠</b> {escape(call.problem)}", f"{SMALL};margin:4px 0")
        parts = [*parts, View(problem, visible(f"Problem: {call.problem}"))]
    if not call.readable:
        parts = [*parts, View(formats.as_code(_shortened(call.text)), visible(_shortened(call.text)))]
    style = f"margin:10px 0 8px;padding:0 0 0 10px;border:0;border-left:3px solid {ORANGE if call.problem else BLUE}"
    body = block(title, QUIET) + "".join(part.html for part in parts)
    html = f"<blockquote style='{style};color:inherit'>{body}</blockquote>"
    return View(html, "\n".join([f"{title}:", *(part.text for part in parts)]))


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARS else f"{text[: _MOST_CHARS // 2]} … {text[-_MOST_CHARS // 2 :]}"
