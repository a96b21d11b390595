"""Lemonade Server: the real one if NBKIT_TEST_LEMOND names its program, or else a stand-in. Both run llama-server."""

import json
import os
import shlex
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx

from nbkit.core.machine import cpu_count
from tests.support.http_stand_ins import StandIn
from tests.support.real_servers import N_CTX, llama_server_for, program
from tests.support.servers import free_port, serving

TRAINED_CONTEXT = 8192


@contextmanager
def lemonade(folder, **models):
    """Gives its URL. Each model is a GGUF file."""
    if not (lemond := os.environ.get("NBKIT_TEST_LEMOND")):
        with closing(_StandIn(folder, models)) as server, server.serving() as url:
            yield url
        return
    (folder / "models").mkdir()
    for name, file in models.items():
        (folder / "models" / f"{name}.gguf").symlink_to(file)
    alone = {"offline": True, "broadcast": False, "auto_check_model_updates": False, "no_fetch_executables": True}
    llama_cpp = {"backend": "cpu", "cpu_bin": str(program("llama-server")), "args": f"-t {cpu_count()} -np 1 -fa off"}
    places = {"host": "127.0.0.1", "port": free_port(), "extra_models_dir": str(folder / "models")}
    settings = {**alone, **places, "models_dir": str(folder / "hub"), "inhibit_suspend": False, "ctx_size": N_CTX}
    (folder / "config.json").write_text(json.dumps({"config_version": 2, **settings, "llamacpp": llama_cpp}))
    url = f"http://127.0.0.1:{places['port']}"
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)}
    with serving([lemond, folder], f"{url}/v1/models", folder / "log", env=env):
        yield url


class _StandIn(StandIn):
    """As Lemonade 11.7 was seen to behave. It holds one model at a time, and loads another when a request names it."""

    def __init__(self, folder, models):
        super().__init__()
        self.folder, self.models = folder, models
        self.loaded, self.running, self.lock = None, ExitStack(), threading.Lock()

    def close(self):
        self.running.close()

    def answer(self, method, path, body, handler):
        route = path.removeprefix("/api").removeprefix("/v1")
        if route == "/models":
            shared = {"owned_by": "lemonade", "recipe": "llamacpp", "max_context_window": TRAINED_CONTEXT}
            files = {name: str(file) for name, file in self.models.items()}
            entries = [{"id": name, "checkpoint": file, "checkpoints": {"main": file}} for name, file in files.items()]
            return 200, {"data": [entry | shared for entry in entries]}
        if route == "/health":
            return 200, {"all_models_loaded": [self.loaded] if self.loaded else []}
        if route not in ("/load", "/completions", "/chat/completions"):
            return 404, {}
        with self.lock:
            if route == "/load":
                return self._load(body.pop("model_name"), body)
            if not self.loaded or self.loaded["model_name"] != body["model"]:
                self._load(body["model"], {key: body[key] for key in body.keys() & {"ctx_size"}})
        return 200, self._passed_on(route, body)

    def _load(self, name, options):
        options = {"ctx_size": N_CTX, **options}
        if self.loaded and (self.loaded["model_name"], self.loaded["recipe_options"]) == (name, options):
            return 200, {"status": "success"}
        self.running.close()
        self.loaded = None
        arguments = ["-m", self.models[name], "-c", options["ctx_size"], "--jinja"]
        arguments += shlex.split(options.get("llamacpp_args", ""))
        try:
            self.upstream = self.running.enter_context(llama_server_for(self.folder, *arguments))
        except AssertionError:
            return 500, {"error": {"message": f"Failed to load model '{name}': llama-server failed to start"}}
        self.loaded = {"model_name": name, "recipe_options": options, "backend_url": f"{self.upstream}/v1"}
        return 200, {"status": "success"}

    def _passed_on(self, route, body):
        """It sorts the request's keys, and has answered 200 before llama-server can refuse."""
        content = json.dumps(body, sort_keys=True)
        with httpx.stream("POST", f"{self.upstream}/v1{route}", content=content, trust_env=False, timeout=120) as sent:
            if sent.is_error:
                yield {"error": json.loads(sent.read())["error"] | {"status_code": sent.status_code}}
            else:
                with suppress(httpx.TransportError):  # another model has been loaded
                    yield from filter(None, sent.iter_lines())
