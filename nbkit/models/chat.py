"""A conversation that cells carry on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from nbkit.core.messages import Message
from nbkit.core.parts import Content
from nbkit.results.generation import Generation


class Chat(list[Message]):
    """A list of `{"role": ..., "content": ...}` messages, to read, edit or pass to `generate`.

    It also remembers which cell made which turn, so that running a cell again replaces its turn.
    """

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        super().__init__(messages)
        self._questions: dict[str, Message] = {}

    def _turn(self, cell: str, content: Content, system: str | None) -> Turn:
        earlier = self[: self._index(cell)]
        if system is not None:
            earlier = _with_system(earlier, system)
        return Turn(self, cell, [*earlier, {"role": "user", "content": content}], system)

    def _index(self, cell: str) -> int:
        """Where that cell's question is; at the end, if it has none or Python has removed it."""
        return next((index for index, each in enumerate(self) if each is self._questions.get(cell)), len(self))


@dataclass(frozen=True)
class Turn:
    """The chat changes only when there is an answer."""

    chat: Chat
    cell: str
    asked: list[Message]
    system: str | None

    def answer(self, generation: Generation) -> None:
        if not generation.answered:
            return
        chat, start = self.chat, self.chat._index(self.cell)
        answered = [each.get("role") for each in chat[start + 1 : start + 2]] == ["assistant"]
        chat[start : start + 1 + answered] = [self.asked[-1], {"role": "assistant", "content": generation.answer}]
        chat._questions[self.cell] = self.asked[-1]
        if self.system is not None:
            chat[:] = _with_system(chat, self.system)


def _with_system(messages: list[Message], system: str) -> list[Message]:
    has_one = bool(messages) and messages[0].get("role") == "system"
    return [{"role": "system", "content": system}, *messages[has_one:]]
