"""Other ways to decode. Each returns a function from prompt ids and a count to the time at which each token came.

All but the bare loop sample as nbkit does by default.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np

from nbkit.core.machine import cpu_count

Decode = Callable[[list[int], int], list[float]]
TEMPERATURE, TOP_K, TOP_P = 0.8, 40, 0.95
N_CTX = 2048
_LLAMA: dict[str, Any] = {"n_ctx": N_CTX, "n_threads": cpu_count(), "n_threads_batch": cpu_count(), "seed": 0}


def speed(times: list[float]) -> float:
    return (len(times) - 1) / (times[-1] - times[0])


def _stamps(steps: Iterable[object], count: int) -> list[float]:
    return [time.perf_counter() for _ in islice(steps, count)]


def bare(path: str) -> Decode:
    """The least a program can do with llama.cpp: `llama_decode` and an argmax."""
    import llama_cpp as lib

    model_params, params = lib.llama_model_default_params(), lib.llama_context_default_params()
    model_params.n_gpu_layers, params.n_ctx = 0, N_CTX
    params.n_threads = params.n_threads_batch = cpu_count()
    model = lib.llama_model_load_from_file(os.fsencode(path), model_params)
    context, size = lib.llama_init_from_model(model, params), lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))

    def steps(ids: list[int]) -> Iterable[object]:
        lib.llama_memory_clear(lib.llama_get_memory(context), False)
        while True:
            tokens = (lib.llama_token * len(ids))(*ids)
            if lib.llama_decode(context, lib.llama_batch_get_one(tokens, len(ids))):
                raise RuntimeError("llama_decode failed")
            yield (ids := [int(np.ctypeslib.as_array(lib.llama_get_logits_ith(context, -1), (size,)).argmax())])

    return lambda ids, count: _stamps(steps(ids), count)


def completion(path: str) -> Decode:
    from llama_cpp import Llama

    model = Llama(path, logits_all=True, verbose=False, **_LLAMA)
    options: dict[str, Any] = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P, "min_p": 0, "seed": 0}
    return lambda ids, count: _stamps(
        model.create_completion(ids, None, count, logprobs=5, stream=True, **options), count
    )


def guidance(path: str) -> Decode:
    """With `echo`, which is its token monitor."""
    from guidance import gen, models

    model = models.LlamaCpp(path, echo=True, sampling_params={"top_k": TOP_K, "top_p": TOP_P}, **_LLAMA)
    engine, times = model.engine, []
    logits = engine.get_logits
    engine.get_logits = lambda *args, **options: (logits(*args, **options), times.append(time.perf_counter()))[0]

    def decode(ids: list[int], count: int) -> list[float]:
        times.clear()
        prompt = engine.model_obj.detokenize(ids, special=True).decode()
        model + prompt + gen(max_tokens=count, temperature=TEMPERATURE)
        return times

    return decode


def transformers(source: str, dtype: str) -> Decode:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(cpu_count())
    model = AutoModelForCausalLM.from_pretrained(source, dtype=getattr(torch, dtype))
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P}

    class Stamps(list[float]):
        def put(self, _: object) -> None:
            self.append(time.perf_counter())

        def end(self) -> None:
            del self[0]  # the prompt's

    def decode(ids: list[int], count: int) -> list[float]:
        model.generate(
            torch.tensor([ids]), min_new_tokens=count, max_new_tokens=count, streamer=(times := Stamps()), **sampling
        )
        return times

    return decode


def onnx(folder: str) -> Decode:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as og

    config = og.Config(folder)
    config.overlay(f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {cpu_count()}}}}}}}}}')
    model = og.Model(config)

    def decode(ids: list[int], count: int) -> list[float]:
        params = og.GeneratorParams(model)
        sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P}
        params.set_search_options(max_length=N_CTX, min_length=len(ids) + count, **sampling)
        generator = og.Generator(model, params)
        generator.append_tokens(np.array(ids, dtype=np.int32))
        return _stamps((generator.generate_next_token() for _ in range(count)), count)

    return decode


def mlx(source: str) -> Decode:
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.generate import generate_step
    from mlx_lm.sample_utils import make_sampler

    model = load(source)[0]
    model.set_dtype(mx.float32)
    sampler = make_sampler(TEMPERATURE, top_p=TOP_P, top_k=TOP_K)

    def decode(ids: list[int], count: int) -> list[float]:
        times = _stamps(generate_step(mx.array(ids), model, max_tokens=count, sampler=sampler), count)
        mx.synchronize()  # it has started on one more token
        return times

    return decode
