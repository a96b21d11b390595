"""Lemonade Server, for a model that it runs on llama.cpp. It passes on llama-server's OpenAI routes, and no others."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from nbkit.core import checks
from nbkit.core.config import GenerationConfig, ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.progress import Progress, report
from nbkit.core.schemas.reading import Node, nodes
from nbkit.decoding.control_tokens import refuse_forged
from nbkit.decoding.detokenizer import Step
from nbkit.engines.backend import Capabilities, Report, Request
from nbkit.engines.servers import raw_logprobs
from nbkit.engines.servers.compatible import CompatibleServer
from nbkit.engines.servers.connection import RefusedError
from nbkit.engines.servers.fields import LLAMA_CPP, Field, Fields
from nbkit.engines.servers.llama_server import SAMPLERS, gbnf
from nbkit.engines.servers.replies import Reply
from nbkit.engines.servers.shapes import checked

_ENTRY = {"labels?": [str], "checkpoints?": dict, "max_context_window?": int}
_HEALTH = {"all_models_loaded?": [{"model_name": str, "checkpoint?": str, "recipe_options?": {"ctx_size?": int}}]}
_WITH_TOOLS = "Lemonade sends no logprobs with tools, so the text is not tinted."
_SORTED = "Lemonade sorts this schema's fields by name, so the model wrote some of them in that order."


def runs_llama_cpp(model: Mapping[str, Any]) -> bool:
    """Its other recipes, such as those for an NPU or a hosted service, take other fields."""
    return model.get("owned_by") == "lemonade" and model.get("recipe") == "llamacpp"


def keeping_order(schema: Node) -> Node:
    """Lemonade sorts the keys of every JSON object, and so a schema's fields. llama.cpp also reads them from a list."""
    schema = copy.deepcopy(dict(schema))
    found = [node for _, node in nodes(schema)]
    # llama.cpp does not look into an allOf inside another, and a reference to a field would lose its target.
    if any("allOf" in node or "/properties/" in str(node.get("$ref")) for node in found):
        return schema
    for node in filter(_would_be_sorted, found):
        if node.get("additionalProperties", False) is False:
            node.pop("additionalProperties", None)  # it allows no others under allOf
            fields = {name: {"properties": {name: field}} for name, field in node.pop("properties").items()}
            required = node.get("required", ())
            node["allOf"] = [field if name in required else {"anyOf": [field]} for name, field in fields.items()]
    return schema


def _would_be_sorted(node: Node) -> bool:
    return (names := list(node.get("properties", ()))) != sorted(names)


def _template_variables(config: GenerationConfig) -> dict[str, Any]:
    return {**({} if config.think is None else {"enable_thinking": config.think}), **(config.template_args or {})}


class Lemonade(CompatibleServer):
    fields: ClassVar[Fields] = {
        **LLAMA_CPP,
        "schema": Field("json_schema", keeping_order),  # its completions route ignores response_format
        "grammar": Field("grammar", gbnf),
        **dict.fromkeys(("think", "template_args")),
    }
    capabilities = Capabilities(logprobs=True, images=None, audio=None)
    logprob_rule = raw_logprobs.ALWAYS_RAW

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        checks.flag("On Lemonade, think", config.think or False)
        if "chat_template_kwargs" in self.extra and _template_variables(config):
            raise InputError("engine_args has chat_template_kwargs, which would replace these. Load without it.")
        return super().settle(config, asked)

    def _context_length(self, config: ModelConfig) -> int | None:
        """A model that is loaded is left as it is: a request to load it would undo the options that it was given."""
        entry = checked(self.entry, _ENTRY, f"{self.connection.api}/models")
        trained = entry.get("max_context_window")
        if trained and (config.n_ctx or 0) > trained:
            raise InputError(f"n_ctx is {config.n_ctx}, but this model's context ends at {trained}. Lower n_ctx.")
        if (options := self._loaded_options()) is None or config.n_ctx not in (None, options.get("ctx_size")):
            self._load({**(options or {}), **({"ctx_size": config.n_ctx} if config.n_ctx else {})})
            options = self._loaded_options() or {}
        if (size := options.get("ctx_size") or 0) > 0:
            self.extra.setdefault("ctx_size", size)  # for when another model has taken its place, and it loads again
        if "vision" in (entry.get("labels") or ()):
            self.capabilities = replace(self.capabilities, images=True)
        elif not (entry.get("checkpoints") or {}).get("mmproj"):
            self.capabilities = replace(self.capabilities, images=False, audio=False)
        return int(min(size, trained or size)) if size > 0 else None

    def _load(self, options: Mapping[str, Any]) -> None:
        report(Progress(f"Lemonade is loading {self.model}"))
        try:
            self.connection.call(f"{self.connection.api}/load", {**options, "model_name": self.model})
        except RefusedError as error:
            if error.status < 500:
                raise
            raise LoadError(f"Lemonade did not load {self.model}: {error}") from None

    def _loaded_options(self) -> dict[str, Any] | None:
        loaded = self.connection.call(f"{self.connection.api}/health", shape=_HEALTH).get("all_models_loaded") or []
        named = [each for each in loaded if each["model_name"] == self.model]
        aliased = [each for each in loaded if each.get("checkpoint") == self.entry.get("checkpoint", "")]
        return next((each.get("recipe_options") or {} for each in named or aliased), None)

    def _body(self, config: GenerationConfig) -> dict[str, Any]:
        return super()._body(config) | {"samplers": SAMPLERS}

    def _require_plain_text(self, request: Request) -> None:
        super()._require_plain_text(request)
        refuse_forged([dict(request.config.template_args or {})], False, self._control_spellings, "this server")

    def _chat_fields(self, request: Request, reply: Reply) -> dict[str, Any]:
        variables = _template_variables(request.config)
        return super()._chat_fields(request, reply) | ({"chat_template_kwargs": variables} if variables else {})

    def _read(self, route: str, body: dict[str, Any], request: Request, reply: Reply) -> Iterator[Step | Report]:
        whole_context = {"repeat_last_n": self.info.n_ctx or -1}
        return super()._read(route, body | whole_context, request, reply)

    def _stream(self, request: Request, reply: Reply) -> Iterator[Step | Report]:
        config = request.config
        if config.tools:
            reply.without_logprobs = _WITH_TOOLS
        if config.schema is not None and any(_would_be_sorted(node) for _, node in nodes(keeping_order(config.schema))):
            yield Report(note=_SORTED)
        try:
            yield from super()._stream(request, reply)
        except RefusedError as error:
            if "exceeds the available context size" not in str(error):
                raise
            raise InputError(
                f"The prompt does not fit in a context of {self.info.n_ctx} tokens. "
                "Shorten it, or load the model with a larger n_ctx."
            ) from None
