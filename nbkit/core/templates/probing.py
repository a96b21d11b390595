"""Learning how a model thinks from its chat template, by rendering test conversations and comparing them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from nbkit.core.messages import Message
from nbkit.core.thinking import TAG, ReplyFormat, closing_tag, detect_format, pattern, tagged, units

Variables: TypeAlias = Mapping[str, Any]
Trial: TypeAlias = Callable[[list[Message], bool, Variables], str]
"""Renders messages, with or without the generation prompt. It gives "" for those that the template rejects."""

_QUESTION, _THOUGHT, _ANSWER = "nbkit-question", "nbkit-thought", "nbkit-answer"
_USER_TURN = [{"role": "user", "content": _QUESTION}]
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_SWITCHES: list[tuple[Variables, Variables]] = [
    ({"enable_thinking": True, "thinking": True}, {"enable_thinking": False, "thinking": False}),
    ({"thinking_mode": "enabled"}, {"thinking_mode": "disabled"}),
    ({"disable_reasoning": False}, {"disable_reasoning": True}),
    ({}, {"thinking_budget": 0}),
]
_FIELDS = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), _THOUGHT)
_PRINTED_PARTS = re.compile(r"""["']type["']: ["'](?:text|response)""")  # by a template that takes no parts
_TURNS_WITH_THOUGHT: list[Message] = [
    {"content": _ANSWER, **_FIELDS},
    {"content": [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]},
    {"content": {"blocks": [{"type": "thoughts", "text": _THOUGHT}, {"type": "response", "text": _ANSWER}]}},
    # Some templates keep a thought only where it leads to a call.
    {"tool_calls": [{"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {}}}], **_FIELDS},
]


@dataclass(frozen=True)
class Reasoning:
    """What a template knows of thinking. `on` and `off` are the variables of its switch, if it has one."""

    format: ReplyFormat = field(default_factory=ReplyFormat)
    on: Variables | None = None
    off: Variables | None = None
    takes_effort: bool = False
    possible: ReplyFormat | None = None
    """Where the template shows no thought, the tags that it or the vocabulary has for one. Only the model can tell."""


def effort_variables(effort: str) -> Variables:
    return dict.fromkeys(_EFFORT_VARIABLES, effort)


def probe(trial: Trial, source: str, has_token: Callable[[str], bool]) -> Reasoning:
    """`source` is the template's text, where that is known."""

    def known(*tags: str) -> str:
        return next((tag for tag in tags if closing_tag(tag) in source or has_token(closing_tag(tag))), "")

    def prompt(variables: Variables) -> str:
        return trial(_USER_TURN, True, variables)

    def turn(message: Message, variables: Variables) -> str:
        return _tail(trial([*_USER_TURN, {"role": "assistant", **message}], False, variables))

    on, off = next(((on, off) for on, off in _switches(prompt, source) if _differ(prompt(on), prompt(off))), ({}, {}))
    prompts = [prompt(on), prompt({}), prompt(off)]
    tails = [tail for tail in map(_tail, prompts) if tail[:1] == _tail(prompts[1])[:1]]
    plain = turn({"content": _ANSWER}, off)
    turns = (turn(each, on) for each in _TURNS_WITH_THOUGHT)
    written = (_from_turn(text, plain, tails) for text in turns if _THOUGHT in text and not _PRINTED_PARTS.search(text))
    wrapper = known("<answer>", "<response>")
    found = next((each for each in written if each.closing), None) or _from_tags(prompts, plain, tails, wrapper)
    hinted = None if found.closing else tagged(known("<think>", "[THINK]", "◁think▷"))
    efforts = {prompt({**on, **effort_variables(effort)}) for effort in ("low", "high", "max")}
    return Reasoning(found, on if off else None, off or None, len(efforts) > 1, hinted and _wrapped(hinted, wrapper))


def on_own_lines(tags: ReplyFormat) -> ReplyFormat:
    return replace(tags, opening=f"{tags.opening}\n", closing=f"\n{tags.closing}", gap=f"\n\n{tags.gap}")


def _wrapped(tags: ReplyFormat, wrapper: str) -> ReplyFormat:
    return replace(tags, gap=tags.gap + wrapper, ending=closing_tag(wrapper)) if wrapper else tags


def _switches(prompt: Callable[[Variables], str], source: str) -> Iterator[tuple[Variables, Variables]]:
    yield from _SWITCHES
    for word in ("none", "no_think"):  # only if it knows the word, since some templates print any effort
        if re.search(f"""["']{word}["']""", source):
            off = {"reasoning_effort": word}
            yield {"reasoning_effort": "high"} if prompt({}) == prompt(off) else {}, off


def _differ(one: str, other: str) -> bool:
    return bool(one and other) and one != other


def _tail(text: str) -> str:
    """What follows the test question."""
    return text.partition(_QUESTION)[2]


def _common_prefix(texts: list[str]) -> list[str]:
    """The units that all the texts begin with."""
    return list(os.path.commonprefix([units(text) for text in texts]))  # noqa: RUF071


def _from_turn(with_thought: str, plain: str, tails: list[str]) -> ReplyFormat:
    """From a template that writes a turn's thought."""
    before, _, after = with_thought.partition(_THOUGHT)
    header = _common_prefix([before, *tails])
    while header and header[-1].isspace() and tagged(units("".join(header).rstrip())[-1]):
        header.pop()
    if header and tagged(header[-1]):  # every prompt opens the thought
        header.pop()
    start = "".join(header)
    lead, ending = _around_answer(plain, start)
    if _ANSWER in after:
        between, _, ending = after.partition(_ANSWER)
        ending = ending.rstrip() if TAG.match(ending.lstrip()) else ""
        closing, gap = between.rstrip(), between[len(between.rstrip()) :]
    else:
        closing = after[: found.end()] if (found := TAG.search(after)) else ""
        gap = "" if pattern(closing).search(lead) else lead
    if not TAG.search(closing):
        return ReplyFormat()
    return ReplyFormat(opening=before[len(start) :], closing=closing, gap=gap, lead=lead, ending=ending)


def _around_answer(plain: str, header: str) -> tuple[str, str]:
    before, found, after = plain.partition(_ANSWER)
    lead = before[len(header) :] if found and before.startswith(header) else ""
    tag = TAG.match(after.lstrip())
    return lead if lead.strip() else "", tag[0] if tag else ""


def _from_tags(prompts: list[str], plain: str, tails: list[str], known_wrapper: str) -> ReplyFormat:
    """From a template that only names the tags: to open or skip a thought, or in its instructions."""
    lead, ending = _around_answer(plain, "".join(_common_prefix(tails)))
    if (usual := detect_format(ReplyFormat(), lead)).lead:  # as on a server that passes no thought on to its template
        return replace(usual, ending=ending)
    named = TAG.findall("".join([*tails, plain, *prompts]))
    last = "".join(units(_tail(prompts[0]).rstrip())[-1:])
    switched = last in named and closing_tag(last) in _tail(prompts[2]) and closing_tag(last) not in _tail(prompts[0])
    first_named = next(filter(None, map(tagged, named)), None)
    found = ReplyFormat(opening=last, closing=closing_tag(last)) if switched else first_named
    wrapper = next((tag for tag in named if re.search("response|answer|solution", tag, re.IGNORECASE)), "")
    wrapper = wrapper if closing_tag(wrapper) in named else ""
    if found is None:
        is_final = "final" in wrapper.lower()  # all that comes before it is thought
        return ReplyFormat(closing=f"\n{wrapper}", gap="\n", ending=closing_tag(wrapper)) if is_final else ReplyFormat()
    if any(f"{found.opening}\n" in text for text in tails):
        found = on_own_lines(found)
    if wrapper or known_wrapper:
        return _wrapped(found, wrapper or known_wrapper)
    return replace(found, lead=lead if pattern(found.closing).search(lead) else "", ending=ending)
