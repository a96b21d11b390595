"""From chat messages to the text that a model goes on from, with its thought opened, closed or left to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.messages import Message, is_continued, thought_of
from nbkit.core.parts import as_parts
from nbkit.core.template_probing import Reasoning, Variables, effort_variables, probe
from nbkit.core.thinking import ReplyFormat, ends_with

_END = "nbkit-end-of-text"


@dataclass(frozen=True)
class Framed:
    text: str
    format: ReplyFormat
    variables: Variables
    """What the template was given besides the messages."""
    completed: bool = False
    """The text goes on past what the template wrote."""


class ChatFormat(ABC):
    """A chat template, whether it runs here or on a server."""

    source = ""

    @abstractmethod
    def render(self, messages: list[Message], generation_prompt: bool, variables: Variables) -> str:
        """Raises an `InputError` if the template rejects them."""

    @cached_property
    def reasoning(self) -> Reasoning:
        return probe(self.trial, self.source)

    def trial(self, messages: list[Message], generation_prompt: bool, variables: Variables) -> str:
        try:
            return self.render(messages, generation_prompt, variables)
        except InputError:
            return ""

    def frame(self, messages: list[Message], config: GenerationConfig, scored: str | None = None) -> Framed:
        """The prompt for a reply. Under a constraint, or before a `scored` answer, it ends where the answer begins.

        With a constraint and `think`, it ends inside the thought instead.
        """
        framed = self._framed(messages, config.think, config)
        if scored is not None and _holds_thought(framed.format, scored):
            return framed
        if config.constraint and config.think:
            return self._in_thought(framed)
        if not (config.constraint or scored is not None):
            return framed if config.think is not False or self.reasoning.off else self._at_answer(framed, False)
        switches = self.reasoning.off and config.think is None and not is_continued(messages)
        if switches and not (self.reasoning.off or {}).keys() & (config.template_args or {}).keys():
            return self._at_answer(self._framed(messages, False, config), True)
        return self._at_answer(framed, config.think is False and self.reasoning.off is not None)

    def _framed(self, messages: list[Message], think: bool | str | None, config: GenerationConfig) -> Framed:
        variables, known = self._variables(think, config.template_args or {}), self.reasoning.format
        if not is_continued(messages):
            text = self.render(messages, True, variables)
            return Framed(text, known.after(text), variables)
        *earlier, last = messages
        said = last["content"] if isinstance(last["content"], str) else ""
        if (thought := thought_of(last)) or (known.opening.strip() and known.split(said).thought):
            # Templates drop or close a thought, so it is written here, after the prompt for a new turn.
            asked = self._framed(earlier, True if think is None and self.reasoning.off else think, config)
            known = asked.format
            opening = "" if known.begins == "thought" else known.opening
            if not thought:
                said = said if opening else said.lstrip().removeprefix(known.opening.strip()).lstrip()
            elif known.closing:
                said = opening + thought + (said and known.closing + known.gap + said)
            if known.closing and not known.is_closed_in(asked.text):
                begins = "thought" if known.split(said).answer is None else "answer"
                return Framed(asked.text + said, replace(known, begins=begins), variables, completed=True)
        return Framed(
            self._continued(messages, variables), replace(known, begins="answer" if said else None), variables
        )

    def _continued(self, messages: list[Message], variables: Variables) -> str:
        """Up to the end of the last message's text. Its trailing blanks go if the template trims them."""
        content, mark = messages[-1]["content"], f"{_END} "
        marked = content + mark if isinstance(content, str) else [*content, *as_parts(mark)]
        text, found, rest = self.render(
            [*messages[:-1], {**messages[-1], "content": marked}], False, variables
        ).rpartition(_END)
        if not found:
            raise InputError("The chat template drops the last message, so it cannot be continued. Use raw instead.")
        return text if rest.startswith(" ") or not content else text.rstrip()

    def _variables(self, think: bool | str | None, given: Variables) -> Variables:
        reasoning, own = self.reasoning, {}
        if isinstance(think, str):
            if not reasoning.takes_effort:
                raise InputError(
                    f"This model's chat template takes no effort, such as {think}. Use think=True or False."
                )
            own = {**(reasoning.on or {}), **effort_variables(think)}
        elif think is not None:
            if not (reasoning.off or reasoning.format.closing):
                raise InputError("This model's chat template has no switch for thinking. Leave out think.")
            own = dict((reasoning.on if think else reasoning.off) or {})
        if both := [name for name in own.keys() & given.keys() if own[name] != given[name]]:
            raise InputError(
                f"think sets the template's {min(both)}, and so does template_args. Pass only one of them."
            )
        return {**own, **given}

    def _in_thought(self, framed: Framed) -> Framed:
        known = framed.format
        if known.begins or not known.closing or known.is_closed_in(framed.text):
            return framed if known.begins == "thought" else self._at_answer(framed, True)
        return _completed(framed, known.opening, "thought")

    def _at_answer(self, framed: Framed, switched_off: bool) -> Framed:
        known, text = framed.format, framed.text
        if known.begins == "thought":
            return _completed(framed, known.closing + known.gap, "answer")
        if known.begins or (known.lead and ends_with(text, known.lead)):
            return _completed(framed, "", "answer")
        if known.is_closed_in(text):
            return _completed(framed, known.gap.strip(), "answer")
        empty_thought = "" if switched_off else known.opening + known.closing + known.gap
        return _completed(framed, known.lead or empty_thought, "answer")


def _completed(framed: Framed, more: str, begins: str) -> Framed:
    text = framed.text + more if more else framed.text
    return Framed(text, replace(framed.format, begins=begins), framed.variables, framed.completed or bool(more))


def _holds_thought(known: ReplyFormat, text: str) -> bool:
    """Whether a text is a whole reply, with its own markers, and not just an answer."""
    answer = known.split(text).answer
    return known.begins != "thought" if answer is None else answer.start > 0
