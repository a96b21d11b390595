"""Learning how a model writes tool calls from its chat template, by rendering test calls and comparing them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nbkit.core.call_format import ANY, ID, NAME, PLACEHOLDER, CallFormat, marker_pattern, match
from nbkit.core.calls.habits import with_habits
from nbkit.core.calls.reading import read_reply
from nbkit.core.messages import Message
from nbkit.core.templates.probing import Reasoning, Trial
from nbkit.core.thinking import TAG, ReplyFormat, units
from nbkit.core.tokens import StopReason

_QUESTION, _ANSWER, _RESULT, _DESCRIPTION = "nbkit-question", "nbkit-answer", "nbkit-result", "nbkit-description"
_TOOL, _IDS, _KEY, _OTHER_KEY, _VALUE = "nbkit_tool", ("nbkitid0a", "nbkitid0b"), "nbkit_b", "nbkit_a", "nbkit-value"
_ONE: dict[str, Any] = {_KEY: _VALUE}
_OF_EACH_TYPE: tuple[Any, ...] = (_VALUE, 12345, True, None, [], {})
_HARD: dict[str, Any] = {
    "text": "12",
    "lines": " a\n<b> é",
    "number": -1.5,
    "flag": False,
    "items": ["x", 2, {"y": True}],
}
_TYPES = {"text": "string", "lines": "string", "number": "number", "flag": "boolean", "items": "array"}
_PROPERTIES = {key: {"type": kind, "description": key} for key, kind in {**_TYPES, _KEY: "string"}.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TRIAL_TOOLS = [
    {"type": "function", "function": {"name": _TOOL, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
]
_USER_TURN = [{"role": "user", "content": _QUESTION}]
_MAX_ENDING_UNITS = 8


class _UnknownError(Exception):
    """The template writes calls in no style that nbkit reads."""


def shows_tools(trial: Trial) -> bool:
    return _TOOL in trial(_USER_TURN, True, {"tools": TRIAL_TOOLS})


def drops_calls(trial: Trial) -> bool:
    """Whether it takes a conversation with a call and its result, but leaves either out."""
    text = trial(answered_call(), True, {"tools": TRIAL_TOOLS})
    return bool(text) and not (_VALUE in text and _RESULT in text)


def calling(*arguments: Any) -> list[Message]:
    """A test conversation that ends in a call for each of these."""
    functions = ({"name": _TOOL, "arguments": each} for each in arguments)
    calls = [{"id": id, "type": "function", "function": each} for id, each in zip(_IDS, functions, strict=False)]
    return [*_USER_TURN, {"role": "assistant", "content": None, "tool_calls": calls}]


def answered_call() -> list[Message]:
    return [*calling(_ONE), {"role": "tool", "tool_call_id": _IDS[0], "name": _TOOL, "content": _RESULT}]


def probe_calls(trial: Trial, reasoning: Reasoning, knows: Callable[[str], bool]) -> CallFormat | None:
    """A format counts only if it reads back what the template writes. `knows` says whether a model has a tag."""

    def turn(messages: list[Message]) -> str:
        return trial(messages, False, {**(reasoning.off or {}), "tools": TRIAL_TOOLS}).partition(_QUESTION)[2]

    try:
        probe = _Probe(turn, reasoning.possible or reasoning.format)
        found = with_habits(probe.format(), knows)
    except (_UnknownError, ValueError):
        return None
    return found if probe.reads_back(found) else None


class _Probe:
    def __init__(self, turn: Callable[[list[Message]], str], thinking: ReplyFormat) -> None:
        self._turn, self._thinking = turn, thinking
        self._plain = turn([*_USER_TURN, {"role": "assistant", "content": _ANSWER}])
        before, self._after = _split(self._plain, _ANSWER)
        self._header = _common_start(before, turn(calling(_ONE)).partition(_TOOL)[0])
        self._replaces = before[len(self._header) :]

    def format(self) -> CallFormat:
        found, before, after = self._body()
        body = self._marked(_ONE).removeprefix(before).removesuffix(after)
        between = _split(self._marked(_ONE, _ONE), body, body)[1] if self._writes_several() else None
        ending = _common_end(after, self._after)
        after, stops = after.removesuffix(ending), []
        if not ending.strip():
            last = "".join(units(after.rstrip())[-1:])
            own = self._after.strip() and TAG.fullmatch(last)
            stops = [last] if own else units(self._before_result().strip())[:1]
            after = after.rstrip().removesuffix(last) if own else after
        found = replace(
            _around(found, before, between, after),
            ending="".join(units(ending.rstrip())[:_MAX_ENDING_UNITS]),
            stops=tuple(filter(TAG.fullmatch, stops)),
        )
        found = _as_object(self._placed(found))
        return replace(found, starts=tuple(dict.fromkeys(self._start(found, head) for head in found.heads)))

    def reads_back(self, found: CallFormat) -> bool:
        known = replace(self._thinking, calls=found, begins="answer")
        several = [[_ONE, _HARD]] if self._writes_several() else []
        for given in [[_HARD], [dict[str, Any]()], *several]:
            text = self._written(*given).partition(found.stops[0] if found.stops else _RESULT)[0]
            calls, _ = read_reply(text, known, TRIAL_TOOLS, StopReason.EOS)
            if [(call.name, call.arguments, call.problem) for call in calls] != [(_TOOL, each, None) for each in given]:
                return False
        return found.find(self._replaces + _ANSWER + self._after) is None

    def _written(self, *arguments: dict[str, Any]) -> str:
        """The turn from where its calls begin, without any empty thought."""
        text, thinking = self._turn(calling(*arguments)).removeprefix(self._header), self._thinking
        for marker in (thinking.opening + thinking.closing, thinking.closing):
            if marker.strip() and (found := match(marker, text, 0)):
                return text[found.end() :].removeprefix(thinking.gap)
        return text

    def _marked(self, *arguments: dict[str, Any]) -> str:
        return re.sub("|".join(_IDS), ID, self._written(*arguments).replace(_TOOL, NAME))

    def _writes_several(self) -> bool:
        return self._written(_ONE, _ONE).count(_VALUE) == 2

    def _before_result(self) -> str:
        """What the template writes between a call's turn and its result."""
        called, answered = self._turn(calling(_ONE)), self._turn(answered_call())
        return answered[len(called) :] if answered.startswith(called) else ""

    def _body(self) -> tuple[CallFormat, str, str]:
        """The style of the arguments, and the text on each side of them."""
        text = self._marked(_ONE)
        if as_json := marker_pattern(json.dumps(_ONE)).search(text):
            return CallFormat(style="json"), text[: as_json.start()], text[as_json.end() :]
        before, assign, after = _split(text, _KEY, _VALUE)
        both = self._marked({_KEY: _VALUE, _OTHER_KEY: _VALUE})
        sorts = both.find(_OTHER_KEY) < both.find(_KEY)
        if before.endswith("(") and assign in ("='", '="'):
            return CallFormat(style="python", sorts_keys=sorts), before[:-1], after[2:]
        if before.endswith("{") and assign[:1] == ":" and after.startswith(f"{assign[1:]}}}"):
            return CallFormat(style="quoted", quote=assign[1:], sorts_keys=sorts), before[:-1], after[len(assign) :]
        middle = both.partition(_VALUE)[2].partition(_KEY if sorts else _OTHER_KEY)[0]
        before_key = _common_end(before, middle)
        after_value = _common_start(middle.removesuffix(before_key), after)
        if not (before_key.strip() and after_value.strip()):
            raise _UnknownError
        found = CallFormat(
            style="tags",
            before_key=before_key,
            assigns=tuple(self._assign(value, assign, after_value) for value in _OF_EACH_TYPE),
            after_value=after_value,
            between=middle.removesuffix(before_key).removeprefix(after_value),
            sorts_keys=sorts,
        )
        return found, before.removesuffix(before_key), after.removeprefix(after_value)

    def _assign(self, value: Any, usual: str, after_value: str) -> str:
        """Some templates name a value's type."""
        written = self._marked({_KEY: value}).partition(_KEY)[2].partition(after_value)[0]
        spellings = (each for each in (json.dumps(value), str(value)) if written.endswith(each))
        return next((written.removesuffix(each) for each in spellings), usual)

    def _placed(self, found: CallFormat) -> CallFormat:
        """Calls are part of the answer, unless they take the place of its marker."""
        closing, replaces = (self._thinking.closing + self._thinking.gap).rstrip(), self._replaces.strip()
        after_thought = closing.removesuffix(replaces)
        is_apart = TAG.search(replaces) and (not closing or (closing.endswith(replaces) and TAG.search(after_thought)))
        return replace(found, replaces=replaces, after_thought=after_thought) if is_apart else found

    def _start(self, found: CallFormat, head: str) -> str:
        """The first tag; or as much more as tells a call from the markers of any other reply."""
        whole = (found.opening + head).strip() or "{"
        thinking, fixed = self._thinking, _units(PLACEHOLDER.split(whole)[0])
        others = self._plain + thinking.opening + thinking.closing + thinking.lead
        counts = range(1, len(fixed) + 1) if fixed and TAG.fullmatch(fixed[0]) else [len(fixed)]
        starts = ("".join(fixed[:count]).strip() for count in counts)
        return next((start for start in starts if start not in others), whole)


def _around(found: CallFormat, before: str, between: str | None, after: str) -> CallFormat:
    """What two calls have between them shows which markers are each call's own."""
    if NAME not in before:
        raise _UnknownError
    if between is None:
        return replace(found, heads=(before,), tail=after)
    general = _without_counts(before)
    head = _common_end(general, _without_counts(between))
    opening = "".join(_units(before)[: len(_units(general)) - len(_units(head))])
    between = _without_counts(between).removesuffix(head)
    tail = _common_start(after, between)
    if NAME not in head:
        raise _UnknownError
    heads = tuple(dict.fromkeys([before.removeprefix(opening), head]))
    separator, closing = between.removeprefix(tail), after.removeprefix(tail)
    return replace(found, opening=opening, heads=heads, tail=tail, separator=separator, closing=closing)


def _as_object(found: CallFormat) -> CallFormat:
    """Where the name and the arguments are members of one JSON object, a model may write them in any order."""
    head, start = found.heads[0], found.heads[0].replace(NAME, "").rfind("{")
    if found.style == "json" and head.count(NAME) == 1 and start >= 0 and "}" in (tail := found.tail.replace(ID, "")):
        rest, _, tail = tail.partition("}")
        with suppress(ValueError):
            keys = {str(value): key for key, value in json.loads(f"{head[start:]}null{rest}}}").items()}
            if NAME in keys:
                inner = {"before_arguments": head[start:], "name_key": keys[NAME], "arguments_key": keys["None"]}
                return replace(found, style="object", heads=(head[:start],), tail=tail, **inner)
    return found


def _split(text: str, *marks: str) -> list[str]:
    """The texts around these marks, which must follow in this order."""
    pieces = []
    for mark in marks:
        piece, found, text = text.partition(mark)
        if not found:
            raise _UnknownError
        pieces.append(piece)
    return [*pieces, text]


def _without_counts(text: str) -> str:
    return "".join(ANY if unit.isdigit() else unit for unit in _units(text))


def _units(text: str) -> list[str]:
    pieces = PLACEHOLDER.split(text)
    return [unit for at, piece in enumerate(pieces) for unit in ([piece] if at % 2 else units(piece))]


def _common_start(one: str, other: str) -> str:
    return "".join(os.path.commonprefix([_units(one), _units(other)]))  # noqa: RUF071


def _common_end(one: str, other: str) -> str:
    return "".join(os.path.commonprefix([_units(one)[::-1], _units(other)[::-1]])[::-1])  # noqa: RUF071
