"""Reading arguments that stand between tags, where only the tool's schema tells `12` from `"12"`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nbkit.core.call_format import TYPES, CallFormat, marker_pattern, match, skip_space
from nbkit.core.calls.notations import JsonReader, MalformedError, Member, PythonReader, expected
from nbkit.core.schemas.reading import Node, types_of
from nbkit.core.schemas.validation import violation

_KEY = re.compile(r'[^\n<>"]{1,200}')
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)


def tagged_members(cursor: JsonReader, known: CallFormat, schema: Node) -> Iterator[Member]:
    text, seen = cursor.text, set[str]()
    while found := match(known.between + known.before_key if seen else known.before_key, text, cursor.at):
        if not (named := _KEY.match(text, found.end())):
            raise expected("an argument's name", text, found.end())
        assigns = {kind: match(each, text, named.end()) for kind, each in zip(TYPES, known.assigns, strict=True)}
        if not (assigned := next(filter(None, assigns.values()), None)):
            raise expected(known.assigns[0].strip(), text, named.end())
        if (key := named[0].strip()) in seen:
            raise MalformedError(f"it has {key} twice", named.end())
        seen.add(key)
        part = schema.get("properties", {}).get(key)
        kinds = types_of(schema, part) if isinstance(part, dict) else set(TYPES)
        if len(set(known.assigns)) > 1:
            kinds = {kind for kind, each in assigns.items() if each}
        start, end, cursor.at = _extent(text, assigned.end(), known, kinds)
        yield Member(key, _value(text[start:end], kinds, schema, part), (start, end))


def _extent(text: str, at: int, known: CallFormat, kinds: set[str]) -> tuple[int, int, int]:
    """A value's start and end, without the template's own white space; and the end of the marker after it."""
    assign, after = known.assigns[0], known.after_value
    padding = assign[len(assign.rstrip()) :], after[: len(after) - len(after.lstrip())]
    start = at + len(padding[0]) * text.startswith(padding[0], at)
    if "string" not in kinds:  # its own strings may hold the marker
        with suppress(MalformedError):
            (reader := PythonReader(text, start)).value()
            if closed := match(after, text, reader.at):
                return skip_space(text, start), reader.at, closed.end()
    end = text.find(after.strip(), start)
    if end < 0 or marker_pattern(known.before_key).search(text, start, end):
        raise MalformedError(f"an argument has no {after.strip()}", start)
    return start, end - len(padding[1]) * text.endswith(padding[1], start, end), end + len(after.strip())


def _value(written: str, kinds: set[str], schema: Node, part: Any) -> Any:
    string = escaped[1] if (escaped := _CDATA.fullmatch(written)) else written
    if kinds == {"string"}:
        return string
    try:
        value = (reader := PythonReader(written)).value()
    except MalformedError:
        return string
    is_other = not (written[reader.at :].strip() or isinstance(value, str))
    misfits = "string" in kinds and isinstance(part, dict) and is_other and violation(value, schema, part)
    return value if is_other and not misfits else string
