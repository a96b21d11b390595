"""A transformers language model as an `Engine`. Each sequence has its own KV cache, or a row of the batch's."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError
from nbkit.decoding.arrays import Array, ArrayOps, NumpyOps
from nbkit.decoding.batching import batch_of
from nbkit.decoding.captures import Anatomy, Floats
from nbkit.decoding.context import Context, HeadsOff, Scales, adapters_of, edits_in, scales_of
from nbkit.decoding.edits import Sweep
from nbkit.decoding.engine import Feed, Vocabulary
from nbkit.decoding.likelihoods import Likelihood
from nbkit.decoding.multimodal import MediaProcessor, SequencePositions, tile_at
from nbkit.decoding.packing import MOST_ROWS, Pass
from nbkit.engines.settings import CPU_CHUNK, GPU_CHUNK, sequence_limits
from nbkit.engines.transformers import kv_cache
from nbkit.engines.transformers.adapters import Adapters
from nbkit.engines.transformers.causal_lm import load_causal_lm
from nbkit.engines.transformers.devices import TORCH_THREADS
from nbkit.engines.transformers.inside import Inside, Taps, joined
from nbkit.engines.transformers.ops import TorchOps
from nbkit.engines.transformers.processor import TransformersProcessor, placeholder_ids
from nbkit.engines.transformers.replay import Replays
from nbkit.engines.transformers.rotary import long_factors
from nbkit.engines.transformers.sweeps import CancelledError, SweepRunner
from nbkit.engines.transformers.tile_inputs import TileInputs
from nbkit.engines.transformers.tokenizer import TokenizerVocabulary
from nbkit.engines.transformers.trees import TreeReader, path_of
from nbkit.engines.transformers.weight_layout import weight_bytes
from nbkit.sources.positions import short_context
from nbkit.sources.source import Source
from nbkit.sources.weights import declared_end_ids

_CACHE_ARGUMENTS = ("past_key_values", "cache_params", "cache", "state")
_COPY = -2  # the number of a sequence's short-lived copy
_SWEEP_CHUNKS = 4  # the positions in one pass of a sweep
_MOST_REPLAYS = 4  # sets of adapters that are recorded
# A model in memory may be loaded twice, and one engine must not run it while the other has switched its attention.
_locks: WeakKeyDictionary[Any, threading.Lock] = WeakKeyDictionary()


class TransformersEngine:
    mixes_contexts = True

    def __init__(self, source: Source, config: ModelConfig) -> None:
        self._loaded, tokenizer = load_causal_lm(source, config)
        model, self._device, self.info = self._loaded.model, self._loaded.device, self._loaded.info
        self._on_cpu = self._device.type == "cpu"
        # Wrappers such as PEFT's pass their arguments on to the model inside.
        inner = model.get_base_model() if hasattr(model, "get_base_model") else getattr(model, "_orig_mod", model)
        arguments = inspect.signature(inner.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), "")
        self._trims_logits = "logits_to_keep" in arguments
        self._caches: dict[int, Any] = {}
        self._batches: dict[Scales, kv_cache.BatchedCache] = {}
        self._can_batch = {"position_ids", "attention_mask"} <= arguments.keys()
        self._positions = SequencePositions()
        self._long_rope: set[int] = set()  # the sequences that use LongRoPE's long factors
        self.short_context = short_context(model.config.get_text_config().to_dict())
        self._prefill_threads = config.n_threads_batch or self._loaded.threads
        self._lock = _locks.setdefault(inner, threading.Lock())
        self._found: Inside | None = None
        self._tree_cells: int | None = None
        self._recorded: dict[int, list[torch.Tensor]] = {}  # by layer, from each pass of the last feed
        self._adapters: Adapters | None = None
        self._fed_under: Scales = ()
        self._can_replay = source.model is None and self._on_cpu and self.info.precision == "float32"
        self._replays: dict[Scales, Replays] = {}

        end_ids = declared_end_ids(
            getattr(model.config.get_text_config(), "eos_token_id", None), model.generation_config.eos_token_id
        )
        size = model.config.get_text_config().vocab_size
        processor = tokenizer if hasattr(tokenizer, "tokenizer") else None
        self.vocabulary: Vocabulary = TokenizerVocabulary(
            processor.tokenizer if processor else tokenizer, size, end_ids
        )
        self._tiles: TileInputs | None = None
        self.media_processor: MediaProcessor | None = None
        if placeholders := placeholder_ids(model.config.to_dict()):
            self._tiles = TileInputs(inner, placeholders.get("image"))
            if given := source.folder if source.model is None else processor:
                self.media_processor = TransformersProcessor(
                    given, config.trust_remote_code, placeholders, self.vocabulary, self._tiles.positions
                )
        self.ops: ArrayOps = NumpyOps() if self._on_cpu else TorchOps(self._device)
        assert self.info.n_ctx is not None
        self.n_ctx = self.max_prompt = self.info.n_ctx
        self.weight_bytes = weight_bytes(model)
        token_bytes = kv_cache.token_bytes(model.config, model.dtype)
        self.n_sequences, self.pool = sequence_limits(config, self.n_ctx, token_bytes)
        self.growth_bytes = self.n_ctx * token_bytes
        self.chunk = config.n_batch or (CPU_CHUNK if self._on_cpu else GPU_CHUNK)
        if not self._returns_cache():
            raise LoadError(f"{type(model).__name__} hands on no cache between tokens. Choose another model.")

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        self._recorded, self._fed_under = {}, scales_of(feeds[0].context)
        with self._running(self._fed_under):
            rows = self._decode_batch(feeds) if len(feeds) > 1 else {}
            for feed in feeds:
                if feed.sequence not in rows:
                    self._leave_batch(feed.sequence)
                    rows[feed.sequence] = [row for part in self._parts(feed) for row in self._forward(part)]
            return [rows[feed.sequence] for feed in feeds]

    def copy(self, source: int, target: int) -> bool:
        self._leave_batch(source)
        cache, length = self._caches.get(source), self._positions.length(source)
        shares = kv_cache.holds_every_token(cache, length)
        if (copied := kv_cache.shared_copy(cache) if shares else kv_cache.own_copy(cache)) is None:
            return False
        self._caches[target] = copied
        self._positions.keep(target, length, source)
        return True

    def fork(self, source: int, target: int, shared: int) -> bool:
        length = self._positions.length(source)
        batch = next((each for each in self._batches.values() if {source, target} <= set(each.sequences)), None)
        if batch is None or self._positions.length(target) != length:
            return False
        with torch.inference_mode():
            batch.copy_row(source, target, shared)
        self._positions.keep(target, length, source)
        return True

    def rewind(self, sequence: int, keep: int) -> int:
        self._leave_batch(sequence)
        cache, length = self._caches.pop(sequence, None), self._positions.length(sequence)
        if keep == 0 or (keep < length and not kv_cache.holds_every_token(cache, length)):
            return self._positions.keep(sequence, 0)
        if keep < length:
            with torch.inference_mode():
                cache.crop(keep - length)
        self._caches[sequence] = cache
        return self._positions.keep(sequence, keep)

    def rescale(self, sequence: int, long: bool) -> int:
        self._long_rope = self._long_rope | {sequence} if long else self._long_rope - {sequence}
        return 0

    def prepare(self, context: Context) -> None:
        for change in edits_in(context):
            self.anatomy()
            for layer, _ in change.heads if isinstance(change, HeadsOff) else ():
                self._inside().projection(layer)
        for adapter in adapters_of(context):
            self._adapters = self._adapters or Adapters(self._loaded.model, self.info.name)
            with self._running():
                self._adapters.load(adapter, lambda: self._run_unnumbered([[20, 21]]))
        with self._running(scales_of(context)):
            pass  # adapters that cannot be stacked are refused

    def keep_adapters(self, digests: Collection[str]) -> None:
        if self._adapters:
            self._adapters.keep(digests)
            self._replays = {key: each for key, each in self._replays.items() if dict(key).keys() <= set(digests)}

    def anatomy(self) -> Anatomy:
        with self._running():
            return self._inside().anatomy

    def captured(self, feed: Feed) -> Iterator[Floats]:
        assert feed.capture is not None
        recorded, self._recorded, length = self._recorded, {}, self._positions.length(feed.sequence)
        for layer in feed.capture.layers:
            yield joined(recorded.pop(layer), feed.capture.site, length).numpy()

    def unembed(self, stream: Floats) -> Sequence[Array]:
        with self._running(self._fed_under):
            return self._rows(self._inside().unembed(torch.tensor(stream)))

    def patched(self, sweep: Sweep, cancelled: Callable[[], bool]) -> Generator[Sequence[Array], None, None]:
        length, span = len(sweep.ids), _SWEEP_CHUNKS * self.chunk
        with self._running():
            inside = self._inside()
            if length > span and not (kv_cache.is_attention_only(inside.sample_cache) or self._resumes_chunks):
                span = length
        long = self.short_context is not None and length > self.short_context
        runner = SweepRunner(inside, sweep, cancelled, span=span, pool=self.pool, long=long)
        with suppress(CancelledError):
            for patch in sweep.patches:
                with self._running(scales_of(sweep.context)):
                    rows = self._rows(runner.logits(patch))
                yield rows

    def tree_cells(self) -> int:
        if self._tree_cells is None:
            with self._running():
                longest = min(self.n_ctx, self.short_context or self.n_ctx)
                self._tree_cells = self._trees().cells(longest) if self._can_batch else 0
        return self._tree_cells

    def read_pass(self, each: Pass, cache: Any, context: Context) -> tuple[list[Likelihood], Any]:
        with self._running(scales_of(context)), self._hooked([context]):
            return self._trees().read(each, cache)

    def copy_path(self, cache: Any, cells: list[int], sequence: int) -> None:
        with torch.inference_mode():
            self._caches[sequence] = path_of(cache, cells)
        self._positions.advance(sequence, len(cells))

    def can_rewind(self, sequence: int, length: int) -> bool:
        return kv_cache.holds_every_token(self._caches.get(sequence), length)

    def most_paths(self, sequence: int, cells: int) -> int:
        return MOST_ROWS if cells <= self.tree_cells() else 1

    def feed_tree(self, feed: Feed, tree: Pass) -> Sequence[Array] | None:
        number, positions = feed.sequence, self._positions
        length, count = positions.length(number), len(feed.tokens) + len(tree.tokens)
        if length + count > self.tree_cells():
            return self._feed_path(feed, tree.tokens)
        self._leave_batch(number)
        with self._running(scales_of(feed.context)), self._hooked([feed.context]):
            logits, self._caches[number] = self._trees().read_after(
                self._caches.get(number), length, positions.position(number), feed.tokens, tree
            )
        positions.advance(number, count)
        self.rewind(number, length + len(feed.tokens))
        return self._rows(logits)

    def memory_bytes(self) -> int:
        return self._loaded.memory_bytes()

    def close(self) -> None:
        self._adapters = self._tiles = self.media_processor = self._found = None
        self._batches.clear()
        self._replays.clear()
        self._caches.clear()
        torch.set_num_threads(TORCH_THREADS)
        self._loaded.close()

    @contextmanager
    def _running(self, scales: Scales = ()) -> Iterator[None]:
        loaded, adapters = self._loaded, self._adapters
        with (
            self._lock,
            torch.inference_mode(),
            loaded.eval_mode() if loaded.model.training else nullcontext(),
            adapters.applied(scales) if adapters and scales else nullcontext(),
        ):
            yield

    def _returns_cache(self) -> bool:
        """Some models that take a `cache`, such as RecurrentGemma, keep their state to themselves."""
        if self._cache_argument != "cache":
            return bool(self._cache_argument)
        with self._running():
            return self._run_unnumbered([[20, 21]])[1] is not None

    def _inside(self) -> Inside:
        if self._found is None:
            self._found = Inside(self._loaded.model, self._run_unnumbered, self.info.name, self.n_ctx)
        return self._found

    def _trees(self) -> TreeReader:
        run = partial(self._run, threads=self._prefill_threads, long=False)
        spatial = bool(self._tiles and self._tiles.spatial)
        return TreeReader(run, self._loaded.model, self._device, self._cache_argument, spatial)

    def _hooked(self, contexts: list[Context], capturing: bool = False) -> AbstractContextManager[Taps | None]:
        edited = capturing or any(map(edits_in, contexts))
        return self._inside().hooked(contexts) if edited else nullcontext()

    def _replayed(self, feed: Feed) -> AbstractContextManager[None]:
        decodes = len(feed.tokens) == 1 and not feed.capture and not tile_at(feed.tokens, 0)
        if not (self._can_replay and decodes and kv_cache.is_attention_only(self._caches.get(feed.sequence))):
            return nullcontext()
        if (scales := self._fed_under) not in self._replays:
            if scales and len(self._replays) >= _MOST_REPLAYS:
                return nullcontext()
            matrices = self._adapters.matrices(scales) if self._adapters else []
            self._replays[scales] = Replays(self._loaded.model, matrices)
        return self._replays[scales].applied()

    def _feed_path(self, feed: Feed, path: list[int]) -> Sequence[Array] | None:
        """A tree that is one path needs no mask. A cache that could not forget the path is copied for it."""
        if feed.tokens:
            self.feed([feed])
        number, length = feed.sequence, self._positions.length(feed.sequence)
        reader = number if not length or self.can_rewind(number, length + len(path)) else _COPY
        if reader == _COPY and not self.copy(number, _COPY):
            return None
        self.rescale(reader, number in self._long_rope)
        try:
            return self.feed([Feed(reader, path, len(path), feed.context)])[0]
        finally:
            self.rewind(reader, 0 if reader == _COPY else length)

    def _decode_batch(self, feeds: Sequence[Feed]) -> dict[int, Sequence[Array]]:
        """One forward pass for the sequences that can share it. The batch is kept until its members change."""
        by_number = {feed.sequence: feed for feed in feeds}
        lengths = {number: self._positions.length(number) for number in by_number if self._can_batch}
        able = {n: size for n, size in lengths.items() if kv_cache.holds_every_token(self._caches.get(n), size + 1)}
        if not (members := batch_of(able, self._long_rope)):
            return {}
        if (batch := self._batches.get(self._fed_under)) is None or batch.sequences != members:
            self._leave_batch(*members, *(batch.sequences if batch else ()))
            batch = kv_cache.BatchedCache({number: self._caches[number] for number in members})
            self._batches[self._fed_under] = batch
        with self._hooked([by_number[number].context for number in members]):
            output = self._run(
                [list(by_number[number].tokens) for number in members],
                1,
                self._loaded.threads,
                members[0] in self._long_rope,
                attention_mask=batch.mask(self._device),
                position_ids=self._position_ids(list(map(self._positions.position, members)), 1),
                **{self._cache_argument: batch.cache},
            )
        for number in members:
            self._positions.advance(number, 1)
        return {number: [row] for number, row in zip(members, self._rows(output.logits[:, -1]), strict=True)}

    def _leave_batch(self, *sequences: int) -> None:
        """The sequences under each set of adapters have a batch of their own."""
        for scales in [key for key, batch in self._batches.items() if set(sequences) & set(batch.sequences)]:
            with torch.inference_mode():
                self._batches.pop(scales).split()

    def _parts(self, feed: Feed) -> list[Feed]:
        """The feed as it is, or token by token for a recurrent model that cannot take a chunk."""
        cache = self._caches.get(feed.sequence)
        if (
            len(feed.tokens) == 1
            or cache is None
            or kv_cache.is_attention_only(cache)
            or tile_at(feed.tokens, 0)
            or self._resumes_chunks
        ):
            return [feed]
        first_row = len(feed.tokens) - feed.rows
        return [feed._replace(tokens=[token], rows=int(at >= first_row)) for at, token in enumerate(feed.tokens)]

    @cached_property
    def _resumes_chunks(self) -> bool:
        """Whether a chunk continues from the recurrent state. Models like Mamba silently reset it."""

        def last_logits(*sizes: int) -> Array:
            ids = iter(range(20, 32))
            rows = [self._forward(Feed(-1, [next(ids) for _ in range(size)], 1)) for size in sizes]
            self.rewind(-1, 0)
            return rows[-1][0]

        whole, stepwise, chunked = last_logits(12), last_logits(10, 1, 1), last_logits(10, 2)
        rounding = float(abs(whole - stepwise).max())
        return float(abs(whole - chunked).max()) <= 3 * rounding + 1e-4

    def _forward(self, feed: Feed) -> Sequence[Array]:
        number, positions, tile = feed.sequence, self._positions, tile_at(feed.tokens, 0)
        options = {self._cache_argument: self._caches.get(number)}
        if self._tiles and tile:
            length, position = positions.length(number), positions.position(number)
            options |= self._tiles.forward_arguments(tile, feed.tokens, length, position)
        if self._tiles and self._tiles.spatial and options.get("position_ids") is None:
            options["position_ids"] = self._position_ids([positions.position(number)], len(feed.tokens))
        threads = self._loaded.threads if len(feed.tokens) == 1 else self._prefill_threads
        ids = [list(map(int, feed.tokens))]
        capture = feed.capture if feed.rows else None
        with self._hooked([feed.context], capture is not None) as taps, self._replayed(feed):
            if taps and capture:
                taps.record(capture, feed.rows, lambda layer, part: self._recorded.setdefault(layer, []).append(part))
                taps.last_logits_only()
            output = self._run(ids, 0 if capture else max(feed.rows, 1), threads, number in self._long_rope, **options)
        cache = output[self._cache_argument]
        self._caches[number] = cache if cache is options[self._cache_argument] else kv_cache.preallocated(cache)
        positions.advance(number, len(feed.tokens), tile)
        return self._rows(output.logits[0, -feed.rows :]) if feed.rows else []

    def _run_unnumbered(
        self, ids: list[list[int]], cache: Any = None, start: int = 0, long: bool = False
    ) -> tuple[Any, Any]:
        """A `Run`, for text that belongs to no sequence."""
        options = {self._cache_argument: cache}
        if self._tiles and self._tiles.spatial:
            options["position_ids"] = self._position_ids([start] * len(ids), len(ids[0]))
        output = self._run(ids, 0, self._prefill_threads, long, **options)
        return output.logits, output.get(self._cache_argument)

    def _run(self, ids: list[list[int]], rows: Any, threads: int, long: bool, **options: Any) -> Any:
        """Logits are wanted at the last `rows` positions, with 0 at all, or at those in a tensor or a list."""
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        if self._trims_logits:
            options["logits_to_keep"] = rows
        model = self._loaded.model
        with long_factors(model, self.short_context) if long and self.short_context else nullcontext():
            return model(input_ids=torch.tensor(ids, device=self._device), use_cache=True, return_dict=True, **options)

    def _rows(self, logits: torch.Tensor) -> list[Array]:
        return list(logits.float().numpy() if self._on_cpu else logits.float().to(self._device))

    def _position_ids(self, starts: list[int], count: int) -> torch.Tensor:
        positions = torch.tensor(starts, device=self._device)[:, None] + torch.arange(count, device=self._device)
        return positions.expand(3, -1, -1) if self._tiles and self._tiles.spatial else positions
