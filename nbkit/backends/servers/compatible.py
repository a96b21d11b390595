"""Any server with OpenAI's chat and completions routes. The known kinds of server build on this."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from nbkit.backends.base import Backend, Capabilities, Report, Request
from nbkit.backends.servers.connection import DONE, Connection, MissingRouteError, RefusedError
from nbkit.backends.servers.replies import Reply, steps_in, timings_report
from nbkit.backends.servers.wire import openai_messages
from nbkit.core.config import GenerationConfig, ModelConfig
from nbkit.core.errors import InputError, LoadError, did_you_mean
from nbkit.core.identity import ModelInfo
from nbkit.decoding.prompts import raw_text
from nbkit.decoding.transcript import Step

STANDARD = frozenset(
    {"temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "system", "raw", "top_logprobs", "schema"}
)
_PER_REQUEST = ("max_tokens", "n_predict", "num_predict", "logprobs", "top_logprobs", "messages", "prompt", "stream")
NO_LOGPROBS = "This server sent no logprobs, so the text is not tinted."


def find_model(connection: Connection, wanted: str | None) -> dict[str, Any]:
    """The server's entry for the model, which also tells what kind of server it is."""
    try:
        listing = connection.call(f"{connection.api}/models")
    except MissingRouteError:
        if wanted:
            return {"id": wanted}
        raise
    data = listing.get("data") if isinstance(listing, dict) else None
    models = {
        entry["id"]: entry for entry in data or [] if isinstance(entry, dict) and isinstance(entry.get("id"), str)
    }
    if wanted is None and len(models) == 1:
        return next(iter(models.values()))
    if found := models.get(wanted) or models.get(f"{wanted}:latest"):
        return dict(found)
    if len(models) == 1 and (only := next(iter(models.values()))).get("owned_by") == "llamacpp":
        return only  # llama-server answers to any name
    problem = f"has no model {wanted}.{did_you_mean(wanted, models)}" if wanted else f"has {len(models)} models."
    cure = f"Pass model= (--model) with one of: {', '.join(list(models)[:20])}" if models else "Load one there first"
    raise LoadError(f"{connection.root} {problem} {cure}.")


class CompatibleServer(Backend):
    capabilities = Capabilities(logprobs=None, images=None, audio=None, detail=True, options=STANDARD)

    def __init__(self, connection: Connection, model: Mapping[str, Any], config: ModelConfig) -> None:
        self.connection = connection
        self.model = model["id"]
        self.concurrency = config.n_seq_max or 8
        self.extra = dict(config.engine_args or {})
        """Fields that the caller wants in every request."""
        if taken := self.extra.keys() & {*self._sampling(GenerationConfig()), *_PER_REQUEST}:
            raise InputError(f"nbkit sends {min(taken)} with each request. Pass it to generate, not in engine_args.")
        n_ctx = self._context_length(model, config)
        if config.n_ctx and n_ctx != config.n_ctx:
            raise InputError(f"The server's context is {n_ctx or 'unknown'}, whatever n_ctx says. Leave n_ctx out.")
        self.info = ModelInfo(
            source=self.model, backend=config.backend or "openai", device=connection.root, n_ctx=n_ctx
        )

    def stream(self, request: Request) -> Iterator[Step | Report]:
        reply = Reply(request.config, self.info.n_ctx)
        if request.config.constraint:
            from nbkit.decoding.grammars import compiled

            compiled(request.config)  # its errors say where the fault is, which a server's seldom do
        try:
            yield from self._stream(request, reply)
        except RefusedError as error:
            refused_logprobs = error.status in (400, 422, 501) and "logprobs" in str(error).lower()
            usual = request.config.top_logprobs == GenerationConfig.top_logprobs
            if not (refused_logprobs and usual and type(self) is CompatibleServer):
                raise
            reply.without_logprobs = f"The text is not tinted, because the server refused logprobs: {error}"
            yield from self._stream(request, reply)

    def close(self) -> None:
        self.connection.close()

    def _context_length(self, model: Mapping[str, Any], config: ModelConfig) -> int | None:
        return None

    def _chat_fields(self, config: GenerationConfig) -> dict[str, Any]:
        return {}

    def _stream(self, request: Request, reply: Reply) -> Iterator[Step | Report]:
        config = request.config
        wanted = not reply.without_logprobs
        n_top = max(1, config.top_logprobs)  # some servers send nothing for 0
        body: dict[str, Any]
        if config.raw:
            route, body = "completions", {"prompt": raw_text(request.prompt or "", config, "raw is set")}
            body |= {"logprobs": n_top} if wanted else {}
        else:
            route, body = (
                "chat/completions",
                {"messages": openai_messages(request.messages, config.detail), **self._chat_fields(config)},
            )
            body |= {"logprobs": True, "top_logprobs": n_top} if wanted else {}
        yield from self._read(route, body, request, reply)

    def _read(self, route: str, body: dict[str, Any], request: Request, reply: Reply) -> Iterator[Step | Report]:
        config = request.config
        streaming = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        body = {
            "max_tokens": config.max_tokens,
            **self._sampling(config),
            **self._constraint(config),
            **body,
            **self.extra,
            **streaming,
        }
        finish = None
        usage: dict[str, Any] = {}
        timings: dict[str, Any] = {}
        for event in self.connection.events(f"{self.connection.api}/{route}", body, request):
            if event is DONE:
                finish = finish or "stop"
            usage, timings = event.get("usage") or usage, event.get("timings") or timings
            for choice in (event.get("choices") or [])[:1]:
                delta = choice.get("delta") or choice.get("message") or {}
                finish = choice.get("finish_reason") or finish
                text = delta.get("content") or choice.get("text") or ""
                thinking = delta.get("reasoning_content") or delta.get("reasoning") or ""
                steps = self._steps(choice, config.top_logprobs)
                yield from self._take(reply, text, steps, thinking, ended=finish == "stop")
        facts = replace(timings_report(timings), prompt_tokens=usage.get("prompt_tokens"))
        if facts.cached_tokens is None:
            facts = replace(facts, cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
        yield from reply.end(finish, usage.get("completion_tokens"), facts)

    def _take(
        self, reply: Reply, text: str, steps: list[Step], thinking: str = "", *, ended: bool = False
    ) -> Iterator[Step | Report]:
        """The first text of an answer shows whether there are logprobs. Its thinking may have none."""
        first = not reply.has_text
        ready = list(reply.take(text, steps, thinking, ended=ended))
        if first and reply.has_text and not reply.has_logprobs:
            yield Report(note=reply.without_logprobs or NO_LOGPROBS, chunked=True)
        if reply.has_text and not self.capabilities.logprobs:
            self.capabilities = replace(self.capabilities, logprobs=reply.has_logprobs)
        yield from ready

    def _steps(self, choice: Mapping[str, Any], n_top: int) -> list[Step]:
        return steps_in(choice.get("logprobs"), n_top)

    def _constraint(self, config: GenerationConfig) -> dict[str, Any]:
        if config.schema is None:
            return {}
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": config.schema}}}

    def _sampling(self, config: GenerationConfig) -> dict[str, Any]:
        """Every value that the server is known to take is sent, so that its own default does not apply."""
        greedy = config.top_p == 0
        return {
            "temperature": 0 if greedy else 1 if config.temperature is None else config.temperature,
            "top_p": config.top_p or 1,
            "presence_penalty": config.presence_penalty,
            "frequency_penalty": config.frequency_penalty,
            "seed": config.seed,
        }
