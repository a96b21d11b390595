"""A llama.cpp context under the decode loop. All sequences of a step share one `llama_decode` call."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llama_cpp as lib
import numpy as np

from nbkit.backends.llamacpp import attention, native
from nbkit.backends.llamacpp.inspection import GgufFacts
from nbkit.backends.llamacpp.vocabulary import LlamaVocabulary
from nbkit.backends.settings import CPU_CHUNK, GPU_CHUNK, context_length, sequence_limits
from nbkit.backends.sources import Source
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.identity import ModelInfo
from nbkit.decoding.arrays import Array, ArrayOps, NumpyOps
from nbkit.decoding.engine import Feed, Vocabulary
from nbkit.decoding.media import Ledger, Senses, tile_at

if TYPE_CHECKING:
    from nbkit.backends.llamacpp.projector import Projector


class LlamaEngine:
    def __init__(
        self,
        source: Source,
        path: Path,
        projector: Path | None,
        facts: GgufFacts,
        end_ids: frozenset[int],
        windows: Sequence[int | None],
        config: ModelConfig,
    ) -> None:
        native.start()
        gpu_layers = native.layers_on_gpu(config)
        self.ops: ArrayOps = NumpyOps()
        self.n_ctx = context_length(config, facts.trained_context)
        self.max_prompt = self.n_ctx
        self.weight_bytes = facts.weight_bytes + (projector.stat().st_size if projector else 0)
        self._ledger = Ledger()
        self.chunk = config.n_batch or (GPU_CHUNK if gpu_layers else CPU_CHUNK)
        self.info = ModelInfo(
            source=source.name,
            backend="llama_cpp",
            precision=facts.quant,
            device="gpu" if gpu_layers else "cpu",
            n_ctx=self.n_ctx,
            revision=source.revision,
        )
        # An F32 file is chosen to be exact, so it gets a float32 cache in place of the usual float16.
        exact = facts.quant == "f32"
        token_bytes = facts.cache_values * (4 if exact else 2)
        # Recurrent state is allocated for every sequence, whether it runs or not.
        alone = facts.recurrent and not config.n_seq_max
        self.n_sequences, self.pool = (1, self.n_ctx) if alone else sequence_limits(config, self.n_ctx, token_bytes)
        self._cache_bytes = token_bytes * self.pool if config.check_memory and not gpu_layers else None
        self._require_memory(self.weight_bytes)
        self._params = params = self._context_params(config, exact, projector is not None)
        self._streams = 1 if params.kv_unified else self.n_sequences
        self._long: set[int] = set()

        with ExitStack() as stack:
            overrides = attention.short_factors_up_to(params.n_ctx // self._streams)
            self._model = model = native.load_model(path, gpu_layers, overrides)
            stack.callback(lib.llama_model_free, model)
            vocabulary = LlamaVocabulary(model, end_ids)
            stack.callback(vocabulary.close)
            self.short_context = attention.short_context(model)
            self._window = attention.ignored_window(model, windows, self.n_ctx)
            attention.set_yarn(params, model, not gpu_layers)
            self._contexts = [self._new_context(stack)]
            self._batch = lib.llama_batch_init(params.n_batch, 0, 1)
            stack.callback(lib.llama_batch_free, self._batch)
            self.vocabulary: Vocabulary = vocabulary
            self._projector: Projector | None = None
            if projector:
                self._projector = _open_projector(projector, model, vocabulary, params, bool(gpu_layers))
                stack.callback(self._projector.close)
            self.senses: Senses | None = self._projector
            self._resources = stack.pop_all()

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        if self._projector and (tile := tile_at(feeds[0].tokens, 0)):
            number = feeds[0].sequence
            self._slide(number)
            native.check(self._projector.decode(tile, self._context(number), number, self._ledger.position(number)))
            self._ledger.advance(number, tile.length, tile)
            return [[]]
        number, tokens, n_rows = feeds[0]
        if self._window and len(tokens) > 1 and self._ledger.length(number) + len(tokens) > self._window:
            # Past the window each token sees other ones, so each needs a call of its own.
            singles = (Feed(number, [token], int(at >= len(tokens) - n_rows)) for at, token in enumerate(tokens))
            return [[row.copy() for single in singles for row in self._decode([single])[number]]]
        rows: dict[int, Sequence[Array]] = {}
        for long in (False, True):
            if alike := [feed for feed in feeds if (feed.sequence in self._long) == long]:
                rows |= self._decode(alike)
        return [rows[feed.sequence] for feed in feeds]

    def copy(self, source: int, target: int) -> bool:
        lib.llama_memory_seq_cp(self._memory(source), source, target, -1, -1)
        self._ledger.keep(target, self._ledger.length(source), source)
        return True

    def rewind(self, sequence: int, keep: int) -> int:
        # Recurrent state refuses a partial removal, and a sliding window may have dropped the start.
        memory = self._memory(sequence)
        intact = lib.llama_memory_seq_pos_min(memory, sequence) == 0
        if keep and intact and lib.llama_memory_seq_rm(memory, sequence, self._ledger.position(sequence, keep), -1):
            return self._ledger.keep(sequence, keep)
        lib.llama_memory_seq_rm(memory, sequence, -1, -1)
        return self._ledger.keep(sequence, 0)

    def rescale(self, sequence: int, long: bool) -> int:
        """Long sequences have a context of their own, made when first needed. Being larger, it has the long factors."""
        if long and len(self._contexts) == 1:
            self._require_memory(0)
            self._params.n_ctx += _padded(1) * self._streams
            self._contexts.append(self._new_context(self._resources))
        self._long = self._long | {sequence} if long else self._long - {sequence}
        return 0

    def memory_bytes(self) -> int:
        return machine.resident_memory()

    def close(self) -> None:
        self._resources.close()

    def _require_memory(self, weight_bytes: int) -> None:
        if self._cache_bytes is not None:
            machine.require_memory(weight_bytes, self._cache_bytes, machine.available_memory(), "use a smaller quant")

    def _new_context(self, resources: ExitStack) -> Any:
        context = native.made(lib.llama_init_from_model(self._model, self._params), "make a context")
        resources.callback(lib.llama_free, context)
        return context

    def _context(self, sequence: int) -> Any:
        return self._contexts[sequence in self._long]

    def _memory(self, sequence: int) -> Any:
        return lib.llama_get_memory(self._context(sequence))

    def _slide(self, sequence: int) -> None:
        """Forget what is outside the next token's window, where llama.cpp would still attend to it."""
        if self._window and (start := self._ledger.position(sequence) + 1 - self._window) > 0:
            lib.llama_memory_seq_rm(self._memory(sequence), sequence, 0, start)

    def _decode(self, feeds: Sequence[Feed]) -> dict[int, Sequence[Array]]:
        batch, count, wanted, context = self._batch, 0, {}, self._context(feeds[0].sequence)
        for feed in feeds:
            self._slide(feed.sequence)
            start = self._ledger.position(feed.sequence)
            self._ledger.advance(feed.sequence, len(feed.tokens))
            for index, token in enumerate(feed.tokens):
                batch.token[count] = token
                batch.pos[count] = start + index
                batch.n_seq_id[count] = 1
                batch.seq_id[count][0] = feed.sequence
                batch.logits[count] = index >= len(feed.tokens) - feed.rows
                count += 1
            wanted[feed.sequence] = range(count - feed.rows, count)
        batch.n_tokens = count
        native.check(lib.llama_decode(context, batch))
        lib.llama_synchronize(context)
        return {number: [self._row(context, index) for index in indices] for number, indices in wanted.items()}

    def _row(self, context: Any, index: int) -> Array:
        logits = lib.llama_get_logits_ith(context, index)
        row = (ctypes.c_float * self.vocabulary.size).from_address(ctypes.addressof(logits.contents))
        return np.frombuffer(memoryview(row), dtype=np.float32)

    def _context_params(self, config: ModelConfig, exact: bool, takes_media: bool) -> Any:
        params = lib.llama_context_default_params()
        params.n_seq_max = self.n_sequences
        params.kv_unified = not config.n_seq_max  # one pool; or else a whole context for each sequence
        params.n_ctx = _padded(self.pool) if params.kv_unified else _padded(self.n_ctx) * self.n_sequences
        self.chunk = min(self.chunk, self.n_ctx)
        tile = min(config.n_ubatch or GPU_CHUNK, _padded(self.n_ctx)) if takes_media else 0
        params.n_batch = max(self.chunk, self.n_sequences, tile)
        params.n_ubatch = min(config.n_ubatch or GPU_CHUNK, params.n_batch)
        params.n_threads = config.n_threads or machine.cpu_count()
        params.n_threads_batch = config.n_threads_batch or params.n_threads
        if exact:
            params.type_k = params.type_v = lib.GGML_TYPE_F32
            params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED  # which would round them to 16 bits
        return params


def _open_projector(*arguments: Any) -> Projector:
    from llama_cpp import mtmd_cpp

    from nbkit.backends.llamacpp.projector import Projector

    mtmd_cpp.mtmd_helper_log_set(native.log, ctypes.c_void_p())
    return Projector(*arguments)


def _padded(tokens: int) -> int:
    return -(-tokens // 256) * 256
