"""A model's Jinja chat template, run in a sandbox with the names that transformers gives it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from nbkit.core.errors import InputError
from nbkit.core.files import read_text
from nbkit.core.messages import Message
from nbkit.core.parts import Content, as_parts, text_of

_MARKER = "nbkit-marker-5f3a"


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # Jinja's own sandbox renders a forbidden attribute as nothing, which would hide the attempt.
        raise jinja2.exceptions.SecurityError(f"it reaches for {attribute}")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the text to train on; here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def thinking_switches(think: bool | None) -> dict[str, bool]:
    """Under both names that templates use."""
    return {} if think is None else {"enable_thinking": think, "thinking": think}


def template_text(given: str | os.PathLike[str]) -> str:
    """The `chat_template` option as text: itself if it holds Jinja, or else the file that it names."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    return read_text(given, "chat_template")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(
            special_tokens,
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Load the model with another chat_template, or use raw."
            ) from None

    def render(self, messages: list[Message], think: bool | None, markers: Mapping[str, str] | None = None) -> str:
        """The prompt that asks for the assistant's next turn. `markers` stand for media that it has no words for."""
        if markers and not all(self.marker(kind) for kind in markers):
            messages = [{**message, "content": text_of(message["content"], markers)} for message in messages]
        if messages[0]["role"] == "system" and not self._has_system_role():
            raise InputError(
                "This model's chat template has no system role. Put those instructions in the prompt instead."
            )
        text = self._render(messages, think)
        if think is not None and text == self._render(messages, not think):
            raise InputError("This model's chat template has no switch for thinking. Leave out think.")
        return text

    def marker(self, kind: str) -> str | None:
        """What the template writes for an "image" or an "audio" part, if it takes such parts."""
        parts = [*as_parts(_MARKER), {"type": kind, kind: ""}, *as_parts(_MARKER)]
        pieces = self._trial(parts).split(_MARKER)
        return pieces[1].strip() or None if len(pieces) == 3 and "'type'" not in pieces[1] else None

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images drop a message whose content is a plain string."""
        return _MARKER not in self._trial(_MARKER) and _MARKER in self._trial(as_parts(_MARKER))

    def _trial(self, content: Content) -> str:
        try:
            return self._run([{"role": "user", "content": content}], None)
        except InputError:
            return ""

    def _has_system_role(self) -> bool:
        """Templates without one either raise or drop the message."""
        user = {"role": "user", "content": "Hello"}
        self._render([user], None)
        try:
            return _MARKER in self._render([{"role": "system", "content": _MARKER}, user], None)
        except InputError:
            return False

    def _render(self, messages: list[Message], think: bool | None) -> str:
        if self._needs_parts:
            messages = [{**message, "content": as_parts(message["content"])} for message in messages]
        return self._run(messages, think)

    def _run(self, messages: list[Message], think: bool | None) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **thinking_switches(think)
            )
        except jinja2.exceptions.SecurityError as error:
            raise InputError(
                f"The sandbox refused this model's chat template: {error}. "
                "Load the model with another chat_template, or use raw."
            ) from None
        except Exception as error:
            raise InputError(
                f"The chat template rejected these messages: {error}. Change the messages, or use raw."
            ) from None
