"""The real llama-server, Ollama and vLLM that `make` installs into .venv."""

import os
import subprocess
from contextlib import contextmanager

import nbkit
from nbkit.core.machine import cpu_count
from tests.support.kernel import ROOT
from tests.support.reference import SMOL
from tests.support.servers import free_port, serving

N_CTX = 512
VLLM_ENV = {
    "NBKIT_VLLM_PYTHON": str(ROOT / ".venv/vllm/bin/python"),
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def program(name):
    path = ROOT / ".venv" / name / "bin" / name
    assert path.exists(), f"{name} is missing: run `make servers`"
    return path


def llama_server(folder):
    return llama_server_for(folder, "-m", nbkit.convert(SMOL, "llama_cpp", "f32"), "--alias", "smol", "-c", N_CTX)


@contextmanager
def llama_server_for(folder, *model, flash_attention="off"):
    port = free_port()
    command = [program("llama-server"), *model]
    command += ["--host", "127.0.0.1", "--port", port, "-t", cpu_count(), "-np", 1, "--metrics", "-fa", flash_attention]
    env = {**os.environ, "LLAMA_CACHE": str(folder / "cache")}  # a router also lists the models in its cache
    with serving(command, f"http://127.0.0.1:{port}/health", folder / "log", env=env):
        yield f"http://127.0.0.1:{port}"


def ollama(folder):
    return ollama_for(folder, nbkit.convert(SMOL, "llama_cpp", "f32"))


@contextmanager
def ollama_for(folder, *files, template=None):
    host = f"127.0.0.1:{free_port()}"
    env = {**os.environ, "HOME": str(folder), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": str(folder)}
    with serving([program("ollama"), "serve"], f"http://{host}/api/version", folder / "log", env=env):
        lines = [*(f"FROM {file}" for file in files), f"PARAMETER num_thread {cpu_count()}"]
        lines += [f'TEMPLATE """{template}"""'] if template else []
        (folder / "Modelfile").write_text("\n".join(lines))
        subprocess.run([program("ollama"), "create", "smol"], cwd=folder, env=env, check=True, capture_output=True)
        yield f"http://{host}"
