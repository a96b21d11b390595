"""A conversation that cells carry on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from nbkit.core.messages import Message
from nbkit.core.parts import Content
from nbkit.core.tokens import StopReason
from nbkit.results.generation import Generation


class Chat(list[Message]):
    """A list of `{"role": ..., "content": ...}` messages, to read, edit or pass to `generate`.

    It also remembers which cell made which turn, so that running a cell again goes back to before its turn.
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
        return Turn(self, cell, [*earlier, {"role": "user", "content": content}], system)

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


@dataclass(frozen=True)
class Turn:
    """The chat changes only when there is an answer."""

    chat: Chat
    cell: str
    asked: list[Message]
    system: str | None

    def answer(self, generation: Generation) -> int | None:
        """Make this the chat's last turn. Returns how many later ones that dropped, or `None` if it is no answer."""
        if not generation.answer.strip() or generation.stop_reason == StopReason.ERROR:
            return None
        chat, cell = self.chat, self.cell
        dropped = sum(each.get("role") == "user" for each in chat[chat._index(cell) + 1 :])
        replaced = _system(chat._before(cell))
        chat[:] = [*self.asked, {"role": "assistant", "content": generation.answer}]
        kept = set(map(id, chat))
        questions = {other: question for other, question in chat._questions.items() if id(question) in kept}
        systems = {other: change for other, change in chat._systems.items() if other in questions}
        chat._questions = {**questions, cell: self.asked[-1]}
        chat._systems = systems if self.system is None else {**systems, cell: (self.system, replaced)}
        return dropped


def _system(messages: list[Message]) -> list[Message]:
    return [each for each in messages[:1] if each.get("role") == "system"]


def _with_system(messages: list[Message], system: list[Message]) -> list[Message]:
    return [*system, *messages[len(_system(messages)) :]]
