"""The least a program can do to decode with llama.cpp: `llama_decode` and an argmax."""

from __future__ import annotations

import os
import time
from pathlib import Path

import llama_cpp as lib
import numpy as np

from nbkit.core.machine import cpu_count


class BareLoop:
    def __init__(self, path: Path, n_ctx: int) -> None:
        self.threads = cpu_count()
        model_params = lib.llama_model_default_params()
        model_params.n_gpu_layers = 0
        model = lib.llama_model_load_from_file(os.fsencode(path), model_params)
        params = lib.llama_context_default_params()
        params.n_ctx = n_ctx
        params.n_threads = params.n_threads_batch = self.threads
        self._context = lib.llama_init_from_model(model, params)
        self._size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))

    def speed(self, ids: list[int], count: int) -> float:
        """Tokens a second, from the first token to the last."""
        lib.llama_memory_clear(lib.llama_get_memory(self._context), False)
        times = []
        for _ in range(count):
            tokens = (lib.llama_token * len(ids))(*ids)
            if lib.llama_decode(self._context, lib.llama_batch_get_one(tokens, len(ids))):
                raise RuntimeError("llama_decode failed")
            ids = [int(np.ctypeslib.as_array(lib.llama_get_logits_ith(self._context, -1), (self._size,)).argmax())]
            times.append(time.perf_counter())
        return (count - 1) / (times[-1] - times[0])
