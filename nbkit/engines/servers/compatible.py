"""Any server with OpenAI's chat and completions routes. The known kinds of server build on this."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar
from urllib.parse import quote

from nbkit.core.calls.usual_formats import CALL_TAGS
from nbkit.core.config import GenerationConfig, ModelConfig
from nbkit.core.errors import InputError, LoadError, did_you_mean
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import is_continued, text_of
from nbkit.core.options import derive
from nbkit.core.thinking import ReplyFormat
from nbkit.decoding.control_tokens import refuse_forged, usual_spellings
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.prompts import raw_text
from nbkit.engines.backend import Backend, Capabilities, Report, Request
from nbkit.engines.servers import parsed_calls, raw_logprobs
from nbkit.engines.servers.connection import DONE, Connection, MissingRouteError, RefusedError
from nbkit.engines.servers.fields import OPENAI, Fields, body_of
from nbkit.engines.servers.messages import openai_messages
from nbkit.engines.servers.replies import LOGPROBS, TIMINGS, Reply, steps_in, timings_report
from nbkit.engines.servers.shapes import unexpected

_PER_REQUEST = ("max_tokens", "n_predict", "num_predict", "logprobs", "top_logprobs", "messages", "prompt", "stream")
_DELTA = {"content?": str, "reasoning_content?": str, "reasoning?": str, "tool_calls?": parsed_calls.DELTAS}
_EVENT = {
    "choices?": [{"delta?": _DELTA, "message?": _DELTA, "text?": str, "finish_reason?": str, "logprobs?": LOGPROBS}],
    "usage?": {"prompt_tokens?": int, "completion_tokens?": int, "prompt_tokens_details?": {"cached_tokens?": int}},
    "timings?": TIMINGS,
}
NOT_CONTINUED = (
    "The messages end with the assistant's, and this server cannot be relied on to carry that turn on. "
    "End them with the user's, or write the prompt yourself and pass raw=True."
)
WITH_TOOLS = "Serve a model that was trained for tools, with a chat template that takes them."
_PROBE_PROMPT = "Say any word."
_SHORTEST_CONTEXT = 128
Server = TypeVar("Server")


def connect(kind: Callable[..., Server], url: str, config: ModelConfig, key: str | None = None) -> Server:
    """Find the model at `url`, and call `kind(connection, model, config)`. What that returns owns the connection."""
    connection = Connection(url, config, key)
    try:
        return kind(connection, find_model(connection, config.model), config)
    except BaseException:
        connection.close()
        raise


def find_model(connection: Connection, wanted: str | None) -> dict[str, Any]:
    """The server's entry for the model, which also tells what kind of server it is."""
    try:
        listing = connection.call(f"{connection.api}/models", shape={"data": ([{"id": str}], type(None))})
    except MissingRouteError:
        if wanted:
            return {"id": wanted}
        raise
    models: dict[str, dict[str, Any]] = {entry["id"]: entry for entry in listing["data"] or []}
    if wanted is None and len(models) == 1:
        return next(iter(models.values()))
    if wanted and (found := models.get(wanted) or models.get(f"{wanted}:latest")):
        return found
    for entry in models.values():
        aliased = isinstance(aliases := entry.get("aliases"), list) and wanted in aliases
        # llama-server answers to any name, unless it is a router.
        if entry.get("owned_by") == "llamacpp" and (aliased or (len(models) == 1 and not is_routed(entry))):
            return entry
    problem = f"has no model {wanted}.{did_you_mean(wanted, models)}" if wanted else f"has {len(models)} models."
    cure = f"Pass model= (--model) with one of: {', '.join(list(models)[:20])}" if models else "Load one there first"
    raise LoadError(f"{connection.root} {problem} {cure}.")


def is_routed(model: Mapping[str, Any]) -> bool:
    """Whether llama-server lists this model as a router does, which loads it on demand."""
    return "status" in model


def route_url(connection: Connection, model: Mapping[str, Any], route: str) -> str:
    """The URL for a GET. A router needs the model in the query, as there is no body."""
    return f"{connection.root}/{route}" + (f"?model={quote(model['id'], safe='')}" if is_routed(model) else "")


class CompatibleServer(Backend):
    fields: ClassVar[Fields] = OPENAI
    capabilities = Capabilities(logprobs=None, images=None, audio=None, detail=True, options=frozenset(fields))
    logprob_rule = raw_logprobs.UNKNOWN
    note: str | None = None
    """A note for the first answer."""
    _shows_tools = False
    """The model is known to see the tools that the server is sent."""

    def __init_subclass__(cls) -> None:
        """A kind of server honours exactly the options in its `fields`."""
        cls.capabilities = replace(cls.capabilities, options=frozenset(cls.fields))

    def __init__(self, connection: Connection, model: Mapping[str, Any], config: ModelConfig) -> None:
        self.connection = connection
        self.entry, self.model = model, model["id"]
        self.concurrency = config.n_seq_max or 8
        self.extra = dict(config.engine_args or {})
        """Fields that the caller wants in every request."""
        if taken := self.extra.keys() & {*self._body(GenerationConfig(seed=0)), *_PER_REQUEST}:
            raise InputError(f"nbkit sends {min(taken)} with each request. Pass it to generate, not in engine_args.")
        self.logprob_check = raw_logprobs.LogprobCheck(self.logprob_rule)
        n_ctx = self._context_length(config)
        if config.n_ctx and n_ctx != config.n_ctx:
            raise InputError(f"The server's context is {n_ctx or 'unknown'}, whatever n_ctx says. Leave n_ctx out.")
        self.info = ModelInfo(
            source=self.model, backend=config.backend or "openai", device=connection.root, n_ctx=n_ctx
        )

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        config = super().settle(config, asked)
        if config.tools and (both := self.extra.keys() & {"tools", "tool_choice"}):
            raise InputError(f"engine_args has {min(both)}, which would take the place of these. Load without it.")
        if not (reason := self.logprob_check.ruled_out(self._stages(config))):
            return config
        if "top_logprobs" in asked and config.top_logprobs:
            raise InputError(f"{reason} Or leave out top_logprobs.")
        return derive(config, top_logprobs=0)

    def stream(self, request: Request) -> Iterator[Step | Report]:
        reply = Reply(request.config, self.info.n_ctx, ReplyFormat() if request.config.raw else None)
        reply.without_logprobs = self.logprob_check.ruled_out(self._stages(request.config))
        note, self.note = self.note, None
        yield Report(note=note)
        self._require_plain_text(request)
        if request.config.constraint:
            from nbkit.decoding.grammars import compiled  # llguidance is slow to import

            compiled(request.config)  # its errors say where the fault is, which a server's seldom do
        try:
            yield from self._stream(request, reply)
        except RefusedError as error:
            refused_logprobs = error.status in (400, 422, 501) and "logprobs" in str(error).lower()
            usual = request.config.top_logprobs == GenerationConfig.top_logprobs
            if not (refused_logprobs and usual and type(self) is CompatibleServer):
                raise
            reply.without_logprobs = f"The text is not tinted, because the server refused logprobs: {error}"
            self.capabilities = replace(self.capabilities, logprobs=False)
            yield from self._stream(request, reply)

    def close(self) -> None:
        self.connection.close()

    def _context_length(self, config: ModelConfig) -> int | None:
        return None

    def _require_plain_text(self, request: Request) -> None:
        raw = request.config.raw
        refuse_forged(request.prompt if raw else request.messages, raw, self._control_spellings, "this server")
        refuse_forged(list(request.config.tools or ()), False, self._control_spellings, "this server")

    def _control_spellings(self, text: str) -> list[str]:
        return usual_spellings(text)

    def _chat_fields(self, request: Request, reply: Reply) -> dict[str, Any]:
        if is_continued(request.prompt):
            raise InputError(NOT_CONTINUED)
        return parsed_calls.tool_fields(request.config)

    def _stream(self, request: Request, reply: Reply) -> Iterator[Step | Report]:
        config = request.config
        wanted = not reply.without_logprobs or self.capabilities.token_ids  # ids come with the logprobs
        n_top = max(1, config.top_logprobs)  # some servers send nothing for 0
        if config.raw:
            body: dict[str, Any] = {"prompt": raw_text(request.prompt or "", config, "raw is set")}
            body |= {"logprobs": n_top} if wanted else {}
        else:
            body = {"messages": openai_messages(request.messages, config.detail), **self._chat_fields(request, reply)}
            body |= {"logprobs": True, "top_logprobs": n_top} if wanted else {}
            calling = "tools" in body and config.tool_choice != "none"
            yield reply.with_calls(CALL_TAGS) if calling else Report(reply_format=reply.format)
        yield from self._read("completions" if config.raw else "chat/completions", body, request, reply)

    def _read(self, route: str, body: dict[str, Any], request: Request, reply: Reply) -> Iterator[Step | Report]:
        config = request.config
        body = {"max_tokens": config.max_tokens, **self._body(config), **body, **self.extra}
        finish, calls = None, parsed_calls.CallWriter()
        usage: dict[str, Any] = {}
        timings: dict[str, Any] = {}
        for event in self._verified_events(route, body, request, reply):
            if event is DONE:
                finish = finish or "stop"
            usage, timings = event.get("usage") or usage, event.get("timings") or timings
            for choice in (event.get("choices") or [])[:1]:
                delta = choice.get("delta") or choice.get("message") or {}
                finish = choice.get("finish_reason") or finish
                text = delta.get("content") or choice.get("text") or ""
                thinking = delta.get("reasoning_content") or delta.get("reasoning") or ""
                steps = self._steps(choice, config.top_logprobs)
                if deltas := config.tools and delta.get("tool_calls"):
                    yield from self._add_chunk(reply, text, [], thinking)
                    yield from reply.add_calls(calls.add(deltas), steps)
                else:
                    yield from self._add_chunk(reply, text, steps, thinking, ended=finish in ("stop", "tool_calls"))
        if "tools" in body and finish is not None:
            finished = finish in ("stop", "tool_calls")
            yield from reply.add_calls(calls.end(finished), [])
            self._shows_tools |= bool(calls.names)
            self._require_tools_shown(request)
            parsed_calls.require_choice_kept(config, calls.names, finished)
        facts = timings_report(timings, usage.get("prompt_tokens"))
        if facts.cached_tokens is None:
            facts = replace(facts, cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
        _require_whole_prompt(request, (facts.prompt_tokens or 0) + (facts.cached_tokens or 0))
        yield from reply.end(finish, usage.get("completion_tokens"), facts)

    def _require_tools_shown(self, request: Request) -> None:
        """A server may drop the tools, or its template ignore them. Then a long one adds nothing to a prompt."""
        if self._shows_tools or request.config.tool_choice == "none":
            return
        body = {**self.extra, "messages": [{"role": "user", "content": _PROBE_PROMPT}], "max_tokens": 1}
        read = 0
        with suppress(RefusedError):
            for event in self._events("chat/completions", {**body, "tools": [parsed_calls.PROBE_TOOL]}, request):
                read = (event.get("usage") or {}).get("prompt_tokens") or read
        if 0 < read < parsed_calls.PROBE_WORDS:
            raise InputError(f"This server leaves tools out of the prompt, so the model never saw them. {WITH_TOOLS}")
        self._shows_tools = True

    def _events(self, route: str, body: Mapping[str, Any], request: Request) -> Generator[dict[str, Any]]:
        url = f"{self.connection.api}/{route}"
        streaming = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        keys: set[str] = set()
        for event in self.connection.events(url, {**body, **streaming}, request, _EVENT):
            keys.update(event)
            yield event
        if keys and "choices" not in keys:
            raise unexpected(url, "choices is missing")

    def _verified_events(
        self, route: str, body: Mapping[str, Any], request: Request, reply: Reply
    ) -> Iterator[dict[str, Any]]:
        """Probes run when the first logprobs arrive, so a server that sends none is never probed."""
        stages = self._stages(request.config)
        reply.without_logprobs = reply.without_logprobs or self.logprob_check.failed(stages)
        events = self._events(route, body, request)
        try:
            for event in events:
                if not reply.without_logprobs and (first := _first_step(event)):
                    if probes := self.logprob_check.probes_needed(stages, first):
                        if not reply.begun:  # send it again later: the server may take one request at a time
                            events.close()
                            events = self._events(route, body, request)
                        self.logprob_check.run_probes(probes, first, partial(self._probe, route, request))
                    reply.without_logprobs = self.logprob_check.failed(stages)
                    if reply.begun or not probes:
                        yield event
                    break
                yield event
            yield from events
        finally:
            events.close()

    def _probe(self, route: str, request: Request, fields: Mapping[str, Any]) -> Step | None:
        """The first token of a fixed prompt, with every stage of sampling off but those in `fields`."""
        body: dict[str, Any] = {name: value for name, value in self.extra.items() if not raw_logprobs.stage_of(name)}
        body |= self._body(GenerationConfig(temperature=1, top_k=None, top_p=None, seed=0))
        if route == "completions":
            body |= {"prompt": _PROBE_PROMPT, "logprobs": 5}
        else:
            body |= {"messages": [{"role": "user", "content": _PROBE_PROMPT}], "logprobs": True, "top_logprobs": 5}
        try:
            with closing(self._events(route, {**body, **fields, "max_tokens": 1}, request)) as events:
                step = next(filter(None, map(_first_step, events)), None)
        except RefusedError as error:
            if error.status not in (400, 422) and not isinstance(error, MissingRouteError):
                raise
            return None
        # A chat's first token may be thinking, which comes without logprobs.
        return step if step or route == "completions" else self._probe("completions", request, fields)

    def _stages(self, config: GenerationConfig) -> list[str]:
        return raw_logprobs.stages_in({**self._body(config), **self.extra, "constraint": config.constraint})

    def _add_chunk(
        self, reply: Reply, text: str, steps: list[Step], thinking: str = "", *, ended: bool = False
    ) -> Iterator[Step | Report]:
        """The first text of an answer shows whether there are logprobs. Its thinking may have none."""
        ready = list(reply.add(text, steps, thinking, ended=ended))
        if reply.has_text and not self.capabilities.logprobs and not reply.without_logprobs:
            self.capabilities = replace(self.capabilities, logprobs=reply.has_logprobs)
        yield from ready

    def _steps(self, choice: Mapping[str, Any], n_top: int) -> list[Step]:
        return steps_in(choice.get("logprobs"), n_top)

    def _body(self, config: GenerationConfig) -> dict[str, Any]:
        return body_of(config, self.fields)


def _require_whole_prompt(request: Request, tokens_read: int) -> None:
    """Some servers cut a long prompt and say nothing. A word takes at least one token, so their count shows it."""
    if isinstance(request.prompt, tuple) or tokens_read < _SHORTEST_CONTEXT:
        return
    kept = (each for each in request.messages if each["role"] != "assistant")  # templates drop old thoughts
    if (words := sum(len(text_of(each["content"]).split()) for each in kept)) > tokens_read:
        raise InputError(
            f"The server cut the prompt: it read {tokens_read:,} tokens of {words:,} words. "
            "Shorten it, or give the server a larger context."
        )


def _first_step(event: Mapping[str, Any]) -> Step | None:
    steps = (step for choice in (event.get("choices") or [])[:1] for step in steps_in(choice.get("logprobs"), 5))
    return next((step for step in steps if step.logprob is not None), None)
