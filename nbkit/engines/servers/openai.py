"""The `openai` backend: find out what kind of server a URL is, and use the most that it offers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbkit.core.config import ModelConfig
from nbkit.core.errors import EngineError
from nbkit.engines.servers import raw_logprobs
from nbkit.engines.servers.compatible import CompatibleServer
from nbkit.engines.servers.connection import Connection, MissingRouteError, RefusedError
from nbkit.engines.servers.lemonade import Lemonade, runs_llama_cpp
from nbkit.engines.servers.llama_server import LlamaServer
from nbkit.engines.servers.mindie import MindIE
from nbkit.engines.servers.ollama import Ollama
from nbkit.engines.servers.vllm import Vllm

_BY_OWNER: dict[str, type[CompatibleServer]] = {"llamacpp": LlamaServer, "vllm": Vllm, "MindIE Server": MindIE}


def open_server(connection: Connection, model: Mapping[str, Any], config: ModelConfig) -> CompatibleServer:
    if (kind := server_kind(connection, model)) is CompatibleServer:
        return _generic(connection, model, config, "/api/version was refused.")
    try:
        return kind(connection, model, config)
    except MissingRouteError as error:  # behind a proxy, a known server's own routes may be out of reach
        return _generic(connection, model, config, str(error))


def server_kind(connection: Connection, model: Mapping[str, Any]) -> type[CompatibleServer]:
    if kind := _BY_OWNER.get(str(model.get("owned_by"))):
        return kind
    if runs_llama_cpp(model):
        return Lemonade
    if ":" in model["id"]:  # Ollama's names always have a tag
        try:
            connection.call(f"{connection.root}/api/version", shape={"version": str})
            return Ollama
        except EngineError as error:
            if _is_ollamas(model) and not isinstance(error, RefusedError):
                raise
    return CompatibleServer


def _generic(connection: Connection, model: Mapping[str, Any], config: ModelConfig, why: str) -> CompatibleServer:
    """Through the OpenAI routes alone, with what is known of this kind of server's logprobs."""
    server, owner = CompatibleServer(connection, model, config), str(model.get("owned_by"))
    if owner == "sglang":
        server.logprob_check = raw_logprobs.LogprobCheck(raw_logprobs.SGLANG)
        server.extra.setdefault("repetition_penalty", 1)  # or the model's own would apply, and reach the logprobs
    elif kind := Ollama if _is_ollamas(model) else _BY_OWNER.get(owner):
        server.logprob_check = raw_logprobs.LogprobCheck(kind.logprob_rule)
        server.note = f"Only this server's OpenAI routes are used, which offer less than its own: {why}"
    return server


def _is_ollamas(model: Mapping[str, Any]) -> bool:
    return model.get("owned_by") == "library" and ":" in model["id"]
