"""Tools on a server that applies its own template, and sends calls that it has parsed.

As with a thought, the calls are written back into the reply's text, from which a `Generation` reads them.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nbkit.core.calls.usual_formats import CALL_TAGS
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import EngineError
from nbkit.core.json_reader import read_json
from nbkit.core.machine import size_text
from nbkit.core.tools import MODES, callable_tools
from nbkit.engines.servers.reading import MAX_BYTES, past_limit

DELTAS = [{"index?": int, "id?": str, "function?": {"name?": str, "arguments?": (str, dict)}}]
PROBE_WORDS = 200
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "word " * PROBE_WORDS,
        "parameters": {"type": "object", "properties": {}},
    },
}


def sent_tools(tools: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Without `return`, which is transformers' own, and which a strict server refuses."""
    functions = ({key: value for key, value in tool["function"].items() if key != "return"} for tool in tools)
    return [{"type": "function", "function": function} for function in functions]


def tool_fields(config: GenerationConfig) -> dict[str, Any]:
    if not config.tools:
        return {}
    choice = config.tool_choice
    named = {"type": "function", "function": {"name": choice}}
    return {"tools": sent_tools(config.tools), "tool_choice": choice if choice in MODES else named}


def require_choice_kept(config: GenerationConfig, names: list[str], finished: bool) -> None:
    """A server that ignores `tool_choice` still answers 200."""
    allowed = {tool["name"] for tool in callable_tools(config.tools, config.tool_choice)}
    other = config.tool_choice not in ("auto", "required") and finished and not allowed.issuperset(names)
    if other or (finished and not names and config.constraint == "tool_choice"):
        did = f"called {', '.join(dict.fromkeys(names))[:200]}" if names else "called no tool"
        raise EngineError(
            f"The server did not keep to tool_choice={config.tool_choice!r}: the model {did}. "
            "Leave out tool_choice, or use an in-process backend."
        )


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: str = ""


class CallWriter:
    """Turns the pieces of calls into text. A piece that comes before an earlier call is whole has to wait."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_index: dict[int, _Call] = {}
        self._closed = self._size = 0
        self._written: int | None = None
        """How much of the open call's arguments is in the text; `None` before its name is."""

    @property
    def names(self) -> list[str]:
        return [call.name for call in self._calls]

    def add(self, deltas: Iterable[Mapping[str, Any]]) -> list[str]:
        for delta in deltas:
            function = delta.get("function") or {}
            name, arguments = function.get("name") or "", function.get("arguments") or ""
            call = self._call_for(delta, name)
            call.name += "" if name == call.name else name  # some servers repeat it
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            call.arguments += text
            self._size += len(name) + len(text)
        if self._size > MAX_BYTES:
            raise past_limit("The server", f"an answer of over {size_text(MAX_BYTES)}")
        texts = []
        while self._closed + 1 < len(self._calls) and _is_whole(self._calls[self._closed].arguments):
            texts += self._close()
        is_begun = self._closed < len(self._calls) and self._calls[self._closed].arguments
        return texts + (self._more() if is_begun else [])

    def end(self, finished: bool) -> list[str]:
        """Unless the reply `finished`, a last call that is not whole stays open."""
        texts: list[str] = []
        while self._closed < len(self._calls):
            if not finished and self._closed + 1 == len(self._calls) and not _is_whole(self._calls[-1].arguments):
                return texts + self._more()
            texts += self._close()
        return texts

    def _call_for(self, delta: Mapping[str, Any], name: str) -> _Call:
        """Some servers give no index, or the same one to every call. Then a new id or name begins another."""
        index, id = delta.get("index") or 0, delta.get("id") or ""
        call = self._by_index.get(index)
        if call is None or (name and call.name and (id != call.id if id else _is_whole(call.arguments))):
            self._calls.append(call := _Call(id))
            self._by_index[index] = call
        return call

    def _more(self) -> list[str]:
        call, at = self._calls[self._closed], self._written
        head = "\n" * bool(self._closed) + _around(call.name)[0] if at is None else ""
        self._written = len(call.arguments)
        return [text for text in (head, call.arguments[at:]) if text]

    def _close(self) -> list[str]:
        call = self._calls[self._closed]
        call.arguments += "" if call.arguments.strip() else "{}"
        texts = [*self._more(), _around(call.name)[1]]
        self._closed, self._written = self._closed + 1, None
        return texts


def _around(name: str) -> tuple[str, str]:
    around = CALL_TAGS.around_json(json.dumps(name, ensure_ascii=False)[1:-1], "")
    assert around is not None
    return around


def _is_whole(arguments: str) -> bool:
    value = read_json(arguments) if arguments.rstrip().endswith("}") else None
    return value is not None and value.whole
