"""Starting vLLM's server on loopback, as a child that cannot outlive the kernel."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.progress import Progress, report
from nbkit.engines.settings import dtype_for
from nbkit.processes.child import PROGRAMS, Child, ChildError
from nbkit.sources.source import Source

_SILENCE_S = 900.0  # compiling a large model prints nothing for minutes
_OWN_ARGUMENTS = ("host", "port", "uds", "api-key", "model", "served-model-name")
_LOG_PREFIX = re.compile(r"^(\(\w+ pid=\d+\) )?(\w+ [\d-]+ [\d:]+ \[[^\]]*\] )?")


def status() -> str:
    return "ready" if _python() else "ready for a URL; to start a server: %pip install vllm"


@contextmanager
def serving(source: Source, config: ModelConfig) -> Iterator[tuple[str, str]]:
    """The URL and key of a server that is ready, until the block ends."""
    if not (python := _python()):
        raise LoadError(
            "vLLM is not installed. Run: %pip install vllm, or set NBKIT_VLLM_PYTHON to a Python that has it."
        )
    for name in ("model", "api_key_env", "cert", "cert_key", "ca_cert"):
        if getattr(config, name) is not None:
            raise InputError(f"{name} is for a server that is running already. Leave it out, or give that one's URL.")
    arguments = _arguments(config)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", str(source.folder)]
    command += ["--served-model-name", "model", "--host", "127.0.0.1", "--port", str(port), *arguments]
    url, key = f"http://127.0.0.1:{port}", secrets.token_hex(16)
    # PYTHONSAFEPATH keeps the working folder off the server's sys.path.
    env = {"VLLM_NO_USAGE_STATS": "1", **os.environ, "VLLM_API_KEY": key, "PYTHONSAFEPATH": "1"}
    child = Child(PROGRAMS, "run_server", *command, env=env)
    grace_s = 0.5  # an interrupt during start-up returns at once
    try:
        _wait_until_ready(child, url)
        grace_s = 15
        yield url, key
    except ChildError as error:
        cause = _LOG_PREFIX.sub("", error.cause(ignoring="See root cause above"))
        if "named 'vllm'" in cause or "FileNotFoundError" in cause:
            problem = f"did not start ({cause}). Check NBKIT_VLLM_PYTHON, or pip install vllm there"
        else:
            problem = f"stopped while it was starting ({cause}). Check the model, n_ctx and the engine's arguments"
        raise LoadError(f"vLLM {problem}.") from None
    finally:
        child.stop(grace_s)


def _python() -> str | None:
    return os.environ.get("NBKIT_VLLM_PYTHON") or (sys.executable if importlib.util.find_spec("vllm") else None)


def _arguments(config: ModelConfig) -> list[str]:
    dtype = dtype_for(config) if config.quant is None or config.dtype is None else config.dtype
    options: dict[str, Any] = {
        "dtype": dtype,
        "quantization": None if dtype and not config.dtype else config.quant,
        "max-model-len": config.n_ctx,
        "max-num-seqs": config.n_seq_max,
        "tensor-parallel-size": config.tensor_parallel_size,
        "gpu-memory-utilization": config.gpu_memory_utilization,
        "trust-remote-code": config.trust_remote_code or None,
        "max-logprobs": 100,
    }
    for key, value in (config.engine_args or {}).items():
        name = key.lstrip("-").replace("_", "-")
        if any(own.startswith(name) for own in _OWN_ARGUMENTS):  # vLLM takes abbreviations
            raise InputError(f"nbkit sets vLLM's {name} itself. To choose it, start the server and pass its URL.")
        options[name] = value
    return [word for name, value in options.items() if value is not None for word in _words(name, value)]


def _words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, (list, tuple)):
        return [f"--{name}", *map(str, value)]
    return [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"]


def _wait_until_ready(child: Child, url: str) -> None:
    import httpx

    report(Progress("Starting vLLM"))
    heard, last = time.monotonic(), ""
    with httpx.Client(trust_env=False, timeout=2) as client:
        while True:
            child.check_running(0.25)
            with suppress(httpx.HTTPError), client.stream("GET", f"{url}/health") as response:
                if response.is_success:
                    return
            if (line := child.last_line()) != last:
                heard, last = time.monotonic(), line
                report(Progress(f"Starting vLLM: {_LOG_PREFIX.sub('', line)[:110].rstrip('.')}"))
            elif time.monotonic() - heard > _SILENCE_S:
                raise LoadError(f"vLLM printed nothing for {_SILENCE_S:.0f} s while starting. Try enforce_eager.")
