"""`%%generate` on llama.cpp beside llama-server and Ollama: the same GGUF file, prompt, sampler and threads.

The servers send top-5 logprobs too. Their tokens are timed as they arrive, by a client that only stores the lines.
"""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import httpx

import nbkit
from benchmarks.harness import Row, cell_speed, exactly, notebook, ratio, smol
from benchmarks.peers import N_CTX, TEMPERATURE, TOP_K, TOP_P
from tests.support.real_servers import llama_server_for, ollama_for

_SAMPLER = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P, "min_p": 0, "repeat_penalty": 1, "seed": 0}


def _streamed_speed(url: str, body: dict[str, Any], top: int, text: str, listed: str) -> float:
    """An event has its text under `text`, and with `top` alternatives its tokens under `listed`."""
    with httpx.stream("POST", url, json={**body, "stream": True}, timeout=120, trust_env=False) as reply:
        lines = [(time.perf_counter(), line) for line in reply.raise_for_status().iter_lines() if line]
    events = [(at, json.loads(line.removeprefix("data: "))) for at, line in lines]
    if top:
        arrivals = [at for at, event in events for each in event.get(listed) or [] if len(each["top_logprobs"]) == top]
    else:
        arrivals = [at for at, event in events if event.get(text)]
    if len(arrivals) < 16:
        raise RuntimeError(f"Only {len(arrivals)} tokens came as they were asked for: {lines[-1][1][:300]}")
    return (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])


def _llama_server(url: str, prompt: Callable[[], str], count: int, top: int) -> float:
    body = {**_SAMPLER, "prompt": prompt(), "n_predict": count, "ignore_eos": True, "n_probs": top}
    return _streamed_speed(f"{url}/completion", body, top, "content", "completion_probabilities")


def _ollama(url: str, prompt: Callable[[], str], count: int, top: int) -> float:
    options = {**_SAMPLER, "num_predict": count, "num_ctx": N_CTX, "num_gpu": 0}
    body = {"model": "smol", "prompt": prompt(), "raw": True, "logprobs": top > 0, "top_logprobs": top}
    return _streamed_speed(f"{url}/api/generate", {**body, "options": options}, top, "response", "logprobs")


def _rows(size: str, count: int, *, also_without: bool = False) -> Iterator[Row]:
    """`also_without` adds rows in which only nbkit gives logprobs, which shows what they cost the servers."""
    path = nbkit.convert(smol(size), "llama_cpp", "q8_0")
    cases = [("", 5, ">= 1.2"), *[(" without its logprobs", 0, ">= 1")] * also_without]
    with tempfile.TemporaryDirectory() as folder, notebook(f'"{path}" --n-ctx {N_CTX}') as kernel:
        ours, prompt = cell_speed(kernel, exactly(count)), partial(kernel.value, "_gen.prompt")
        own_defaults = llama_server_for(Path(folder), "-m", path, "-c", N_CTX, "-ngl", 0, flash_attention="auto")
        peers = [("llama-server", own_defaults, _llama_server), ("Ollama", ollama_for(Path(folder), path), _ollama)]
        for name, server, speed in peers:
            with server as url:
                for words, top, target in cases:
                    theirs = partial(speed, url, prompt, count, top)
                    yield ratio(f"{size} Q8_0, against {name}{words}", target, ours, theirs, 5)


def servers_135m() -> Iterator[Row]:
    return _rows("135M", 96)


def servers_360m() -> Iterator[Row]:
    return _rows("360M", 48, also_without=True)


def servers_1_7b() -> Iterator[Row]:
    return _rows("1.7B", 24)
