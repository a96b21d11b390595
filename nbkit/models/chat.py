"""A conversation that cells carry on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from nbkit.core.messages import Content, Message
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
        >>> chat.append({"role": "assistant", "content": llm.generate(chat, max_tokens=3).answer})
        >>> [message["role"] for message in chat]
        ['user', 'assistant']
    """

    _systems: Mapping[str, tuple[str, list[Message]]] = MappingProxyType({})
    """For each cell that set the system message, oldest first: its text, and the message that it replaced, if any."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        super().__init__(messages)
        self._questions: dict[str, Message] = {}

    def _turn(self, cell: str, content: Content, system: str | None) -> Turn:
        earlier = self._before(cell)
        if system is not None:
            earlier = _with_system(earlier, [{"role": "system", "content": system}])
        asked = [*earlier, {"role": "user", "content": content}]
        return Turn(asked, partial(self._answer, cell, asked, system))

    def _answer(self, cell: str, asked: list[Message], system: str | None, generation: Generation) -> int | None:
        if not generation.answer.strip() or generation.stop_reason == StopReason.ERROR:
            return None
        dropped = sum(each.get("role") == "user" for each in self[self._index(cell) + 1 :])
        replaced = _system(self._before(cell))
        self[:] = [*asked, {"role": "assistant", "content": generation.answer}]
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


def begin_turn(chat: Chat, cell: str, content: Content, system: str | None) -> Turn:
    """A cell's question, after the turns before that cell's. The chat changes only when there is an answer."""
    return chat._turn(cell, content, system)  # noqa: SLF001


def _system(messages: list[Message]) -> list[Message]:
    return [each for each in messages[:1] if each.get("role") == "system"]


def _with_system(messages: list[Message], system: list[Message]) -> list[Message]:
    return [*system, *messages[len(_system(messages)) :]]
