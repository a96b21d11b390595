"""A conversation that cells carry on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from nbkit.core.errors import InputError
from nbkit.core.messages import Content, Message, open_calls, tool_result
from nbkit.core.tokens import StopReason
from nbkit.results.generation import Generation


class Chat(list[Message]):
    """A conversation: a list of `{"role": ..., "content": ...}` messages, to read, edit or pass to `generate`.

    `%%generate --chat NAME` makes one and adds to it. It remembers which cell made which turn, so running a cell
    again goes back to before that cell's turn.

    Args:
        messages: The messages to begin with.

    Examples:
        >>> chat = nbkit.Chat([{"role": "user", "content": "Hi"}])
        >>> chat.append(llm.generate(chat, max_tokens=3).message)
        >>> [message["role"] for message in chat]
        ['user', 'assistant']
    """

    _systems: Mapping[str, tuple[str, list[Message]]] = MappingProxyType({})
    """For each cell that set the system message, oldest first: its text, and the message that it replaced, if any."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        super().__init__(messages)
        self._questions: dict[str, Message] = {}

    def add_result(self, value: Any) -> None:
        """Answer the first tool call of the last turn that has no result yet.

        Args:
            value: What the tool returned: text, anything that JSON can hold, a DataFrame, or the exception it raised.

        Examples:
            >>> call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "now", "arguments": {}}}
            >>> chat = nbkit.Chat([{"role": "assistant", "content": "", "tool_calls": [call]}])
            >>> chat.add_result("12:00")
            >>> chat[-1]
            {'role': 'tool', 'tool_call_id': 'a1b2c3d4e', 'name': 'now', 'content': '12:00'}
        """
        self.append(_result(_waiting(self)[0], value))

    def _turn(self, cell: str, content: Content, system: str | None, is_result: bool) -> Turn:
        earlier = self._before(cell)
        if system is not None:
            earlier = _with_system(earlier, [{"role": "system", "content": system}])
        question = _last_result(earlier) if is_result else {"role": "user"}
        asked = [*earlier, {**question, "content": content}]
        return Turn(asked, partial(self._answer, cell, asked, system))

    def _answer(self, cell: str, asked: list[Message], system: str | None, generation: Generation) -> int | None:
        if not (generation.answer.strip() or generation.tool_calls) or generation.stop_reason == StopReason.ERROR:
            return None
        later, asking = self[self._index(cell) + 1 :], set(map(id, self._questions.values()))
        dropped = sum(each.get("role") == "user" or id(each) in asking for each in later)
        replaced = _system(self._before(cell))
        self[:] = [*asked, generation.message]
        kept = set(map(id, self))
        questions = {other: question for other, question in self._questions.items() if id(question) in kept}
        systems = {other: change for other, change in self._systems.items() if other in questions}
        self._questions = {**questions, cell: asked[-1]}
        self._systems = systems if system is None else {**systems, cell: (system, replaced)}
        return dropped

    def _index(self, cell: str) -> int:
        """Where that cell's question is; at the end, if it has none or Python has removed it."""
        return next((index for index, each in enumerate(self) if each is self._questions.get(cell)), len(self))

    def _before(self, cell: str) -> list[Message]:
        """The messages without that cell's turn and the later ones, or the system messages that those set."""
        earlier = self[: (start := self._index(cell))]
        for other, (text, replaced) in reversed(list(self._systems.items())):
            if start <= self._index(other) < len(self) and _system(earlier) == [{"role": "system", "content": text}]:
                earlier = _with_system(earlier, replaced)
        return earlier


class Turn(NamedTuple):
    asked: list[Message]
    answer: Callable[[Generation], int | None]
    """Makes this the chat's last turn. Returns how many later ones that dropped, or `None` if it is no answer."""


def begin_turn(chat: Chat, cell: str, content: Content, system: str | None, *, is_result: bool = False) -> Turn:
    """A cell's question or tool result, after the turns before that cell's. The chat changes only on an answer."""
    return chat._turn(cell, content, system, is_result)  # noqa: SLF001


def result_hints(chat: Chat, name: str) -> list[str]:
    """How to go on, if the last turn called tools."""
    if not (count := len(open_calls(chat))):
        return []
    cell = f"the body of %%generate --chat {name} --tool-result, with the same --tools"
    if count == 1:
        return [f"Nothing was run. To go on, put the call's result in {cell}."]
    return [
        f"Nothing was run. To go on, give {name}.add_result() each call's result but the last, and put that in {cell}."
    ]


def _waiting(messages: list[Message]) -> list[Message]:
    if not (calls := open_calls(messages)):
        raise InputError("No tool call is waiting for a result. Generate with tools first, until the model calls one.")
    return calls


def _last_result(messages: list[Message]) -> Message:
    first, *others = _waiting(messages)
    if others:
        raise InputError(
            f"{len(others) + 1} tool calls are waiting, and a cell holds one result. "
            "Give the chat's add_result() each result but the last, in the order of the calls."
        )
    return _result(first, "")


def _result(call: Message, value: Any) -> Message:
    return tool_result(call.get("id"), call.get("function", call).get("name", "the tool"), value)


def _system(messages: list[Message]) -> list[Message]:
    return [each for each in messages[:1] if each.get("role") == "system"]


def _with_system(messages: list[Message], system: list[Message]) -> list[Message]:
    return [*system, *messages[len(_system(messages)) :]]
