"""What some families write in a call that their chat templates do not show."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from nbkit.core.call_format import ANY, ID, NAME, CallFormat


def with_habits(found: CallFormat, knows: Callable[[str], bool]) -> CallFormat:
    """`knows` says whether the model has a tag."""
    head, heads, starts, stops = found.heads[0], list[str](), list[str](), list[str]()
    if "<|channel|>" in head and f"to=functions.{NAME}" in head:  # gpt-oss names the tool after the channel
        mark = "<|constrain|>" if knows("<|constrain|>") else ""
        heads = [f"<|channel|>commentary to=functions.{NAME} {mark}json<|message|>"]
        starts = ["<|channel|>commentary to=", "<|channel|>analysis to=", "to="]
        heads += [f"{start}{space}{NAME}{ANY}<|message|>" for space in ("functions.", "") for start in starts]
        found = replace(found, separator=found.separator or found.after_thought)
    elif found.starts == ("{",) and knows("<|python_tag|>"):  # Llama
        heads, starts, stops = ["<|python_tag|>"], ["<|python_tag|>"], ["<|eom_id|>"]
    elif f"[CALL_ID]{ID}" in head:  # Mistral
        heads = [head.replace(f"[CALL_ID]{ID}", "")]
    return replace(found, heads=(*found.heads, *heads), starts=(*found.starts, *starts), stops=(*found.stops, *stops))
