"""Reading the tool calls in a reply. One that is broken keeps its text, and says what is wrong."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nbkit.core.call_format import ID, NAME, CallFormat, marker_pattern, marker_units, match, skip_space
from nbkit.core.calls.notations import JsonReader, MalformedError, Member, PythonReader, QuotedReader, expected
from nbkit.core.calls.tagged_arguments import tagged_members
from nbkit.core.calls.tool_call import ID_CHARS, ToolCall, Tools, misfit, new_id, parameters_of
from nbkit.core.filled import Span
from nbkit.core.thinking import TAG, ReplyFormat, without_ending
from nbkit.core.tokens import StopReason

_ARGUMENTS_KEYS = ("arguments", "parameters")
_CUT_OFF = {
    StopReason.LENGTH: "The call was cut off. Raise max_tokens.",
    StopReason.CONTEXT: "The call was cut off. Load the model with a larger n_ctx.",
    StopReason.STOP_SEQUENCE: "The call was cut off by stop.",
}


class Reply(NamedTuple):
    """What follows any thought: the calls, and the slices of text that are outside them and their markers."""

    calls: list[ToolCall]
    prose: list[slice]


def read_reply(
    text: str, known: ReplyFormat, tools: Tools, ended: StopReason | None, *, held: bool = False, salt: str = ""
) -> Reply:
    """`held` says that the answer can only be a call. `salt` keeps ids apart from those of other turns."""
    if (answer := known.split(text).answer) is None or known.calls is None:
        return Reply([], [answer] if answer else [])
    reader, calls, prose = _CallReader(text, known.calls, tools, ended), list[ToolCall](), []
    said = at = answer.start
    while at < len(text) and (start := at if held and not calls else known.calls.find(text, at)) is not None:
        group, at = reader.group(start, held)
        if not group:
            break
        calls += group
        prose.append(without_ending(known, text, said, start))
        said = at
    prose.append(slice(said, max(said, answer.stop)))
    return Reply(_with_ids(calls, salt), [each for each in prose if text[each].strip()] if calls else [answer])


def note_on_stray_call(answer: str, tools: Tools) -> str | None:
    """For an answer in which no call was read. Models leave out a call's markers, or use another family's."""
    names = "|".join(re.escape(tool["function"]["name"]) for tool in tools)
    found = re.search(rf"""["']name["']\s*:\s*["']({names})["']|<function=({names})>|\A\s*\[?({names})\(""", answer)
    return found and (
        f"The answer seems to call {''.join(found.groups(''))}, but not in this model's format, so tool_calls is "
        'empty. Pass tool_choice="required" (--tool-choice required) to hold it to that format.'
    )


def _with_ids(calls: list[ToolCall], salt: str) -> list[ToolCall]:
    """A model's own id is kept if every template would take it, and no earlier call has it."""
    named: dict[str, ToolCall] = {}
    for call in calls:
        is_usable = len(call.id) == ID_CHARS and call.id.isalnum() and call.id not in named
        id = call.id if is_usable else new_id(salt, call.span, call.text)
        named[id] = replace(call, id=id)
    return list(named.values())


@dataclass
class _Draft:
    """What has been read of a call so far."""

    name: str = ""
    id: str = ""
    readable: bool = False
    name_span: Span | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    argument_spans: dict[str, Span] = field(default_factory=dict)

    def add(self, members: Iterable[Member]) -> None:
        for key, value, span in members:
            self.arguments[key], self.argument_spans[key] = value, span

    def add_encoded(self, text: str) -> None:
        """From JSON in a string, as OpenAI's API has it."""
        for key, value, _ in (reader := JsonReader(text)).members():
            self.arguments[key] = value
        if text[reader.at :].strip():
            raise expected("nothing after the arguments", text, reader.at)


class _CallReader:
    def __init__(self, text: str, known: CallFormat, tools: Tools, ended: StopReason | None) -> None:
        self._text, self._known, self._ended = text, known, ended
        self._schemas = parameters_of(tools)

    def group(self, start: int, held: bool) -> tuple[list[ToolCall], int]:
        """The calls that begin at `start`, and where their last marker ends. There are none if it is only JSON."""
        text, known = self._text, self._known
        opened = match(known.opening, text, start)
        calls = [self._call(opened.end() if opened else start, is_opened=bool(opened))]
        is_bare = known.style == "object" and text.startswith("{", start)
        if is_bare and not (held or self._is_meant(calls[0])):
            return [], start
        while (following := self._next_in_group(_end(calls[-1]))) is not None:
            calls.append(self._call(following))
            if not calls[-1].text:
                break
        end = self._past(known.closing + known.ending, _end(calls[-1]))
        if not calls[0].name:  # its markers may be all that there is
            calls[0] = replace(calls[0], text=text[start : _end(calls[0])], span=(start, _end(calls[0])))
        return calls, max(end, start + 1)

    def _is_meant(self, call: ToolCall) -> bool:
        keys = (f'"{key}"' for key in (self._known.arguments_key, *_ARGUMENTS_KEYS))
        return call.name in self._schemas or (bool(call.name) and any(key in call.text for key in keys))

    def _next_in_group(self, at: int) -> int | None:
        text, known = self._text, self._known
        for separator in (known.separator, ";", ",") if known.style == "object" else (known.separator,):
            if found := match(separator, text, at):
                start = skip_space(text, found.end())
                begun = any(self._begins(head, start) for head in known.heads)
                if begun or (separator.strip() and start == len(text) and self._ended != StopReason.EOS):
                    return start
        return None

    def _begins(self, head: str, at: int) -> bool:
        """Whether a call with this head begins here, be it only as far as its name or the end of the text."""
        first = head.partition(NAME)[0] if head.strip() else "{"
        if not first.strip():
            return match(head, self._text, at) is not None
        rest = "".join(self._text[at : at + 400].split())
        return bool(match(first, self._text, at) or (rest and "".join(first.split()).startswith(rest)))

    def _call(self, start: int, *, is_opened: bool = True) -> ToolCall:
        text, known, draft = self._text, self._known, _Draft()
        start = skip_space(text, start)
        try:
            if not is_opened:
                raise expected(known.opening.strip(), text, start)
            end = self._body(self._head(start, draft), draft)
            if not (closed := match(known.tail, text, end)):
                raise expected(known.tail.strip(), text, end)
            end, problem = closed.end(), misfit(draft.name, draft.arguments, self._schemas)
            draft.readable = True
        except MalformedError as error:
            end, is_closed = self._end_of_broken(start, error.at)
            if is_closed or self._ended == StopReason.EOS:
                problem = f"The call is malformed: {error}."
            else:
                problem = _CUT_OFF.get(self._ended or StopReason.USER, "The call was cut off.")
        return ToolCall(**vars(draft), text=text[start:end], span=(start, end), problem=problem)

    def _head(self, at: int, draft: _Draft) -> int:
        text, heads = self._text, self._known.heads
        whole = [found for head in heads if (found := match(head, text, at))]
        found = max(whole, key=lambda each: bool(each[0]), default=None)
        begun = (match(head.partition(NAME)[0] + NAME, text, at) for head in heads if NAME in head)
        if named := found or next(filter(None, begun), None):
            draft.id = named.groupdict().get("id") or ""
            groups = [group for group in range(1, named.re.groups + 1) if group != named.re.groupindex.get("id")]
            if groups and (named.end(groups[0]) < len(text) or self._ended == StopReason.EOS):  # or it may go on
                draft.name, draft.name_span = named[groups[0]], named.span(groups[0])
            if any(named[group] != named[groups[0]] for group in groups):
                raise MalformedError("it names two tools", named.end())
        if not found:
            raise expected(" ".join(heads[0].replace(NAME, "NAME").replace(ID, "ID").split()), text, at)
        return found.end()

    def _body(self, at: int, draft: _Draft) -> int:
        text, known = self._text, self._known
        cursor = JsonReader(text, at)
        if known.style == "object":
            self._object(cursor, draft)
        elif known.style == "tags":
            draft.add(tagged_members(cursor, known, self._schemas.get(draft.name, {})))
        elif known.style == "quoted":
            draft.add((cursor := QuotedReader(text, at, known.quote)).members())
        elif known.style == "python":
            draft.add((cursor := PythonReader(text, at)).members("(=)"))
        else:
            draft.add(cursor.members())
        return cursor.at

    def _object(self, cursor: JsonReader, draft: _Draft) -> None:
        known, stray = self._known, None
        for key in cursor.keys():  # noqa: SIM118
            start, has_arguments = cursor.at, key in (known.arguments_key, *_ARGUMENTS_KEYS)
            if has_arguments and not cursor.text.startswith('"', start):
                draft.add(cursor.members())
            elif isinstance(value := cursor.value(), str) and key == known.name_key:
                draft.name, draft.name_span = value, (start + 1, cursor.at - 1)
            elif has_arguments:
                try:
                    draft.add_encoded(value)
                except MalformedError as error:
                    raise MalformedError(f"in its {key}, {error}", cursor.at) from None
            elif key in ("id", "type") or f'"{key}"' in known.before_arguments:
                draft.id = value if key == "id" and isinstance(value, str) else draft.id
            else:
                stray = key
        if not draft.name:
            raise MalformedError(f'it has no "{known.name_key}"', cursor.at)
        if stray is not None:
            raise MalformedError(f'it has "{stray[:80]}" outside "{known.arguments_key}"', cursor.at)

    def _end_of_broken(self, start: int, fault: int) -> tuple[int, bool]:
        """Where a broken call ends, and whether a marker shows that, rather than the end of the text."""
        text, known, fault = self._text, self._known, max(fault, start + 1)
        ends = []
        for marker, is_own in ((known.tail, True), (known.closing, False)):
            tags = TAG.findall(marker)
            if tags and (found := marker_pattern(marker).search(text, fault) or _last_tag(tags, text, fault)):
                ends.append(found.end() if is_own else found.start())
        for marker in (*known.starts, *(head.partition(NAME)[0] for head in known.heads)):
            if TAG.search(marker) and (found := marker_pattern(marker).search(text, fault)):
                ends.append(found.start())
        return min(ends, default=len(text)), bool(ends)

    def _past(self, marker: str, at: int) -> int:
        """Past as much of a marker as is there, since the token that ends a reply is not in its text."""
        for unit in marker_units(marker):
            if found := match(unit, self._text, at):
                at = found.end()
        return at


def _last_tag(tags: list[str], text: str, at: int) -> Any:
    return marker_pattern(tags[-1]).search(text, at) if len(tags) <= 2 else None


def _end(call: ToolCall) -> int:
    return call.span[1] if call.span else 0
