"""Ollama, through its own routes. Its OpenAI ones cut a long prompt silently, and keep a repetition penalty on."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from nbkit.core.calls.usual_formats import CALL_TAGS
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError
from nbkit.core.messages import is_continued, text_of
from nbkit.core.progress import Progress, report
from nbkit.core.thinking import ReplyFormat, format_after
from nbkit.decoding.control_tokens import TURN, usual_spellings
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.prompts import raw_text
from nbkit.engines.backend import Capabilities, Report, Request
from nbkit.engines.servers import raw_logprobs
from nbkit.engines.servers.compatible import NOT_CONTINUED, WITH_TOOLS, CompatibleServer
from nbkit.engines.servers.connection import Connection, RefusedError
from nbkit.engines.servers.fields import LLAMA_CPP, Field, Fields
from nbkit.engines.servers.messages import ollama_messages
from nbkit.engines.servers.ollama_calls import OllamaCalls
from nbkit.engines.servers.parsed_calls import sent_tools
from nbkit.engines.servers.replies import LISTED, Reply, listed_step, speed

# From 0.30 on, Ollama loads a model anew for a request whose `shift` differs from the last one's.
_WHOLE_PROMPT = {"truncate": False, "shift": False}
_EVENT = {
    "thinking?": str,
    "logprobs?": LISTED,
    "done_reason?": str,
    "prompt_eval_count?": int,
    "eval_count?": int,
    "eval_duration?": float,
}
_MESSAGE = {"content": str, "thinking?": str, "tool_calls?": [{"function": {"name": str, "arguments?": dict}}]}
_IGNORES_TOOLS = f"Ollama's template for this model ignores tools, so the model would never see them. {WITH_TOOLS}"
_RENDERED = {"_debug_info?": {"rendered_template?": str}}
_IMAGE_PLACE = re.compile(r"\[img(?:-\d+)?\]")
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # GGUF's types of token


def show(connection: Connection, model: str, *, verbose: bool) -> dict[str, Any]:
    """What Ollama knows of a model. `model_info` is its GGUF metadata, which has its lists only when `verbose`."""
    shape = {"capabilities?": [str], "model_info?": {"tokenizer.ggml.tokens?": [str]}}
    shown = connection.call(f"{connection.root}/api/show", {"model": model, "verbose": verbose}, shape=shape)
    return {**shown, "model_info": shown.get("model_info") or {}}


def special_tokens(model_info: Mapping[str, Any]) -> dict[str, bool]:
    """The tokens that Ollama finds in any text that spells them, and whether each is a control token."""
    tokens, kinds = (model_info.get(f"tokenizer.ggml.{name}") or () for name in ("tokens", "token_type"))
    types = dict(zip(tokens, kinds, strict=False))
    control = {text for text, kind in types.items() if kind in (_UNKNOWN, _CONTROL) or TURN.fullmatch(text)}
    special = (text for text, kind in types.items() if text in control or kind == _USER_DEFINED)
    return {text: text in control and len(text) > 1 for text in special}


def is_too_long(error: RefusedError) -> bool:
    return "exceeds the context length" in str(error)


def loaded_context(connection: Connection, model: str) -> int | None:
    shape = {"models": [{"name": str, "context_length?": int}]}
    loaded = connection.call(f"{connection.root}/api/ps", shape=shape)["models"]
    return next((each.get("context_length") for each in loaded if each["name"] == model), None)


class Ollama(CompatibleServer):
    fields: ClassVar[Fields] = {
        **{name: field for name, field in LLAMA_CPP.items() if name != "tool_choice"},
        "schema": Field("format"),
        "think": None,
    }
    capabilities = Capabilities(logprobs=None, images=None)
    logprob_rule = raw_logprobs.ALWAYS_RAW

    def _context_length(self, config: ModelConfig) -> int | None:
        """Ollama picks it when it loads the model, which a request with no messages does."""
        report(Progress(f"Ollama is loading {self.model}"))
        self.extra |= {"num_ctx": config.n_ctx} if config.n_ctx else {}
        empty = {"model": self.model, "messages": [], "options": self.extra, **_WHOLE_PROMPT}
        self.connection.call(f"{self.connection.root}/api/chat", empty)
        shown = show(self.connection, self.model, verbose=True)
        self._controls = [text for text, is_control in special_tokens(shown["model_info"]).items() if is_control]
        listed = shown.get("capabilities") or ()
        self._splits_thinking = "thinking" in listed
        self.capabilities = replace(self.capabilities, images="vision" in listed if listed else None)
        return loaded_context(self.connection, self.model) or config.n_ctx

    def _control_spellings(self, text: str) -> list[str]:
        own = [each for each in self._controls if each in text] if self._controls else usual_spellings(text)
        return own + _IMAGE_PLACE.findall(text)

    def _stream(self, request: Request, reply: Reply) -> Iterator[Step | Report]:
        try:
            yield from self._answer(request, reply)
        except RefusedError as error:
            if "does not support tools" in str(error):
                raise InputError(_IGNORES_TOOLS) from None
            if not is_too_long(error):
                raise
            raise InputError(
                f"The prompt does not fit in a context of {self.info.n_ctx} tokens. "
                "Shorten it, or load the model with a larger n_ctx."
            ) from None

    def _format_after(self, prompt: str, request: Request) -> ReplyFormat:
        """Ollama's own template made the prompt, which may not be the one that was asked for."""
        last = text_of(request.messages[-1]["content"]).strip()
        if is_continued(request.prompt) and not (last and prompt.rstrip().endswith(last)):
            raise InputError(NOT_CONTINUED)
        # Some of its templates show the tools only while the user's turn is the last.
        names = [tool["function"]["name"] for tool in request.config.tools or ()]
        if prompt and request.messages[-1]["role"] == "user" and not all(name in prompt for name in names):
            raise InputError(_IGNORES_TOOLS)
        known = format_after(ReplyFormat(), prompt)
        if known.begins and request.config.constraint and not (self._splits_thinking and request.config.think):
            raise InputError(
                "Ollama's template for this model opens a thought, so the schema would hold that and not the answer. "
                "Pass think=True if Ollama lists it as a model that thinks, or load its GGUF file with nbkit."
            )
        return ReplyFormat() if self._splits_thinking else known

    def _answer(self, request: Request, reply: Reply) -> Iterator[Step | Report]:
        config = request.config
        options = {**self._body(config), "repeat_last_n": self.info.n_ctx or -1, "num_predict": config.max_tokens}
        body = {"format": options.pop("format")} if "format" in options else {}  # the one field outside of options
        options |= self.extra
        body |= {"model": self.model, "options": options, **_WHOLE_PROMPT}
        if config.raw:
            url = f"{self.connection.root}/api/generate"
            body |= {"prompt": raw_text(request.prompt or "", config, "raw is set"), "raw": True}
        else:
            url = f"{self.connection.root}/api/chat"
            think = False if config.think is None and config.constraint and self._splits_thinking else config.think
            body |= {"messages": ollama_messages(request.messages)} | ({} if think is None else {"think": think})
            body |= {"tools": sent_tools(config.tools)} if config.tools else {}
            rendering = {**body, "_debug_render_only": True, "stream": False, "options": {**options, "num_predict": 1}}
            rendered = self.connection.call(url, rendering, request, shape=_RENDERED)
            prompt = (rendered.get("_debug_info") or {}).get("rendered_template")
            reply.format = self._format_after(prompt or "", request)
            yield Report(prompt=prompt, reply_format=reply.format)
        calls = config.tools and OllamaCalls(reply, config.tools)
        if calls:
            yield reply.with_calls(CALL_TAGS)
        last: dict[str, Any] = {}
        body |= {"logprobs": True, "top_logprobs": max(1, config.top_logprobs)}
        text = {"response": str} if config.raw else {"message": _MESSAGE}
        for last in self.connection.events(url, body, request, {**text, **_EVENT}):
            message = {"content": last["response"], "thinking": last.get("thinking")} if config.raw else last["message"]
            steps = [listed_step(entry, config.top_logprobs) for entry in last.get("logprobs") or []]
            said = message["content"], steps, message.get("thinking") or ""
            yield from calls.add(*said, message.get("tool_calls") or ()) if calls else self._add_chunk(reply, *said)
        yield from calls.end() if calls else ()
        # It does not say how much of the prompt was cached, so its prompt time would give a wrong speed.
        facts = Report(
            prompt_tokens=last.get("prompt_eval_count"),
            decoding_speed=speed(last.get("eval_count"), (last.get("eval_duration") or 0) / 1e9),
        )
        yield from reply.end(last.get("done_reason"), last.get("eval_count"), facts)
