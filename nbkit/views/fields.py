"""An answer that is JSON: its tinted values, and folded under them its tokens."""

from __future__ import annotations

import math
from dataclasses import replace

from nbkit.core.json_reader import JsonValue, read_json
from nbkit.results.fields import Field, span_probability, token_fields
from nbkit.results.generation import Generation, fields_of, reply_format, thought_length
from nbkit.views import formats, heatmap, json_values, markup
from nbkit.views.markup import View, counted, visible
from nbkit.views.scales import Scale

_RAW = "The figures are the raw probabilities of each value's tokens."
_MOST_TOKENS = 2000
_MOST_ROWS = 100


def json_view(generation: Generation, scale: Scale) -> View | None:
    """`None` if the answer has no whole JSON value, or no probabilities to tint it by."""
    text, answer = generation.text, reply_format(generation).split(generation.text).answer
    under_schema = fields_of(generation)
    root = under_schema.root if under_schema else answer and _json_in(text, answer)
    if not (root and answer) or all(token.logprob is None for token in generation.tokens):
        return None
    if under_schema:
        fields, notes = _with_raw(generation, under_schema.all())
    else:
        fields, notes = token_fields(generation.tokens, root, constrained=False), [_RAW]
    if not fields:
        return None
    rest = text[root.end : answer.stop].rstrip() if under_schema else ""
    values = json_values.tinted_json(text, root, fields, generation.tokens, rest)
    tokens = generation.tokens[thought_length(generation) :]
    parts = [heatmap.stylesheet(), values.html, json_values.legend(fields)]
    parts += [markup.block(markup.escape(note), f"{markup.QUIET};margin-top:6px") for note in notes]
    if len(tokens) <= _MOST_TOKENS:
        tinted = heatmap.tinted(tokens, scale) + heatmap.legend(tokens, scale)
        parts.append(
            markup.styled(markup.fold(f"As written, {counted(len(tokens), 'token')}", tinted, "margin-top:4px"))
        )
    table = _table(generation, fields) if under_schema else ""
    return View("".join(parts), "\n\n".join(filter(None, [text, table, *(notes if table else ())])))


def _table(generation: Generation, fields: list[Field]) -> str:
    rows = [(field.path, json_values.beside(field, generation.tokens)) for field in fields[:_MOST_ROWS]]
    return markup.aligned([[visible(path).replace("\n", "↵"), *figures, ""][:3] for path, figures in rows if figures])


def _json_in(text: str, answer: slice) -> JsonValue | None:
    """All of an answer, or of its one code block, if that is JSON."""
    code = formats.code_in(text[answer]).strip()
    start = text.find(code, answer.start)
    root = read_json(text, start, start + len(code)) if start >= 0 else None
    return root if root and root.whole and root.end == start + len(code) else None


def _with_raw(generation: Generation, fields: list[Field]) -> tuple[list[Field], list[str]]:
    """Where a value's own probability is not known, its tokens' raw one still says where to look."""

    def raw(field: Field) -> Field:
        start, end = field.source.start, field.source.end
        return replace(field, probability=span_probability(generation.tokens, start, end, constrained=False))

    unknown = dict.fromkeys(field.note for field in fields if math.isnan(field.probability))
    notes = [" ".join(["A dotted value has only its tokens' raw probability.", *unknown])] if unknown else []
    return [raw(field) if field.note else field for field in fields], notes
