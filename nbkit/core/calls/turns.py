"""A reply, as the message that carries a conversation on."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from nbkit.core.calls.tool_call import ToolCall
from nbkit.core.messages import Message


def assistant_message(answer: str, thinking: str | None, calls: Sequence[ToolCall]) -> Message:
    """An unreadable call stays as text. Templates keep a thought only until the calls that it led to are answered."""
    texts = [answer, *(call.text for call in calls if not call.readable)]
    message: Message = {"role": "assistant", "content": "\n".join(filter(None, texts))}
    if whole := [call for call in calls if call.readable]:
        message |= {"reasoning_content": thinking} if thinking else {}
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": copy.deepcopy(call.arguments)},
            }
            for call in whole
        ]
    return message
