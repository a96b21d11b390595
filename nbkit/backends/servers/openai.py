"""The `openai` backend: find out what kind of server a URL is, and use the most that it offers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbkit.backends.runner import BackendRunner, Runner
from nbkit.backends.servers import rawness
from nbkit.backends.servers.compatible import CompatibleServer, find_model
from nbkit.backends.servers.connection import Connection, MissingRouteError, RefusedError
from nbkit.backends.servers.llama_server import LlamaServer
from nbkit.backends.servers.mindie import MindIE
from nbkit.backends.servers.ollama import Ollama
from nbkit.backends.servers.vllm import Vllm
from nbkit.backends.sources import Source
from nbkit.core.config import ModelConfig
from nbkit.core.errors import EngineError

DECLARED = {
    "openai: llama-server": LlamaServer.capabilities,
    "openai: Ollama": Ollama.capabilities,
    "openai: any other": CompatibleServer.capabilities,
}
_BY_OWNER: dict[str, type[CompatibleServer]] = {"llamacpp": LlamaServer, "vllm": Vllm, "MindIE Server": MindIE}


def open_backend(source: Source, config: ModelConfig) -> Runner:
    connection = Connection(source.name, config)
    with connection.closing_on_error():
        model = find_model(connection, config.model)
        if (kind := server_kind(connection, model)) is CompatibleServer:
            return BackendRunner(_plain(connection, model, config, "/api/version was refused."))
        try:
            return BackendRunner(kind(connection, model, config))
        except MissingRouteError as error:  # behind a proxy, a known server's own routes may be out of reach
            return BackendRunner(_plain(connection, model, config, str(error)))


def server_kind(connection: Connection, model: Mapping[str, Any]) -> type[CompatibleServer]:
    if kind := _BY_OWNER.get(str(model.get("owned_by"))):
        return kind
    if ":" in model["id"]:  # Ollama's names always have a tag
        try:
            connection.call(f"{connection.root}/api/version", shape={"version": str})
        except EngineError as error:
            if _is_ollamas(model) and not isinstance(error, RefusedError):
                raise
        else:
            return Ollama
    return CompatibleServer


def _plain(connection: Connection, model: Mapping[str, Any], config: ModelConfig, why: str) -> CompatibleServer:
    """Through the OpenAI routes alone, with what is known of this kind of server's logprobs."""
    server, owner = CompatibleServer(connection, model, config), str(model.get("owned_by"))
    if owner == "sglang":
        server.rawness = rawness.Rawness(rawness.SGLANG)
        server.extra.setdefault("repetition_penalty", 1)  # or the model's own would apply, and reach the logprobs
    elif kind := Ollama if _is_ollamas(model) else _BY_OWNER.get(owner):
        server.rawness = rawness.Rawness(kind.rule)
        server.note = f"Only this server's OpenAI routes are used, which offer less than its own: {why}"
    return server


def _is_ollamas(model: Mapping[str, Any]) -> bool:
    return model.get("owned_by") == "library" and ":" in model["id"]
