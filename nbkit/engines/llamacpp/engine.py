"""A llama.cpp context under the decode loop. All sequences of a step share one `llama_decode` call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp as lib

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.decoding.arrays import Array, ArrayOps, NumpyOps
from nbkit.decoding.captures import Anatomy, Floats
from nbkit.decoding.context import Context, Scales, adapters_of, edits_in, scales_of
from nbkit.decoding.edits import Sweep
from nbkit.decoding.engine import Feed, Vocabulary
from nbkit.decoding.multimodal import MediaProcessor, SequencePositions, tile_at
from nbkit.decoding.packing import Pass
from nbkit.engines.llamacpp import attention, native, trees
from nbkit.engines.llamacpp.adapters import Adapters
from nbkit.engines.llamacpp.inside.adapted import require_used
from nbkit.engines.llamacpp.inside.hook import Hook
from nbkit.engines.llamacpp.inside.interior import Interior
from nbkit.engines.llamacpp.inside.scratch import Loaded
from nbkit.engines.llamacpp.inside.sweeps import run_sweep
from nbkit.engines.llamacpp.inspection import GgufFacts
from nbkit.engines.llamacpp.vocabulary import LlamaVocabulary
from nbkit.engines.settings import CPU_CHUNK, GPU_CHUNK, context_length, sequence_limits
from nbkit.sources.source import Source


class LlamaEngine:
    mixes_contexts = True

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
        self.n_ctx = self.max_prompt = context_length(config, facts.trained_context)
        self.weight_bytes = facts.weight_bytes + (projector.stat().st_size if projector else 0)
        self._positions = SequencePositions()
        self.chunk = config.n_batch or (GPU_CHUNK if gpu_layers else CPU_CHUNK)
        self.info = source.info("llama_cpp", facts.quant, "gpu" if gpu_layers else "cpu", self.n_ctx)
        # An F32 file is chosen to be exact, so it gets a float32 cache in place of the usual float16.
        exact = facts.quant == "f32"
        token_bytes = facts.cache_values * (4 if exact else 2)
        # Recurrent state is allocated for every sequence, whether it runs or not.
        alone = facts.recurrent and not config.n_seq_max
        self.n_sequences, self.pool = (1, self.n_ctx) if alone else sequence_limits(config, self.n_ctx, token_bytes)
        self._token_bytes = token_bytes if config.check_memory and not gpu_layers else None
        self._require_memory(self.pool, self.weight_bytes)
        self._params = params = self._context_params(config, exact, projector is not None)
        self._streams = 1 if params.kv_unified else self.n_sequences
        self._sequence_cells = params.n_ctx // self._streams
        self._long: set[int] = set()
        self._interior: Interior | None = None
        self._fed_under: Scales = ()

        with ExitStack() as stack:
            overrides = attention.short_factors_up_to(self._sequence_cells)
            self._model = model = native.load_model(stack, path, gpu_layers, overrides)
            self._adapters = Adapters(model)
            vocabulary = LlamaVocabulary(model, end_ids)
            stack.callback(vocabulary.close)
            self.short_context = attention.short_context(model)
            self._window = attention.ignored_window(model, windows, self.n_ctx)
            attention.set_yarn(params, model, not gpu_layers)
            self._keeps_tokens_apart = trees.keeps_tokens_apart(model)
            self._feeds_trees = self._keeps_tokens_apart and params.kv_unified
            if self._feeds_trees:
                params.n_seq_max += trees.SPARE_SEQUENCES
                params.n_batch = max(params.n_batch, 2 * self.chunk, params.n_seq_max)  # a chunk and its tree
            self._contexts = [native.new_context(stack, model, params)]
            self._batch = lib.llama_batch_init(params.n_batch, 0, params.n_seq_max)
            stack.callback(lib.llama_batch_free, self._batch)
            self.vocabulary: Vocabulary = vocabulary
            self._projector = None
            if projector:
                from nbkit.engines.llamacpp.projector import Projector  # which loads the mtmd library

                self._projector = Projector(projector, model, vocabulary, params, bool(gpu_layers))
                stack.callback(self._projector.close)
            self.media_processor: MediaProcessor | None = self._projector
            self._resources = stack.pop_all()

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        number, tokens, n_rows = feeds[0].sequence, feeds[0].tokens, feeds[0].rows
        self._fed_under = scales_of(feeds[0].context)
        if self._interior:
            self._interior.recorder.clear()
        if self._projector and (tile := tile_at(tokens, 0)):
            self._slide(number)
            with self._applying(context := self._context(number), feeds):
                native.check(self._projector.decode(tile, context, number, self._positions.position(number)))
            self._positions.advance(number, tile.length, tile)
            return [[]]
        if self._window and len(tokens) > 1 and self._positions.length(number) + len(tokens) > self._window:
            # Past the window each token sees other ones, so each needs a call of its own.
            first_row = len(tokens) - n_rows
            singles = (feeds[0]._replace(tokens=[token], rows=int(at >= first_row)) for at, token in enumerate(tokens))
            return [[row.copy() for single in singles for row in self._decode([single])[number]]]
        rows: dict[int, Sequence[Array]] = {}
        for long in (False, True):
            if alike := [feed for feed in feeds if (feed.sequence in self._long) == long]:
                rows |= self._decode(alike)
        return [rows[feed.sequence] for feed in feeds]

    def copy(self, source: int, target: int) -> bool:
        lib.llama_memory_seq_cp(self._memory(source), source, target, -1, -1)
        self._keep(target, self._positions.length(source), source)
        return True

    def rewind(self, sequence: int, keep: int) -> int:
        # Recurrent state refuses a partial removal, and a sliding window may have dropped the start.
        memory = self._memory(sequence)
        intact = lib.llama_memory_seq_pos_min(memory, sequence) == 0
        if keep and intact and lib.llama_memory_seq_rm(memory, sequence, self._positions.position(sequence, keep), -1):
            return self._keep(sequence, keep, sequence)
        lib.llama_memory_seq_rm(memory, sequence, -1, -1)
        return self._keep(sequence, 0, sequence)

    def can_rewind(self, sequence: int, length: int) -> bool:
        """llama.cpp keeps what has left a window that it knows of, until it wants the cells for something else."""
        intact = lib.llama_memory_seq_pos_min(self._memory(sequence), sequence) <= 0
        return self._keeps_tokens_apart and intact and length < (self._window or length + 1)

    def most_paths(self, sequence: int, cells: int) -> int:
        return len(self._unused(sequence)) if self._feeds_trees and cells <= (self._window or cells) else 0

    def feed_tree(self, feed: Feed, tree: Pass) -> Sequence[Array]:
        number, batch, context = feed.sequence, self._batch, self._context(feed.sequence)
        start, paths = self._positions.position(number), self._unused(number)[: len(tree.paths)]
        self._fed_under, batch.n_tokens = scales_of(feed.context), 0
        self._positions.advance(number, len(feed.tokens))
        native.add_to_batch(batch, number, start, feed.tokens, 0)
        trees.add_tree(batch, start + len(feed.tokens), tree, paths)
        with trees.copies(self._memory(number), number, paths), self._applying(context, [feed]):
            native.check(lib.llama_decode(context, batch))
            lib.llama_synchronize(context)
        return [native.logits(context, at, self.vocabulary.size) for at in range(len(feed.tokens), batch.n_tokens)]

    def rescale(self, sequence: int, long: bool) -> int:
        """Long sequences have a context of their own, made when first needed. Being larger, it has the long factors."""
        if long and len(self._contexts) == 1:
            self._require_memory(self.pool)
            self._params.n_ctx += native.padded(1) * self._streams
            self._contexts.append(native.new_context(self._resources, self._model, self._params))
        self._long = self._long | {sequence} if long else self._long - {sequence}
        return 0

    def buffer_of(self, context: Context, capturing: bool) -> object:
        return self if self._params.kv_unified else None

    def prepare(self, context: Context) -> None:
        if edits := edits_in(context):
            self._inside().prepare(edits)
        for adapter in adapters_of(context):
            self._adapters.load(adapter, partial(require_used, self._loaded(), adapter))

    def keep_adapters(self, digests: Collection[str]) -> None:
        self._adapters.keep(digests, self._contexts)

    def anatomy(self) -> Anatomy:
        return self._inside().sites.anatomy

    def captured(self, feed: Feed) -> Iterator[Floats]:
        return self._inside().captured(feed)

    def unembed(self, stream: Floats) -> Sequence[Array]:
        return self._inside().unembed(stream, self._fed_under)

    def patched(self, sweep: Sweep, cancelled: Callable[[], bool]) -> Generator[Sequence[Array], None, None]:
        return run_sweep(self._inside().loaded, self._inside().sites, sweep, cancelled)

    def memory_bytes(self) -> int:
        return machine.resident_memory()

    def close(self) -> None:
        self._resources.close()

    def _loaded(self) -> Loaded:
        return Loaded(
            model=self._model,
            params=self._params,
            hook=Hook(self._params),
            adapters=self._adapters,
            vocabulary_size=self.vocabulary.size,
            sequence_cells=self._sequence_cells,
            short_context=self.short_context,
            window=self._window,
            require_cache=self._require_memory,
        )

    def _inside(self) -> Interior:
        if not self._interior:
            self._interior = Interior(self._loaded())
            self._resources.callback(self._interior.free)
        return self._interior

    def _applying(self, context: Any, feeds: Sequence[Feed]) -> AbstractContextManager[None]:
        self._adapters.apply(context, self._fed_under)
        plain = not (self._interior or any(edits_in(feed.context) or feed.capture for feed in feeds))
        return nullcontext() if plain else self._inside().applying(context, feeds)

    def _keep(self, sequence: int, count: int, source: int) -> int:
        if self._interior:
            self._interior.recorder.keep(sequence, count, source)
        return self._positions.keep(sequence, count, source)

    def _require_memory(self, cells: int, weight_bytes: int = 0) -> None:
        if self._token_bytes is not None:
            cache_bytes = cells * self._token_bytes
            machine.require_memory(weight_bytes, cache_bytes, machine.available_memory(), "use a smaller quant")

    def _context(self, sequence: int) -> Any:
        return self._contexts[sequence in self._long]

    def _memory(self, sequence: int) -> Any:
        return lib.llama_get_memory(self._context(sequence))

    def _unused(self, besides: int) -> list[int]:
        numbers = range(self._params.n_seq_max)
        return [number for number in numbers if number != besides and not self._positions.length(number)]

    def _slide(self, sequence: int) -> None:
        """Forget what is outside the next token's window, where llama.cpp would still attend to it."""
        if self._window and (start := self._positions.position(sequence) + 1 - self._window) > 0:
            lib.llama_memory_seq_rm(self._memory(sequence), sequence, 0, start)

    def _decode(self, feeds: Sequence[Feed]) -> dict[int, Sequence[Array]]:
        batch, wanted, context = self._batch, {}, self._context(feeds[0].sequence)
        batch.n_tokens = 0
        for feed in feeds:
            self._slide(feed.sequence)
            start = self._positions.position(feed.sequence)
            self._positions.advance(feed.sequence, len(feed.tokens))
            native.add_to_batch(batch, feed.sequence, start, feed.tokens, feed.rows)
            wanted[feed.sequence] = range(batch.n_tokens - feed.rows, batch.n_tokens)
        with self._applying(context, feeds):
            native.check(lib.llama_decode(context, batch))
        lib.llama_synchronize(context)
        size = self.vocabulary.size
        return {number: [native.logits(context, at, size) for at in indices] for number, indices in wanted.items()}

    def _context_params(self, config: ModelConfig, exact: bool, takes_media: bool) -> Any:
        params = lib.llama_context_default_params()
        params.n_seq_max = self.n_sequences
        params.kv_unified = not config.n_seq_max  # one pool; or else a whole context for each sequence
        params.n_ctx = native.padded(self.pool) if params.kv_unified else native.padded(self.n_ctx) * self.n_sequences
        self.chunk = min(self.chunk, self.n_ctx)
        tile = min(config.n_ubatch or GPU_CHUNK, native.padded(self.n_ctx)) if takes_media else 0
        params.n_batch = max(self.chunk, self.n_sequences, tile)
        params.n_ubatch = min(config.n_ubatch or GPU_CHUNK, params.n_batch)
        params.n_threads = config.n_threads or machine.cpu_count()
        params.n_threads_batch = config.n_threads_batch or params.n_threads
        params.cb_eval_user_data = id(self)  # by which `Hook` finds the callback's place in a context
        if exact:
            params.type_k = params.type_v = lib.GGML_TYPE_F32
            params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED  # which would round them to 16 bits
        return params
