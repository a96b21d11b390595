"""A transformers model under the decode loop. Each sequence has a cache of its own."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from nbkit.backends.hf.loading import trained_context
from nbkit.backends.hf.ops import TorchOps
from nbkit.backends.settings import CPU_CHUNK, GPU_CHUNK, context_length
from nbkit.backends.sources import Source
from nbkit.backends.tokenizer import TokenizerVocabulary
from nbkit.backends.weights import declared_end_ids
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError
from nbkit.core.identity import ModelInfo
from nbkit.decoding.arrays import Array, ArrayOps, NumpyOps
from nbkit.decoding.engine import Feed, Vocabulary

_CACHE_ARGUMENTS = ("past_key_values", "cache_params", "cache", "state")
_USUAL_THREADS = torch.get_num_threads()


class TransformersEngine:
    def __init__(self, source: Source, model: Any, tokenizer: Any, config: ModelConfig) -> None:
        self._model = model
        self._device: torch.device = model.device
        self._on_cpu = self._device.type == "cpu"
        # Wrappers such as PEFT's pass their arguments on to the model inside.
        inner = model.get_base_model() if hasattr(model, "get_base_model") else getattr(model, "_orig_mod", model)
        arguments = inspect.signature(inner.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), "")
        if not self._cache_argument:
            raise LoadError(f"{type(model).__name__} keeps no cache between tokens. Choose another model.")
        self._trims_logits = "logits_to_keep" in arguments
        self._caches: dict[int, Any] = {}
        self._lengths: dict[int, int] = {}
        self._decode_threads = config.n_threads or min(_USUAL_THREADS, machine.cpu_count())
        self._prefill_threads = config.n_threads_batch or self._decode_threads

        end_ids = declared_end_ids(
            getattr(model.config.get_text_config(), "eos_token_id", None), model.generation_config.eos_token_id
        )
        size = model.config.get_text_config().vocab_size
        self.vocabulary: Vocabulary = TokenizerVocabulary(tokenizer, size, end_ids)
        self.ops: ArrayOps = NumpyOps() if self._on_cpu else TorchOps(self._device)
        self.n_ctx = context_length(config, trained_context(model.config))
        self.max_prompt = self.n_ctx
        self.weight_bytes = sum(tensor.nbytes for tensor in model.parameters())
        self.n_sequences = config.n_seq_max or 1
        self.chunk = config.n_batch or (CPU_CHUNK if self._on_cpu else GPU_CHUNK)
        self.info = ModelInfo(
            source=source.name,
            backend="transformers",
            precision=str(model.dtype).removeprefix("torch."),
            device=str(self._device),
            n_ctx=self.n_ctx,
            revision=source.revision,
        )

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        with torch.inference_mode(), self._evaluating():
            return [[row for part in self._parts(feed) for row in self._forward(part)] for feed in feeds]

    def rewind(self, sequence: int, keep: int) -> int:
        cache, length = self._caches.pop(sequence, None), self._lengths.pop(sequence, 0)
        if keep == 0 or (keep < length and not _cropped(cache, length - keep)):
            return 0
        self._caches[sequence], self._lengths[sequence] = cache, keep
        return keep

    def memory_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.memory_reserved(self._device)
        return torch.mps.driver_allocated_memory() if self._device.type == "mps" else machine.resident_memory()

    def close(self) -> None:
        self._model = None
        self._caches.clear()
        torch.set_num_threads(_USUAL_THREADS)
        if not self._on_cpu:
            machine.release_memory()
            getattr(torch, self._device.type).empty_cache()

    def _parts(self, feed: Feed) -> list[Feed]:
        cache = self._caches.get(feed.sequence)
        if len(feed.tokens) == 1 or cache is None or _is_attention_only(cache) or self._resumes_chunks:
            return [feed]
        first_row = len(feed.tokens) - feed.rows
        return [Feed(feed.sequence, [token], int(index >= first_row)) for index, token in enumerate(feed.tokens)]

    @cached_property
    def _resumes_chunks(self) -> bool:
        """Whether a chunk carries on from the recurrent state. Mamba and its kin silently start again."""

        def ending(*sizes: int) -> Array:
            ids = iter(range(20, 32))
            rows = [self._forward(Feed(-1, [next(ids) for _ in range(size)], 1)) for size in sizes]
            self.rewind(-1, 0)
            return rows[-1][0]

        whole, stepwise, chunked = ending(12), ending(10, 1, 1), ending(10, 2)
        rounding = float(abs(whole - stepwise).max())
        return float(abs(whole - chunked).max()) <= 3 * rounding + 1e-4

    def _forward(self, feed: Feed) -> Sequence[Array]:
        threads = self._decode_threads if len(feed.tokens) == 1 else self._prefill_threads
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        options = {self._cache_argument: self._caches.get(feed.sequence)}
        if self._trims_logits:
            options["logits_to_keep"] = max(feed.rows, 1)
        ids = torch.tensor([list(feed.tokens)], device=self._device)
        output = self._model(input_ids=ids, use_cache=True, return_dict=True, **options)
        self._caches[feed.sequence] = output[self._cache_argument]
        self._lengths[feed.sequence] = self._lengths.get(feed.sequence, 0) + len(feed.tokens)
        if not feed.rows:
            return []
        rows = output.logits[0, -feed.rows :].float()
        return list(rows.numpy() if self._on_cpu else rows.to(self._device))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """A model in memory may be in training mode, where dropout would scramble its numbers."""
        training = [module for module in self._model.modules() if module.training] if self._model.training else []
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True


def _is_attention_only(cache: Any) -> bool:
    kinds = {type(layer).__name__ for layer in getattr(cache, "layers", [None])}
    return kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}


def _cropped(cache: Any, count: int) -> bool:
    """Recurrent state cannot be rolled back, nor can a sliding window that has begun to slide."""
    if not _is_attention_only(cache):
        return False
    if any(layer.is_sliding and layer.get_seq_length() >= layer.sliding_window for layer in cache.layers):
        return False
    with torch.inference_mode():
        cache.crop(-count)
    return True
