"""Which weights a server has under a name. It is asked each time, since it may have been restarted with others."""

from __future__ import annotations

from contextlib import suppress

from nbkit.engines.runner import BackendRunner, Runner
from nbkit.engines.servers.compatible import CompatibleServer, find_model, route_url
from nbkit.engines.servers.connection import RefusedError
from nbkit.engines.servers.llama_server import LlamaServer, describe
from nbkit.engines.servers.ollama import Ollama


def served(runner: Runner) -> list[object]:
    """Facts that survive a restart with the same weights. `created` is not one: it is often the present time."""
    if not (isinstance(runner, BackendRunner) and isinstance(server := runner.backend, CompatibleServer)):
        return []
    connection = server.connection
    entry = find_model(connection, server.model)
    facts = [entry.get(name) for name in ("root", "parent", "owned_by")]
    if isinstance(server, LlamaServer):
        props, meta = describe(connection, entry)
        facts += [props.get("model_path"), props.get("chat_template"), meta]
        with suppress(RefusedError):  # a proxy may not pass it on
            adapters = connection.call(route_url(connection, entry, "lora-adapters"), shape=[dict])
            facts += [[each.get("path"), each["scale"]] for each in adapters if each.get("scale")]
    elif entry.get("owned_by") == "lemonade":
        facts += [entry.get(name) for name in ("recipe", "checkpoints", "size")]
    elif isinstance(server, Ollama):
        shape = {"models": [{"name": str, "digest": str}]}
        with suppress(RefusedError):
            listed = connection.call(f"{connection.root}/api/tags", shape=shape)["models"]
            facts += [each["digest"] for each in listed if each["name"] == server.model]
    else:
        facts.append(entry.get("meta"))
    return facts
