"""Tool calls on Ollama, which takes them out of the text and drops those that it cannot read.

Their tokens still come, with the logprobs. In a format that nbkit knows, those are the reply's text, so the call has
its probabilities and a broken one is seen. In any other, Ollama's reading of the call is written in their place.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbkit.core.call_format import CallFormat
from nbkit.core.calls.reading import read_reply
from nbkit.core.calls.tool_call import Tools
from nbkit.core.calls.usual_formats import USUAL_FORMATS
from nbkit.core.thinking import ReplyFormat
from nbkit.decoding.detokenizer import Step
from nbkit.engines.backend import Report
from nbkit.engines.servers.parsed_calls import CallWriter
from nbkit.engines.servers.replies import Reply, text_in

# Ollama has split off any thought, so a call takes the place of no other marker.
_FORMATS = [replace(each, replaces="", after_thought="") for each in USUAL_FORMATS]
_NAMED_WITHIN = 60  # tokens
_NOT_ASCII = re.compile(r"[^\0-\x7f]+")


class OllamaCalls:
    """Takes the place of `Reply.add` in a reply that may have calls."""

    def __init__(self, reply: Reply, tools: Tools) -> None:
        self._reply, self._tools = reply, tools
        self._writer = CallWriter()
        self._held: list[Step] = []
        self._is_raw = False
        """The tokens are the text, from a call's start to the end of the reply."""

    def add(
        self, text: str, steps: list[Step], thinking: str, calls: Sequence[Mapping[str, Any]]
    ) -> Iterator[Step | Report]:
        self._held += steps
        if (text or thinking) and not self._is_raw:
            yield from self._prose(text, thinking)
        if not self._is_raw and self._held and (calls or len(self._held) < _NAMED_WITHIN):
            yield from self._begin(self._format_naming_a_tool())
        if self._is_raw:
            parsed = json.dumps([call["function"].get("arguments") for call in calls], ensure_ascii=False) + text
            if calls or text or text_in(self._held).isascii():  # anything else may need mending
                self._held = _mended(self._held, parsed)
                yield from self._raw()
        elif calls:
            self._held = []
            whole = (
                {"index": len(self._writer.names) + at, "function": each["function"]} for at, each in enumerate(calls)
            )
            yield from self._reply.add_calls([*self._writer.add(list(whole)), *self._writer.end(finished=True)], [])

    def end(self) -> Iterator[Step | Report]:
        """What is still held is a call that Ollama could not read, or else only markers."""
        raw = text_in(self._held)
        if not (self._is_raw or self._writer.names):
            yield from self._begin(next((each for each in _FORMATS if each.find(raw) is not None), None))
        if self._is_raw or "{" in raw:
            yield from self._raw()
        yield from self._reply.add("", self._held)

    def _format_naming_a_tool(self) -> CallFormat | None:
        raw, names = text_in(self._held), {tool["function"]["name"] for tool in self._tools}
        for known in _FORMATS if any(name in raw for name in names) and not self._writer.names else ():
            calls, _ = read_reply(raw, ReplyFormat(calls=known, begins="answer"), self._tools, None)
            if calls and calls[0].name in names:
                return known
        return None

    def _begin(self, known: CallFormat | None) -> Iterator[Step | Report]:
        """Tokens before the call are markers, such as those that end a thought, and get no text."""
        if known:
            start, self._is_raw = known.find(text_in(self._held)) or 0, True
            count = sum(len(text_in(self._held[:end])) <= start for end in range(1, len(self._held) + 1))
            yield from self._reply.add("", self._held[:count])
            del self._held[:count]
            yield self._reply.with_calls(known)

    def _raw(self) -> Iterator[Step | Report]:
        steps, self._held = self._held, []
        yield from self._reply.add(text_in(steps), steps)

    def _prose(self, text: str, thinking: str) -> Iterator[Step | Report]:
        """The last token may run on into a call's marker."""
        steps, self._held = self._held, []
        raw = text_in(steps)
        rest = raw[len(text) :].encode() if text and not thinking and raw.startswith(text) else b""
        if rest and steps[-1].piece.endswith(rest):
            steps[-1], self._held = replace(steps[-1], piece=steps[-1].piece.removesuffix(rest)), [Step(piece=rest)]
        yield from self._reply.add(text, steps, thinking)


def _mended(steps: list[Step], parsed: str) -> list[Step]:
    """Ollama sends U+FFFD for a token that is a part of a character. Its parsed call has the characters themselves."""
    texts = [step.piece.decode(errors="replace") for step in steps]
    raw, true = "".join(texts), _NOT_ASCII.findall(parsed)
    runs = list(_NOT_ASCII.finditer(raw))
    if "\ufffd" not in raw or len(runs) != len(true):
        return steps
    characters = list(raw)
    for run, right in zip(runs, true, strict=True):
        if "\ufffd" in run[0]:
            characters[run.start() : run.end()] = [""] * (len(run[0]) - 1) + [right]
    given = iter(characters)
    return [
        replace(step, piece="".join(next(given) for _ in text).encode())
        for step, text in zip(steps, texts, strict=True)
    ]
