"""From chat messages to a prompt, with the thought opened, closed or left to the model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from nbkit.core.call_format import CallFormat
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.messages import Message, as_parts, is_continued, thought_of
from nbkit.core.templates.call_probing import drops_calls, probe_calls, shows_tools
from nbkit.core.templates.probing import Reasoning, Variables, effort_variables, on_own_lines, probe
from nbkit.core.thinking import ReplyFormat, ends_with, format_after, holds_thought

_END = "nbkit-end-of-text"
_WITH_TOOLS = "Use a model that was trained for tools, or load this one with a chat_template that takes them."
UNKNOWN_CALLS = "The format of this model's tool calls is unknown: its chat template writes none that nbkit can read."


@dataclass(frozen=True)
class Framed:
    """A rendered prompt, and the format of the reply that follows it."""

    text: str
    format: ReplyFormat
    variables: Variables
    """What the template was given besides the messages."""
    completed: bool = False
    """Whether nbkit appended text to what the template wrote."""


class ChatFormat(ABC):
    """A chat template, whether it runs here or on a server."""

    def __init__(self, source: str, has_token: Callable[[str], bool]) -> None:
        self._source, self._has_token = source, has_token

    @abstractmethod
    def render(self, messages: list[Message], generation_prompt: bool, variables: Variables) -> str:
        """Raises an `InputError` if the template rejects them."""

    @cached_property
    def has_system_role(self) -> bool:
        """Templates without one either raise or drop the message."""
        user = {"role": "user", "content": "Hello"}
        if _END in self.trial([{"role": "system", "content": _END}, user], True, {}):
            return True
        self.render([user], True, {})  # one that fails anyway gives its own error
        return False

    @cached_property
    def reasoning(self) -> Reasoning:
        return probe(self.trial, self._source, self._has_token)

    @cached_property
    def takes_tools(self) -> bool:
        return shows_tools(self.trial)

    @cached_property
    def drops_calls(self) -> bool:
        return drops_calls(self.trial)

    @cached_property
    def calls(self) -> CallFormat | None:
        """How the model writes tool calls, if the template shows that."""
        return probe_calls(self.trial, self.reasoning, lambda tag: tag in self._source or self._has_token(tag))

    def for_tools(self) -> ChatFormat:
        """Some models have a second template, for prompts with tools."""
        return self

    def learn(self, reply: str) -> None:
        """Where the template left it open whether the model thinks, decide by how it begins this reply."""
        if possible := self.reasoning.possible:
            own = on_own_lines(possible) if reply.lstrip().startswith(f"{possible.opening}\n") else possible
            thinks = reply.lstrip().startswith(possible.opening)
            self.reasoning = replace(self.reasoning, format=own if thinks else ReplyFormat(), possible=None)

    def trial(self, messages: list[Message], generation_prompt: bool, variables: Variables) -> str:
        """Like `render`, but gives "" for messages that the template rejects."""
        try:
            return self.render(messages, generation_prompt, variables)
        except InputError:
            return ""

    def frame(self, messages: list[Message], config: GenerationConfig, scored: str | None = None) -> Framed:
        """The prompt for a reply. Under a constraint, or before a `scored` answer, it ends where the answer begins.

        With a constraint and `think`, it ends inside the thought instead.
        """
        if not config.tools:
            return self._for_reply(messages, config, scored)
        if (own := self.for_tools()) is not self:
            if own.reasoning.possible and not self.reasoning.possible:  # which `learn` may have settled
                own.reasoning = replace(own.reasoning, format=self.reasoning.format, possible=None)
            return own.frame(messages, config, scored)
        if not self.takes_tools:
            raise InputError(f"This model's chat template ignores tools, so it would never see them. {_WITH_TOOLS}")
        framed = self._for_reply(messages, config, scored)
        if any(tool["function"]["name"] not in framed.text for tool in config.tools):
            raise InputError("This model's chat template leaves tools out of these messages. Add a user's message.")
        calls = None if config.tool_choice == "none" else self.calls
        framed = replace(framed, format=replace(framed.format, calls=calls))
        if calls is None and config.constraint == "tool_choice":
            raise InputError(f"{UNKNOWN_CALLS} Leave out tool_choice and read the text, or use another chat_template.")
        if calls is None or not calls.replaces or framed.format.begins != "answer":
            return framed
        if config.constraint == "tool_choice" or (scored is not None and calls.find(scored) is not None):
            return _at_call(framed, calls)
        known = framed.format
        if scored is not None or is_continued(messages) or not framed.text.endswith(known.lead):
            return framed
        # To skip the thought, the answer was begun. An empty thought leaves the model free to call.
        text = framed.text.removesuffix(known.lead) + known.opening + calls.after_thought
        return replace(framed, text=text, format=replace(known, lead=calls.replaces))

    def space_before_answer(self, config: GenerationConfig) -> str:
        """The space that the template writes before an answer and leaves out of a prompt, as after `Assistant:`."""
        asked = [{"role": "user", "content": "Hello"}]
        framed = self.frame(asked, config, _END)
        turn = self.trial([*asked, {"role": "assistant", "content": _END}], False, framed.variables)
        space = turn.partition(_END)[0].removeprefix(framed.text)
        return space if len(space) == 1 and space in " \n" and framed.format.begins == "answer" else ""

    def _for_reply(self, messages: list[Message], config: GenerationConfig, scored: str | None) -> Framed:
        framed = self._framed(messages, config.think, config)
        if scored is not None and holds_thought(framed.format, scored):
            return framed
        if config.constraint and config.think:
            return self._in_thought(framed)
        if not (config.constraint or scored is not None):
            return framed if config.think is not False or self.reasoning.off else self._at_answer(framed, False)
        if self._may_switch(config) and not is_continued(messages):
            return self._at_answer(self._framed(messages, False, config), True)
        return self._at_answer(framed, config.think is False and self.reasoning.off is not None)

    def _framed(self, messages: list[Message], think: bool | str | None, config: GenerationConfig) -> Framed:
        variables = self._variables(think, config.template_args or {})
        variables = {**variables, "tools": list(config.tools)} if config.tools else variables
        if is_continued(messages):
            return self._prefilled(messages, think, config, variables)
        text = self.render(messages, True, variables)
        return Framed(text, format_after(self.reasoning.possible or self.reasoning.format, text), variables)

    def _prefilled(
        self, messages: list[Message], think: bool | str | None, config: GenerationConfig, variables: Variables
    ) -> Framed:
        """The prompt that ends inside the last message, which is the assistant's."""
        *earlier, last = messages
        said, thought = last["content"] if isinstance(last["content"], str) else "", thought_of(last)
        known = self.reasoning.format
        if known.closing and (thought or (known.opening.strip() and known.split(said).thought)):
            # Templates drop or close a thought, so it is appended here to the prompt for a new turn.
            new_turn = self._framed(earlier, True if self._may_switch(config) else think, config)
            known, said = new_turn.format, _reply_text(new_turn.format, thought, said)
            if known.begins != "gap":
                return _completed(new_turn, said, "thought" if known.split(said).answer is None else "answer")
        text = self._render_unfinished(messages, variables)
        before = format_after(known, text.rstrip().removesuffix(said.strip()))
        if said and known.opening.strip() and before.begins == "thought":  # the template put the answer in a thought
            return _completed(self._at_answer(self._framed(earlier, think, config), False), said, "answer")
        return Framed(text, replace(known, begins="answer") if said else before, variables)

    def _may_switch(self, config: GenerationConfig) -> bool:
        """Whether the template has a switch for thinking that the caller has not set."""
        off = self.reasoning.off
        return off is not None and config.think is None and not off.keys() & (config.template_args or {}).keys()

    def _render_unfinished(self, messages: list[Message], variables: Variables) -> str:
        """Render up to the end of the last message's text. Its trailing spaces go if the template trims them."""
        content, mark = messages[-1]["content"], f"{_END} "
        marked = content + mark if isinstance(content, str) else [*content, *as_parts(mark)]
        rendered = self.render([*messages[:-1], {**messages[-1], "content": marked}], False, variables)
        text, found, rest = rendered.rpartition(_END)
        if not found:
            raise InputError("The chat template drops the last message, so it cannot be continued. Use raw instead.")
        if (thought := thought_of(messages[-1])) and thought.strip() not in text:
            raise InputError("The chat template has no place for the last message's thought. Put it in the content.")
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
        if known.begins or not known.closing:
            return framed if known.begins == "thought" else self._at_answer(framed, True)
        return _completed(framed, known.opening, "thought")

    def _at_answer(self, framed: Framed, switched_off: bool) -> Framed:
        known, text = framed.format, framed.text
        if known.begins == "thought":
            more = known.closing + known.gap
        elif known.begins == "gap":
            led = known.lead and ends_with(text, known.lead)
            more = known.lead[len(known.lead.rstrip()) :] if led else known.gap
            more = more.lstrip() if text[-1].isspace() else more
        elif known.begins:
            more = ""
        else:
            more = known.lead or ("" if switched_off else known.opening + known.closing + known.gap)
        return _completed(framed, more, "answer")


def _reply_text(known: ReplyFormat, thought: str | None, content: str) -> str:
    """A message as the model would have written it, without an opening marker that the prompt already has."""
    opening = "" if known.begins == "thought" else known.opening
    if thought:
        return opening + thought + (content and known.closing + known.gap + content)
    return content if opening else content.lstrip().removeprefix(known.opening.strip()).lstrip()


def _at_call(framed: Framed, calls: CallFormat) -> Framed:
    """Take back the marker of an answer, which a call comes in place of."""
    if not framed.text.rstrip().endswith(calls.replaces):
        raise InputError("This model cannot call a tool in an answer that it has begun. Leave out the last message.")
    return replace(framed, text=framed.text.rstrip().removesuffix(calls.replaces))


def _completed(framed: Framed, more: str, begins: str) -> Framed:
    """Append `more` to the prompt, after which the reply `begins` in the thought or at the answer."""
    text = framed.text + more if more else framed.text
    return Framed(text, replace(framed.format, begins=begins), framed.variables, framed.completed or bool(more))
