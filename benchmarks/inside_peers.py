"""Other ways to do the arithmetic of a lens, which give their seconds; and to patch, which give their effects."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from nbkit.core.machine import cpu_count

Seconds = Callable[[list[int]], float]
Patch = Callable[[str, str, str, str], Any]


def _model(source: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(cpu_count())
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)


def torch_lens(source: str) -> Seconds:
    """It takes no softmax and finds no top tokens."""
    import torch

    model = _model(source)

    def seconds(ids: list[int]) -> float:
        began = time.perf_counter()
        for stream in model.model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1:]:
            model.lm_head(model.model.norm(stream))
        return time.perf_counter() - began

    return seconds


def llama_lens(path: str) -> Seconds:
    """No call only unembeds, so that is timed as what a pass with all its logits adds to one with the last."""
    import llama_cpp as lib

    model_params, params = lib.llama_model_default_params(), lib.llama_context_default_params()
    model_params.n_gpu_layers, params.n_threads, params.n_threads_batch = 0, cpu_count(), cpu_count()
    model = lib.llama_model_load_from_file(os.fsencode(path), model_params)
    context = lib.llama_init_from_model(model, params)

    def one_pass(ids: list[int], every: bool) -> float:
        lib.llama_memory_clear(lib.llama_get_memory(context), False)
        tokens, wanted = (lib.llama_token * len(ids))(*ids), (lib.ctypes.c_int8 * len(ids))(*[every] * len(ids))
        batch, wanted[-1] = lib.llama_batch_get_one(tokens, len(ids)), True
        batch.logits, began = wanted, time.perf_counter()
        if lib.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        return time.perf_counter() - began

    def seconds(ids: list[int]) -> float:
        last, every = (min(one_pass(ids, each) for _ in range(5)) for each in (False, True))
        return float(last + lib.llama_model_n_layer(model) * (every - last))

    return seconds


def hook_loop(source: str) -> Patch:
    """For GPT-2: one pass a head, with the logits of the last position only."""
    import torch
    from transformers import AutoTokenizer

    model, tokenizer = _model(source), AutoTokenizer.from_pretrained(source)
    projections, heads = [block.attn.c_proj for block in model.transformer.h], model.config.n_head

    def patch(clean: str, corrupted: str, answer: str, foil: str) -> Any:
        (right,), (wrong,), kept = tokenizer.encode(answer), tokenizer.encode(foil), []

        def lead(text: str, modules: list[Any], hook: Any = None) -> float:
            handles = [module.register_forward_pre_hook(hook) for module in modules]
            logits = model(torch.tensor([tokenizer.encode(text)]), logits_to_keep=1).logits[0, -1]
            for handle in handles:
                handle.remove()
            return float(logits[right] - logits[wrong])

        def patched(layer: int, head: int) -> float:
            own = torch.arange(model.config.n_embd) // (model.config.n_embd // heads) == head
            return lead(corrupted, [projections[layer]], lambda _, given: torch.where(own, kept[layer], given[0]))

        high, low = lead(clean, projections, lambda _, given: kept.append(given[0])), lead(corrupted, [])
        leads = torch.tensor([[patched(layer, head) for head in range(heads)] for layer in range(len(projections))])
        return (leads - low) / (high - low)

    return patch


def transformer_lens(source: str) -> Patch:
    import torch
    from transformer_lens import patching
    from transformer_lens.model_bridge import TransformerBridge

    torch.set_num_threads(cpu_count())
    torch.set_grad_enabled(False)
    model = TransformerBridge.boot_transformers(source, device="cpu")

    def patch(clean: str, corrupted: str, answer: str, foil: str) -> Any:
        right, wrong = model.to_single_token(answer), model.to_single_token(foil)
        good, bad = (model.to_tokens(text, prepend_bos=False) for text in (clean, corrupted))

        def lead(logits: Any) -> Any:
            return logits[0, -1, right] - logits[0, -1, wrong]

        logits, cache = model.run_with_cache(good)
        high, low = lead(logits), lead(model(bad))
        return (patching.get_act_patch_attn_head_out_all_pos(model, bad, cache, lead) - low) / (high - low)

    return patch
