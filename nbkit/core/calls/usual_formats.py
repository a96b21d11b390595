"""The formats of well-known families, for a server that keeps its chat template to itself."""

from __future__ import annotations

from dataclasses import replace

from nbkit.core.call_format import TYPES, CallFormat
from nbkit.core.calls.habits import with_habits

_OBJECT = CallFormat(
    style="object", before_arguments='{"name": "{name}", "arguments": ', name_key="name", arguments_key="arguments"
)
CALL_TAGS = replace(_OBJECT, heads=("<tool_call>\n",), tail="\n</tool_call>", separator="\n", starts=("<tool_call>",))
"""Qwen's and Hermes's."""

_QWEN_CODER = CallFormat(
    style="tags",
    heads=("<tool_call>\n<function={name}>",),
    tail="\n</function>\n</tool_call>",
    separator="\n",
    starts=("<tool_call>",),
    before_key="\n<parameter=",
    assigns=(">\n",) * len(TYPES),
    after_value="\n</parameter>",
)
_NEMO = replace(_OBJECT, opening="[TOOL_CALLS][", separator=", ", closing="]", starts=("[TOOL_CALLS]",))
_MISTRAL = CallFormat(style="json", heads=("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]",), starts=("[TOOL_CALLS]",))
_GEMMA = CallFormat(
    style="quoted", heads=("<|tool_call>call:{name}",), tail="<tool_call|>", starts=("<|tool_call>",), quote='<|"|>'
)
_GPT_OSS = CallFormat(
    style="json",
    heads=(" to=functions.{name}<|channel|>commentary json<|message|>",),
    starts=("to=functions.",),
    replaces="<|channel|>final<|message|>",
    after_thought="<|end|><|start|>assistant",
)
_LLAMA = replace(
    _OBJECT, starts=("{",), before_arguments='{"name": "{name}", "parameters": ', arguments_key="parameters"
)
USUAL_FORMATS = tuple(
    with_habits(each, lambda _: True) for each in (CALL_TAGS, _QWEN_CODER, _NEMO, _MISTRAL, _GEMMA, _GPT_OSS, _LLAMA)
)
"""Some begin alike, so only reading a reply tells which it is in."""
