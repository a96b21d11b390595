"""Calls into llama.cpp that generating and embedding share."""

from __future__ import annotations

import ctypes
import glob
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import llama_cpp as lib
import numpy as np

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.huge_pages import NewMemory
from nbkit.decoding.arrays import Array
from nbkit.engines.llamacpp import inspection
from nbkit.sources.private_copies import private_copy

_ERROR_LEVEL = 4
_logger = logging.getLogger("nbkit.llama_cpp")
_errors: deque[str] = deque(maxlen=3)


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    _logger.debug("%s", line)
    if level == _ERROR_LEVEL:
        _errors.append(line)


def start() -> None:
    lib.llama_log_set(log, ctypes.c_void_p())
    lib.llama_backend_init()
    _errors.clear()


def load_model(resources: ExitStack, path: Path, gpu_layers: int, overrides: Any = None) -> Any:
    """A model that `resources` frees. It holds none of its files: rewriting a mapped one kills the process."""
    facts = inspection.inspect(path)
    on_host = 0 if gpu_layers < 0 else facts.weight_bytes * (1 - gpu_layers / (facts.layers + 1))
    # Only mapped weights can exceed the memory, and repacked ones are never mapped.
    paged = on_host > machine.available_memory()
    params = lib.llama_model_default_params()
    params.n_gpu_layers, params.kv_overrides = gpu_layers, overrides
    params.use_extra_bufts = facts.repacks and not paged
    if not paged:
        params.load_mode, params.lazy_mode = lib.LLAMA_LOAD_MODE_NONE, lib.LLAMA_LAZY_MODE_OFF
        params.progress_callback = _asking_for_huge_pages()
    with private_copy(path.parent, _shards(path) if paged else []) as folder:
        model = lib.llama_model_load_from_file(os.fsencode(folder / path.name), params)
    resources.callback(lib.llama_model_free, _required(model, "load the weights"))
    return model


def _asking_for_huge_pages() -> Any:
    """A progress callback. Its first call comes when the weights' buffers are allocated, and still untouched."""
    pending = [NewMemory()]

    def on_progress(*_: object) -> bool:
        if pending:
            pending.pop().prefer_huge_pages()
        return True

    return lib.llama_progress_callback(on_progress)


def new_context(resources: ExitStack, model: Any, params: Any) -> Any:
    context = _required(lib.llama_init_from_model(model, params), "make a context")
    resources.callback(lib.llama_free, context)
    return context


def _shards(first: Path) -> list[Path]:
    stem = re.sub(r"\d{5}(?=-of-\d{5}\.gguf$)", "?????", glob.escape(first.name))
    return list(first.parent.glob(stem))


def metadata(model: Any, key: str) -> str:
    """The GGUF file's own value, whatever overrides it; empty if it has none."""
    value = ctypes.create_string_buffer(64)
    lib.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")


def padded(tokens: int) -> int:
    """llama.cpp rounds a context's size up like this."""
    return -(-tokens // 256) * 256


def add_to_batch(batch: Any, sequence: int, start: int, tokens: Sequence[int], rows: int) -> None:
    """Append a sequence's tokens from position `start`, with outputs for the last `rows` of them."""
    first = batch.n_tokens
    for index, token in enumerate(tokens):
        at = first + index
        batch.token[at], batch.pos[at], batch.logits[at] = token, start + index, index >= len(tokens) - rows
        batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
    batch.n_tokens = first + len(tokens)


def logits(context: Any, index: int, size: int) -> Array:
    """Those after a token of the last batch, which are valid until the context's next call."""
    row = (ctypes.c_float * size).from_address(ctypes.addressof(lib.llama_get_logits_ith(context, index).contents))
    return np.frombuffer(memoryview(row), dtype=np.float32)


def ggml_function(name: str, result: Any, *arguments: Any) -> Any:
    """One of ggml's, which llama-cpp-python does not bind. It keeps the GIL."""
    ggml = ctypes.CDLL("ggml-base") if sys.platform == "win32" else lib.llama_cpp._lib  # noqa: SLF001
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ggml))


def check(code: int) -> None:
    if code:
        raise RuntimeError(f"llama_decode returned {code}: {' '.join(_errors)}")


def _required(handle: Any, action: str) -> Any:
    if not handle:
        raise LoadError(f"llama.cpp could not {action} ({' '.join(_errors)}). Lower n_ctx or n_gpu_layers.")
    return handle


def layers_on_gpu(config: ModelConfig) -> int:
    """All layers go to a GPU where there is one; -1 is llama.cpp's word for all."""
    has_gpu = lib.llama_supports_gpu_offload()
    if config.device not in (None, "auto", "cpu", "gpu", "cuda", "metal", "mps"):
        raise InputError(f"llama.cpp has no device {config.device}. Use cpu or gpu.")
    if config.device == "cpu" and config.n_gpu_layers:
        raise InputError("device is cpu, but n_gpu_layers asks for a GPU. Pass only one of them.")
    if not has_gpu and (config.n_gpu_layers or config.device not in (None, "auto", "cpu")):
        raise InputError(
            "This llama-cpp-python has no GPU to use. Leave out device and n_gpu_layers, or install a GPU build."
        )
    if config.n_gpu_layers is not None:
        return config.n_gpu_layers
    return -1 if has_gpu and config.device != "cpu" else 0
