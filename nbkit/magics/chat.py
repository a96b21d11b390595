"""`%%generate --chat`."""

from __future__ import annotations

from typing import Any

from nbkit.core.errors import InputError
from nbkit.core.messages import Message, has_images
from nbkit.magics.cell import Cell, with_images
from nbkit.media.prompts import checked_prompt
from nbkit.models.chat import Chat, begin_turn, result_hints
from nbkit.models.client import LLMClient
from nbkit.results.generation import Generation


class CellChat:
    """The conversation in a variable, to which a cell adds a turn."""

    def __init__(self, cell: Cell, name: str) -> None:
        held = cell.variables.get(name, [])
        if not isinstance(held, list) or not all(isinstance(message, dict) for message in held):
            raise InputError(f"{name} holds something other than chat messages. Choose another name for --chat.")
        self._chat = cell.variables[name] = held if isinstance(held, Chat) else Chat(held)
        self._cell, self._name, self._is_result = cell, name, cell.take("tool_result", False)
        self.has_images = has_images(self._chat)

    def ask(self, client: LLMClient, prompt: Any, images: list[Any]) -> list[Message]:
        """Begin the turn. The checked messages that it returns include the cell's system message."""
        cell, reader = self._cell, client.reader()
        content = reader.content("The prompt", with_images(images, prompt, client.reader()))
        identity = cell.notebook.raw_cells.identity(prompt if isinstance(prompt, str) else cell.body)
        self._turn = begin_turn(self._chat, identity, content, cell.take("system"), is_result=self._is_result)
        *earlier, question = self._turn.asked
        history: Any = earlier and checked_prompt(earlier, None, reader)  # one reader, since it counts the images
        return [*history, question]

    def answer(self, generation: Generation) -> None:
        """End the turn, and add to the cell's hints what became of it."""
        name, hints, dropped = self._name, self._cell.hints, self._turn.answer(generation)
        if dropped is None:
            hints.append(f"There is no {'whole ' * bool(generation.answer.strip())}answer, so {name} is as it was.")
        elif dropped:
            turns, they, cells = ("turn", "it", "its cell") if dropped == 1 else ("turns", "they", "their cells")
            hints.append(
                f"Dropped {dropped} later {turns} from {name}, since {they} followed the old answer. Run {cells} again."
            )
        if self._chat and generation.tool_calls:
            hints += result_hints(self._chat, name)
