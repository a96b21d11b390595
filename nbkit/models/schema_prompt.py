"""Telling a model what a schema's fields mean. A constraint only masks tokens, so the model would never see that."""

from __future__ import annotations

from nbkit.core.messages import Prompt, as_messages, as_parts, text_of
from nbkit.core.schemas.reading import Node, descriptions


def with_descriptions(prompt: Prompt, schema: Node) -> Prompt:
    """They end the user's last message, unless the prompt has them all already."""
    if isinstance(prompt, tuple) or not (described := list(descriptions(schema))):
        return prompt
    messages = list(as_messages(prompt, None))
    said = " ".join(word for message in messages for word in text_of(message["content"]).split())
    asking = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not asking or all(text in said and field.rpartition(".")[2] in said for field, text in described):
        return prompt
    more = "\n\nAnswer in JSON." + "".join(f"\n- {field}: {text}" if field else f" {text}" for field, text in described)
    content = messages[asking[-1]]["content"]
    longer = content + more if isinstance(content, str) else [*content, *as_parts(more)]
    messages[asking[-1]] = {**messages[asking[-1]], "content": longer}
    return messages
