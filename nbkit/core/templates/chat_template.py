"""A model's Jinja chat template, run in a sandbox with the names that transformers gives it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property, partial
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser

from nbkit.core.call_format import CallFormat
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, did_you_mean
from nbkit.core.files import read_text
from nbkit.core.messages import Content, Message, as_parts, text_of, thought_of
from nbkit.core.templates.budget import MAX_SOURCE_CHARS, USE_ANOTHER, Budget, TemplateLimitError, past_limit
from nbkit.core.templates.call_probing import TRIAL_TOOLS, calling
from nbkit.core.templates.chat_format import ChatFormat, Framed
from nbkit.core.templates.probing import Reasoning, Variables
from nbkit.core.templates.sandbox import Sandbox, within

_MARKER = "nbkit-marker-5f3a"


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the text to train on; here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def template_text(given: str | os.PathLike[str]) -> str:
    """The `chat_template` option as text: itself if it holds Jinja, or else the file that it names."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    return read_text(given, "chat_template")


class ChatTemplate(ChatFormat):
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        has_token: Callable[[str], bool],
        tool_source: str | None = None,
    ) -> None:
        super().__init__(source, has_token)
        self._for_tools = tool_source and cache(partial(ChatTemplate, tool_source, special_tokens, has_token))
        if len(source) > MAX_SOURCE_CHARS:
            raise past_limit(f"has over {MAX_SOURCE_CHARS:,} characters")
        self._limit_error: str | None = None
        """The limit that a probe went past. After that, nothing is rendered."""
        sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag])
        sandbox.globals.update(
            special_tokens,
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        try:
            tree = sandbox.parse(source)
            self._names = {node.name for node in tree.find_all(jinja2.nodes.Name)}
            self._template = sandbox.compiled(tree)
        except (RecursionError, SyntaxError, MemoryError):  # as Python's own parser reports it
            raise past_limit("is nested deeper than Python allows") from None
        except ValueError:
            raise past_limit("has a number with more digits than Python reads") from None
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template has an error on line {error.lineno}: {error.message} {USE_ANOTHER}"
            ) from None

    def for_tools(self) -> ChatTemplate:
        return self._for_tools() if self._for_tools else self

    def _for_reply(self, messages: list[Message], config: GenerationConfig, scored: str | None) -> Framed:
        if messages[0]["role"] == "system" and not self.has_system_role:
            raise InputError(
                "This model's chat template has no system role. Put those instructions in the prompt instead."
            )
        if unknown := (config.template_args or {}).keys() - self._names:
            hint = did_you_mean(min(unknown), self._names) or " Leave it out of template_args."
            raise InputError(f"This model's chat template has no variable {min(unknown)}.{hint}")
        return super()._for_reply(messages, config, scored)

    def render(self, messages: list[Message], generation_prompt: bool, variables: Variables) -> str:
        """Render as transformers does. A template that rejects a turn with no text or thought gets empty ones."""
        given = [self._for_template(message) for message in messages]
        try:
            return self._run(given, generation_prompt, variables)
        except TemplateLimitError:
            raise
        except InputError:
            blank = self._for_template({"content": "", "reasoning_content": ""})
            filled = [{**blank, **each} if each["role"] == "assistant" else each for each in given]
            if filled == given:
                raise
        return self._run(filled, generation_prompt, variables)

    def trial(self, messages: list[Message], generation_prompt: bool, variables: Variables) -> str:
        return self._or_empty(lambda: self.render(messages, generation_prompt, variables))

    @cached_property
    def reasoning(self) -> Reasoning:
        with within(Budget()):  # one for all its trials
            return super().reasoning

    @cached_property
    def calls(self) -> CallFormat | None:
        with within(Budget()):
            return super().calls

    def with_markers(self, messages: list[Message], markers: Mapping[str, str]) -> list[Message]:
        """Replace media parts by their `markers`, if this template has no marker of its own for one of those kinds."""
        if all(self.marker(kind) for kind in markers):
            return messages
        return [
            {**each, "content": text_of(each["content"], markers)} if isinstance(each["content"], list) else each
            for each in messages
        ]

    def marker(self, kind: str) -> str | None:
        """What the template writes for an "image" or an "audio" part, if it takes such parts."""
        parts = [*as_parts(_MARKER), {"type": kind, kind: ""}, *as_parts(_MARKER)]
        pieces = self._trial_content(parts).split(_MARKER)
        return pieces[1].strip() or None if len(pieces) == 3 and "'type'" not in pieces[1] else None

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images drop a message whose content is a plain string."""
        return _MARKER not in self._trial_content(_MARKER) and _MARKER in self._trial_content(as_parts(_MARKER))

    @cached_property
    def _arguments_kind(self) -> type | None:
        """`dict` or `str`, if the template writes a call's arguments rightly only from that."""
        given = {"a": _MARKER}

        def written(arguments: object) -> str:
            return self._or_empty(lambda: self._run(calling(arguments), False, {"tools": TRIAL_TOOLS}))

        from_dict, from_text = written(given), written(json.dumps(given))
        if from_dict == from_text or _MARKER not in from_dict + from_text:
            return None
        return dict if _MARKER in from_dict and repr(given) not in from_dict else str

    def _for_template_call(self, call: Any) -> Any:
        """OpenAI's API has arguments as JSON text, which most templates would quote once more."""
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            arguments = call["function"]["arguments"]
            if isinstance(arguments, str) and self._arguments_kind is dict:
                arguments = json.loads(arguments or "{}")
            elif isinstance(arguments, dict) and self._arguments_kind is str:
                arguments = json.dumps(arguments, ensure_ascii=False)
            return {**call, "function": {**call["function"], "arguments": arguments}}
        return call

    def _trial_content(self, content: Content) -> str:
        return self._or_empty(lambda: self._run([{"role": "user", "content": content}], True, {}))

    def _or_empty(self, render: Callable[[], str]) -> str:
        """Gives "" if the template rejects the messages. Going past a limit still raises."""
        try:
            return render()
        except TemplateLimitError as error:
            self._limit_error = str(error)
            raise
        except InputError:
            return ""

    def _for_template(self, message: Message) -> Message:
        given = {name: value for name, value in message.items() if value is not None}
        if (thought := thought_of(given)) is not None:
            given = {"thinking": thought, **given, "reasoning_content": thought}
        if self._needs_parts and isinstance(given.get("content"), str):
            given["content"] = as_parts(given["content"])
        if isinstance(calls := given.get("tool_calls"), (list, tuple)):
            given["tool_calls"] = list(map(self._for_template_call, calls))
        return given

    def _run(self, messages: list[Message], generation_prompt: bool, variables: Variables) -> str:
        if self._limit_error:
            raise TemplateLimitError(self._limit_error)
        try:
            with within(Budget(messages, variables)):
                return self._template.render(
                    {"tools": None, "documents": None, **variables},
                    messages=messages,
                    add_generation_prompt=generation_prompt,
                )
        except TemplateLimitError:
            raise
        except RecursionError:
            raise past_limit("recurses deeper than Python allows") from None
        except jinja2.exceptions.SecurityError as error:
            raise InputError(f"The sandbox refused this model's chat template: {error}. {USE_ANOTHER}") from None
        except Exception as error:
            cure = "Change the messages, think or template_args" if variables else "Change the messages, or use raw"
            cure = "Change the messages or the tools" if variables.get("tools") else cure
            raise InputError(
                f"The chat template rejected these messages: {str(error)[:1000].rstrip('.')}. {cure}."
            ) from None
