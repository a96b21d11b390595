"""The `openai` backend: find out what kind of server a URL is, and use the most that it offers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nbkit.backends.runner import BackendRunner, Runner
from nbkit.backends.servers.compatible import CompatibleServer, find_model
from nbkit.backends.servers.connection import Connection, MissingRouteError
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
        # Behind a proxy, a known server's own routes may be out of reach.
        if (kind := server_kind(connection, model)) is not CompatibleServer:
            with suppress(MissingRouteError, KeyError, TypeError):
                return BackendRunner(kind(connection, model, config))
        return BackendRunner(CompatibleServer(connection, model, config))


def server_kind(connection: Connection, model: Mapping[str, Any]) -> type[CompatibleServer]:
    if kind := _BY_OWNER.get(model.get("owned_by", "")):
        return kind
    if ":" in model["id"]:  # Ollama's names always have a tag
        with suppress(EngineError, TypeError):
            if "version" in connection.call(f"{connection.root}/api/version"):
                return Ollama
    return CompatibleServer
