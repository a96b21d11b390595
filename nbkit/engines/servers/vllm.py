"""The `vllm` backend: given a URL, connect; given a model, start vLLM's server first."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, ClassVar, TypeGuard

import numpy as np

from nbkit.core.audio import Audio
from nbkit.core.config import GenerationConfig, ModelConfig
from nbkit.core.errors import EngineError, InputError
from nbkit.core.messages import Message, is_continued, media_in, text_of
from nbkit.core.options import derive
from nbkit.core.templates.chat_format import ChatFormat
from nbkit.core.templates.probing import Variables
from nbkit.core.tokens import Alternative
from nbkit.decoding.control_tokens import is_bracketed
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.prompts import NO_ECHO, EncodedPrompt, PromptEncoder, attachments_of, require_room
from nbkit.decoding.scoring import ScoringPlan
from nbkit.engines.backend import Report, Request
from nbkit.engines.servers import raw_logprobs, vllm_process
from nbkit.engines.servers.compatible import connect
from nbkit.engines.servers.connection import Connection, RefusedError
from nbkit.engines.servers.fields import OPENAI, Field, Fields
from nbkit.engines.servers.messages import openai_messages
from nbkit.engines.servers.parsed_calls import sent_tools
from nbkit.engines.servers.replies import Reply, logprob_of, ranked, steps_in
from nbkit.engines.servers.shapes import checked, unexpected
from nbkit.engines.servers.tokenizing import WITH_MEDIA, RemoteVocabulary, TokenizingServer
from nbkit.engines.transformers.audio_limit import require_counted
from nbkit.engines.transformers.tokenizer import piece_bytes
from nbkit.sources.source import Source

_SEPARATOR = "a|nbkit|a"  # not byte tokens at its ends, which a lone byte beside them would garble
_START_UP_OPTIONS = ("dtype", "quant", "revision", "tensor_parallel_size", "gpu_memory_utilization")
_PROMPT_LOGPROBS = {"prompt_logprobs": [({str: {"logprob": float, "rank?": int}}, type(None))]}


def context_length(connection: Connection, model: Mapping[str, Any]) -> int:
    if model.get("max_model_len"):
        return int(checked(model, {"max_model_len": int}, f"{connection.api}/models")["max_model_len"])
    probe = {"model": model["id"], "prompt": "a"}
    return int(connection.call(f"{connection.root}/tokenize", probe, shape={"max_model_len": int})["max_model_len"])


class _Vocabulary(RemoteVocabulary):
    size = 2**31  # unknown; vLLM refuses an id that it does not have
    text_field = "prompt"
    chat_template: str | None = None

    def __init__(self, connection: Connection, model: str) -> None:
        super().__init__(connection, model)
        self.special_tokens: dict[str, str] = {}
        self._names: dict[int, str] = {}
        self._texts: dict[int, str] = {}
        self._separator = self.encode(_SEPARATOR)
        self._lead = self.decode(self._separator)
        self._between = self.decode(self._separator * 2).removeprefix(self._lead)

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        return self.tokenize(prompt=text, add_special_tokens=add_special)

    def tokenize(self, **body: object) -> list[int]:
        reply = self._post("tokenize", {"tokens": [int], "token_strs?": [str]}, return_token_strs=True, **body)
        self._names.update(zip(reply["tokens"], reply.get("token_strs") or [], strict=False))
        return list(reply["tokens"])

    def name(self, token: int) -> str:
        return self._names[token] if token in self._names else self.piece(token).decode(errors="replace")

    def is_special(self, token: int) -> bool:
        """vLLM lists none, but leaves them out of an answer if asked to."""
        only = {"prompt": [token], "allowed_token_ids": [token], "max_tokens": 1, "skip_special_tokens": True}
        url, shape = f"{self._connection.api}/completions", {"choices": [{"text": str}]}
        choices = self._connection.call(url, {"model": self._model, **only}, shape=shape)["choices"]
        return not any(choice["text"] for choice in choices)

    def piece(self, token: int) -> bytes:
        self.fetch([token])
        return piece_bytes(self._texts[token], self._names.get(token, "\ufffd"))

    def fetch(self, ids: Iterable[int]) -> None:
        """Fetch the texts of many tokens in one call, with a separator around each."""
        if new := [token for token in dict.fromkeys(ids) if token not in self._texts]:
            framed = [*self._separator, *(each for token in new for each in (token, *self._separator))]
            texts = self.decode(framed).removeprefix(self._lead).split(self._between)
            if len(texts) != len(new) + 1:
                raise unexpected(f"{self._connection.root}/detokenize", "the text is not that of the tokens sent")
            self._texts.update(zip(new, texts[:-1], strict=True))


class _Rendered(str):
    """A prompt with the server's own ids, which some tokenizers cannot make from its text."""

    ids: list[int]


class _Template(ChatFormat):
    """The server applies it, since it does not give it out."""

    def __init__(self, vocabulary: _Vocabulary, has_token: Callable[[str], bool]) -> None:
        super().__init__("", has_token)
        self._vocabulary = vocabulary

    def render(self, messages: list[Message], generation_prompt: bool, variables: Variables) -> str:
        body: dict[str, Any] = {"add_generation_prompt": generation_prompt, "chat_template_kwargs": variables}
        if _are_tools(tools := variables.get("tools")):  # this field also picks a model's template for tools
            body["tools"] = sent_tools(tools)
        try:
            ids = self._vocabulary.tokenize(messages=openai_messages(messages, "auto"), **body)
        except RefusedError as error:
            if error.status not in (400, 422, 500):
                raise
            raise InputError(str(error)) from None
        text = _Rendered(self._vocabulary.decode(ids))
        text.ids = ids
        return text


def _are_tools(value: object) -> TypeGuard[list[Any]]:
    """`template_args` may hold anything under that name."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(each, dict) and isinstance(each.get("function"), dict) for each in value)
    )


class _Encoder(PromptEncoder):
    vocabulary: _Vocabulary

    def __init__(self, vocabulary: _Vocabulary, n_ctx: int) -> None:
        super().__init__(vocabulary, n_ctx)
        self._template = _Template(vocabulary, self._has_token)
        try:
            self.has_template = bool(self._template.render([{"role": "user", "content": "a"}], True, {}))
        except InputError as error:
            if "chat template" not in str(error).lower():
                raise

    @property
    def template(self) -> ChatFormat:
        return self._template

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(ids)

    def _chat(self, messages: list[Message], config: GenerationConfig, scored: str | None) -> EncodedPrompt:
        self._check_length(sum(len(text_of(message["content"])) for message in messages))
        return super()._chat(messages, config, scored)

    def _rendered_ids(self, text: str) -> list[int]:
        return text.ids if isinstance(text, _Rendered) else self.tokenize(text)

    def _spelling(self, token: int) -> str:
        return self.vocabulary.name(token)

    def _is_special(self, token: int) -> bool:
        return is_bracketed(self._spelling(token)) and self.vocabulary.is_special(token)

    def _pieces(self, ids: Sequence[int]) -> list[bytes]:
        self.vocabulary.fetch(ids)
        return super()._pieces(ids)


class Vllm(TokenizingServer):
    fields: ClassVar[Fields] = {
        **OPENAI,
        "top_k": Field("top_k", off=-1),
        "min_p": Field("min_p"),
        "repetition_penalty": Field("repetition_penalty"),
        "min_tokens": Field("min_tokens", lambda count: count or None),
        "choices": Field("structured_outputs", lambda choices: {"choice": choices}),
        "regex": Field("structured_outputs", lambda regex: {"regex": regex}),
        "schema": Field("structured_outputs", lambda schema: {"json": schema}),
        "grammar": Field("structured_outputs", lambda grammar: {"grammar": grammar}),
        **dict.fromkeys(("think", "template_args")),
    }
    logprob_rule = raw_logprobs.VLLM

    def __init__(self, connection: Connection, model: Mapping[str, Any], config: ModelConfig) -> None:
        super().__init__(connection, model, config)
        self._vocabulary = _Vocabulary(connection, self.model)
        self.encoder = _Encoder(self._vocabulary, self.info.n_ctx or 0)
        self.resources = ExitStack()

    def close(self) -> None:
        super().close()
        self.resources.close()

    def _context_length(self, config: ModelConfig) -> int:
        return context_length(self.connection, self.entry)

    def _stream(self, request: Request, reply: Reply) -> Iterator[Step | Report]:
        self._require_whole_sounds(request)
        yield from super()._stream(request, reply)

    def _require_whole_sounds(self, request: Request) -> None:
        for sound in media_in(request.prompt, "audio"):  # vLLM says only in its log that it cut one
            with suppress(RefusedError):  # the request itself then says whether it fits
                require_counted(self._sound_tokens, len(sound.samples))

    def _sound_tokens(self, length: int) -> int:
        def count(*sounds: Audio) -> int:
            content = [{"type": "text", "text": "a"}, *({"type": "audio", "audio": sound} for sound in sounds)]
            messages = openai_messages([{"role": "user", "content": content}], "auto")
            return len(self._vocabulary.tokenize(messages=messages))

        return count(Audio(np.zeros(length, np.float32))) - count()

    def _complete(self, ids: Sequence[int], count: int, request: Request, reply: Reply) -> Generator[Step | Report]:
        config = request.config
        body = {**self._by_id(config, reply), "prompt": ids, "logprobs": max(1, config.top_logprobs)}
        body |= {"max_tokens": count, "min_tokens": min(count, config.min_tokens)}
        yield from self._read("completions", body, request, reply)

    def _chat_fields(self, request: Request, reply: Reply) -> dict[str, Any]:
        """For a prompt with media, to which nothing can be added after the server's template."""
        config = request.config
        framed = self.encoder.template.frame(self._without_media(request), config)
        if framed.completed or (config.constraint and framed.format.begins == "thought"):
            raise self.cannot("close or wait for a thought after an image or a sound")
        if config.constraint == "tool_choice":
            raise self.cannot("honour tool_choice after an image or a sound")
        reply.format, continued = framed.format, is_continued(request.prompt)
        return {
            **self._by_id(config, reply),
            "chat_template_kwargs": framed.variables,
            "add_generation_prompt": not continued,
            "continue_final_message": continued,
        }

    def _without_media(self, request: Request) -> list[Message]:
        texts = [{**each, "content": text_of(each["content"])} for each in request.messages]
        self.encoder.require_uncut(self.encoder.encode(texts, derive(request.config, system=None)).text, WITH_MEDIA)
        return texts

    def _by_id(self, config: GenerationConfig, reply: Reply) -> dict[str, Any]:
        """Tokens are asked for by id, since alternatives that are keyed by their text overwrite each other."""
        stops = () if reply.format and reply.format.closing else config.stop_ids  # it would stop in a thought
        if self.encoder.call_format(config):
            stops = (*stops, *sorted(self.encoder.end_ids(config)))
        body = {"return_tokens_as_token_ids": True, "skip_special_tokens": False, "stop_token_ids": stops}
        banned = self.encoder.banned_ids(config)
        return body | ({"logit_bias": {str(token): -100 for token in sorted(banned)}} if banned else {})

    def _steps(self, choice: Mapping[str, Any], n_top: int) -> list[Step]:
        logprobs = choice.get("logprobs") or {}
        for entry in logprobs.get("content") or []:  # the chat route: only `token` has the id
            for each in (entry, *(entry.get("top_logprobs") or [])):
                each.pop("bytes", None)
        steps = steps_in(logprobs, n_top)
        ids = [self._id(step.piece.decode()) for step in steps]
        self._vocabulary.fetch([*ids, *(self._id(other.text) for step in steps for other in step.top)])
        tops = ([self._alternative(other.text, other.logprob) for other in step.top] for step in steps)
        return [
            replace(step, id=token, piece=self._vocabulary.piece(token), top=top)
            for step, token, top in zip(steps, ids, tops, strict=True)
        ]

    def score(self, request: Request, text: str, echo: bool) -> Iterator[Step | Report]:
        """Media go only to the chat route, so the text is sent as an unfinished answer."""
        config = request.config
        if not attachments_of(request.prompt, config):
            yield from super().score(request, text, echo)
            return
        if echo:
            raise InputError(NO_ECHO)
        if config.raw:
            raise self.cannot("score a text after an image or a sound without its chat template")
        self._require_whole_sounds(request)
        texts, template = self._without_media(request), self.encoder.template
        plan = self.encoder.plan_scoring(text, texts, derive(config, system=None), False)
        space = self.encoder.space_before_answer(texts, config)
        fields: dict[str, Any] = {"add_generation_prompt": False, "continue_final_message": True}
        fields["chat_template_kwargs"] = template.frame(texts, config, text).variables

        def sent(messages: list[Message]) -> list[Message]:
            return openai_messages(_answered(messages, text.removeprefix(space)), "auto")

        if self._vocabulary.tokenize(messages=sent(texts), **fields) != plan.ids:
            raise InputError(
                "After an image or a sound, vLLM reads a text only as its chat template writes an answer, "
                "which would change this one. Use an in-process backend."
            )
        n_top, url = config.top_logprobs, f"{self.connection.api}/chat/completions"
        body = {"model": self.model, "messages": sent(request.messages), "max_tokens": 1, **fields}
        reply = self.connection.call(url, {**body, "prompt_logprobs": max(1, n_top)}, request, shape=_PROMPT_LOGPROBS)
        ids, rows = plan.ids[plan.first :], reply["prompt_logprobs"]
        yield Report(prompt=plan.prompt, prompt_tokens=len(rows), note=plan.note)
        for position, step in enumerate(self._scored_steps(ids, rows[-len(ids) :], n_top, url), plan.first):
            yield plan.place(step, position)

    def score_ids(self, plan: ScoringPlan, request: Request) -> Iterator[Step]:
        require_room(len(plan.ids), self.info.n_ctx or 0)  # it insists on generating one token
        n_top = request.config.top_logprobs
        body = {"model": self.model, "prompt": plan.ids, "max_tokens": 1, "prompt_logprobs": max(1, n_top)}
        url, first = f"{self.connection.api}/completions", max(plan.first, 1)
        choices = self.connection.call(url, body, request, shape={"choices": [_PROMPT_LOGPROBS]})["choices"]
        rows = choices[0]["prompt_logprobs"][first:] if choices else []
        yield from self._scored_steps(plan.ids[first:], rows, n_top, url)

    def _scored_steps(self, ids: list[int], rows: list[Any], n_top: int, url: str) -> Iterator[Step]:
        if len(rows) != len(ids) or any(str(token) not in (row or ()) for token, row in zip(ids, rows, strict=True)):
            raise unexpected(url, "prompt_logprobs lacks a token of the prompt")
        self._vocabulary.fetch(self._id(token) for row in rows for token in row)
        for token, row in zip(ids, rows, strict=True):
            top = [self._alternative(other, entry["logprob"]) for other, entry in row.items()]
            own = Step(piece=b"", logprob=logprob_of(row[str(token)]["logprob"]), rank=row[str(token)].get("rank"))
            if not raw_logprobs.are_logprobs(ranked(own, top, 1)):
                raise EngineError(f"{raw_logprobs.NOT_LOGPROBS} Start it without that option.")
            yield ranked(own, top, n_top)

    def _id(self, name: str) -> int:
        if not (digits := name.removeprefix("token_id:")).isdecimal():
            raise unexpected(self.connection.api, f"the token {name[:40]!r} is not named by its id")
        return int(digits)

    def _alternative(self, name: str, logprob: float) -> Alternative:
        token = self._id(name)
        return Alternative(token, self._vocabulary.piece(token).decode(errors="backslashreplace"), logprob)


def _answered(messages: list[Message], text: str) -> list[Message]:
    """With the text as the assistant's answer, or after what there is of one."""
    if not is_continued(messages):
        return [*messages, {"role": "assistant", "content": text}]
    return [*messages[:-1], {**messages[-1], "content": text_of(messages[-1]["content"]) + text}]


def open_vllm(source: Source, config: ModelConfig) -> Vllm:
    if source.url is not None:
        for name in _START_UP_OPTIONS:
            if getattr(config, name) is not None:
                raise InputError(f"{name} is for a server that nbkit starts. Leave it out, or name a model instead.")
        return connect(Vllm, source.url, config)
    with ExitStack() as resources:
        url, key = resources.enter_context(vllm_process.serving(source, config))
        server = connect(
            Vllm, url, ModelConfig(backend="vllm", timeout=config.timeout, n_seq_max=config.n_seq_max), key
        )
        quant = config.quant or config.dtype
        server.info = replace(server.info, source=source.name, revision=source.revision, device=None, precision=quant)
        server.resources = resources.pop_all()
    return server
