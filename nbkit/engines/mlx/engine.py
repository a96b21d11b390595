"""An MLX model under the decode loop. With one sequence, it starts each step before the host reads the last token."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_reduce

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.decoding.arrays import Array, ArrayOps
from nbkit.decoding.batching import batch_of
from nbkit.decoding.captures import Anatomy, Floats
from nbkit.decoding.context import Context, Scales, adapters_of, edits_in, scales_of
from nbkit.decoding.edits import Sweep, edits_of
from nbkit.decoding.engine import Feed, Vocabulary
from nbkit.decoding.multimodal import MediaProcessor, SequencePositions, Tile, tile_at
from nbkit.engines.mlx.adapters import Adapters
from nbkit.engines.mlx.blocks import Blocks, Tap, edit_tap
from nbkit.engines.mlx.caches import copy_row, in_order
from nbkit.engines.mlx.captures import Captured
from nbkit.engines.mlx.config import uses_mlx_vlm
from nbkit.engines.mlx.models import TextModel, VisionModel, uses_gpu
from nbkit.engines.mlx.ops import MlxOps
from nbkit.engines.mlx.sweeps import SweepRun
from nbkit.engines.settings import CPU_CHUNK, GPU_CHUNK, context_length, sequence_limits
from nbkit.engines.transformers.processor import TransformersProcessor, placeholder_ids
from nbkit.engines.transformers.tokenizer import TokenizerVocabulary, load_tokenizer
from nbkit.sources import quantized, weights
from nbkit.sources.source import Source


class MlxEngine:
    mixes_contexts = True

    def __init__(self, source: Source, folder: Path, dtype: str | None, config: ModelConfig) -> None:
        self._on_gpu = uses_gpu(config.device)
        settings = weights.read_settings(folder / "config.json")
        text = weights.text_settings(folder)
        bits = settings.get("quantization", {}).get("bits")
        dtype = dtype or (None if self._on_gpu else "float32")
        self.ops: ArrayOps = MlxOps()
        self.n_ctx = self.max_prompt = context_length(config, text.get("max_position_embeddings") or text.get("n_ctx"))
        width = 4 if dtype == "float32" else 2
        token_bytes = weights.cache_values_per_token(text) * width
        self.n_sequences, self.pool = sequence_limits(config, self.n_ctx, token_bytes)
        self.growth_bytes = self.n_ctx * token_bytes
        self.chunk = config.n_batch or (GPU_CHUNK if self._on_gpu else CPU_CHUNK)
        if config.check_memory:
            size = weights.weight_bytes(folder) if bits else weights.parameter_count(folder) * width
            cache = token_bytes * self.n_ctx * (config.n_seq_max or 1)
            machine.require_memory(size, cache, machine.available_memory(), "use a quant such as 4bit")
        if "model_file" in settings and not config.trust_remote_code:
            raise weights.refuse_remote_code(source.name)

        self._resources = ExitStack()
        self._resources.enter_context(mx.stream(mx.new_stream(mx.Device(mx.gpu if self._on_gpu else mx.cpu))))
        self._model: Any = (VisionModel if uses_mlx_vlm(settings) else TextModel)(
            folder, dtype, config.trust_remote_code
        )
        self.weight_bytes = tree_reduce(lambda total, array: total + array.nbytes, self._model.module.parameters(), 0)
        self._caches: dict[int, list[Any]] = {}
        self._batches: dict[Scales, tuple[list[int], list[Any]]] = {}
        self._adapters: Adapters | None = None
        self._fed_under: Scales = ()
        self._batching = False
        self._positions = SequencePositions()
        self._queued: dict[int, Array] = {}
        self._long: set[int] = set()
        self._contexts: dict[int, Context] = {}
        self._found_blocks: Blocks | None = None
        self._captured: Captured | None = None
        self.short_context: int | None = self._model.short_context
        # Shapes are known without computing anything.
        logits = self._model.logits(mx.array([[0]]), self._model.new_cache())
        tokenizer = load_tokenizer(folder, config.trust_remote_code)
        self.vocabulary: Vocabulary = TokenizerVocabulary(tokenizer, logits.shape[-1], weights.folder_end_ids(folder))
        self.media_processor: MediaProcessor | None = None
        if isinstance(self._model, VisionModel):
            kinds = placeholder_ids(settings)
            self.media_processor = TransformersProcessor(folder, config.trust_remote_code, kinds, self.vocabulary)
        precision = f"{bits}bit" if bits else str(logits.dtype).rpartition(".")[2]
        if not bits and (stored := quantized.name_of(quantized.stored_quantization(source))):
            packed = any(hasattr(module, "bits") for module in self._model.module.modules())
            precision = stored if packed else f"{precision} from {stored}"
        self.info = source.info("mlx", precision, "gpu" if self._on_gpu else "cpu", self.n_ctx)

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        self._batching, self._captured = len(feeds) > 1, None
        self._contexts.update({feed.sequence: feed.context for feed in feeds})
        self._fed_under = scales_of(feeds[0].context)
        rows = self._batched_step(feeds) if self._batching else {}
        return [rows.get(feed.sequence) or self._rows(feed) for feed in feeds]

    def queue(self, sequence: int, token: Array) -> None:
        if not self._batching:
            self._queued[sequence] = self._forward(sequence, token.reshape(1))[-1].astype(mx.float32)
            mx.async_eval(self._queued[sequence])

    def copy(self, source: int, target: int) -> bool:
        self._leave_batch(source)
        if not self._has_plain_cache(source):
            return False
        for own, other in zip(self._caches[target], self._caches[source], strict=True):
            own.update_and_fetch(other.keys[..., : other.offset, :], other.values[..., : other.offset, :])
        self._positions.keep(target, self._positions.length(source), source)
        return True

    def fork(self, source: int, target: int, shared: int) -> bool:
        length = self._positions.length(source)
        members, layers = next((each for each in self._batches.values() if source in each[0]), ([], []))
        if target in members and self._positions.length(target) == length:
            copy_row(layers, members.index(source), members.index(target), shared)
        else:
            self._leave_batch(source, target)
            self._caches[target] = copy.deepcopy(self._caches[source])  # an array's data is shared until it changes
        self._positions.keep(target, length, source)
        return True

    def rewind(self, sequence: int, keep: int) -> int:
        self._leave_batch(sequence)
        self._queued.pop(sequence, None)
        mx.clear_cache()
        if keep and all(cache.is_trimmable() for cache in self._caches[sequence]):
            for cache in self._caches[sequence]:
                cache.trim(self._positions.length(sequence) - keep)
        else:
            self._caches[sequence], keep = self._model.new_cache(), 0
        return self._positions.keep(sequence, keep)

    def rescale(self, sequence: int, long: bool) -> int:
        self._long = self._long | {sequence} if long else self._long - {sequence}
        return 0

    def prepare(self, context: Context) -> None:
        for adapter in adapters_of(context):
            self._adapters = self._adapters or Adapters(self._model, self.info.name)
            self._adapters.load(adapter)
        with self._adapted(scales_of(context)), self._edited([context]):
            pass  # a place that cannot be reached is refused

    def keep_adapters(self, digests: Collection[str]) -> None:
        if self._adapters:
            self._adapters.keep(digests)

    def anatomy(self) -> Anatomy:
        return self._blocks().anatomy

    def captured(self, feed: Feed) -> Iterator[Floats]:
        captured, self._captured = self._captured, None
        return iter(captured or ())

    def unembed(self, stream: Floats) -> Sequence[Array]:
        with self._adapted(self._fed_under):
            mx.eval(rows := self._blocks().unembed(stream))
        return list(rows)

    def patched(self, sweep: Sweep, cancelled: Callable[[], bool]) -> Generator[Sequence[Array], None, None]:
        with closing(SweepRun(self._blocks(), sweep, cancelled, self.chunk, self.pool).batches()) as batches:
            while True:
                with self._adapted(scales_of(sweep.context)):  # not between two batches, when others are fed
                    rows = next(batches, None)
                if rows is None:
                    return
                yield rows

    def memory_bytes(self) -> int:
        return mx.get_active_memory() if self._on_gpu else machine.resident_memory()

    def close(self) -> None:
        mx.synchronize()
        self._model = self._adapters = self._found_blocks = self._captured = None
        self._batches.clear()
        self._caches.clear()
        self._queued.clear()
        machine.release_memory()
        mx.clear_cache()
        self._resources.close()
        mx.clear_streams()  # left to the thread's end, this needs the GIL, and aborts a process that is exiting

    def _rows(self, feed: Feed) -> Sequence[Array]:
        if feed.sequence in self._queued:
            return [self._queued.pop(feed.sequence)]
        tokens, taps = mx.array(list(map(int, feed.tokens))), self._begin_capture(feed)
        logits = self._forward(feed.sequence, tokens, tile_at(feed.tokens, 0), taps)
        rows = logits[-feed.rows :].astype(mx.float32) if feed.rows else []
        # With no rows wanted, the output layer is never computed.
        mx.eval(rows, [cache.state for cache in self._caches[feed.sequence]])
        return [rows[index] for index in range(len(rows))]

    def _begin_capture(self, feed: Feed) -> list[Tap]:
        if not feed.capture:
            return []
        if not (start := self._positions.length(feed.sequence)):
            self._caches[feed.sequence] = in_order(self._model.new_cache())
        if not feed.rows:
            return []
        self._captured = Captured(self._blocks(), feed.capture, feed.rows, start + len(feed.tokens))
        return [*self._captured.taps(), self._blocks().last_position()]

    def _forward(self, sequence: int, tokens: Array, tile: Tile | None = None, taps: Sequence[Tap] = ()) -> Array:
        self._leave_batch(sequence)
        self._positions.advance(sequence, len(tokens))
        self._model.use_long_factors(sequence in self._long)
        with self._adapted(scales_of(context := self._contexts[sequence])), self._edited([context], taps):
            return self._model.logits(tokens[None], self._caches[sequence], tile)[0]

    def _adapted(self, scales: Scales) -> AbstractContextManager[None]:
        return self._adapters.applied(scales) if self._adapters and scales else nullcontext()

    def _edited(self, contexts: Sequence[Context], taps: Sequence[Tap] = ()) -> AbstractContextManager[None]:
        """The edits of these sequences' contexts, and then `taps`."""
        if not (taps or any(map(edits_in, contexts))):
            return nullcontext()
        return self._blocks().tapped([*map(edit_tap, edits_of(contexts, self.anatomy())), *taps])

    def _blocks(self) -> Blocks:
        self._found_blocks = self._found_blocks or Blocks(self._model, self.info.name)
        return self._found_blocks

    def _batched_step(self, feeds: Sequence[Feed]) -> dict[int, Sequence[Array]]:
        """One forward pass for the sequences that can share it. The batch stands until its members change."""
        tokens = {feed.sequence: list(feed.tokens) for feed in feeds if feed.sequence not in self._queued}
        lengths = {number: self._positions.length(number) for number in tokens if self._has_plain_cache(number)}
        if not (members := batch_of(lengths, self._long)):
            return {}
        if (batch := self._batches.get(self._fed_under)) is None or batch[0] != members:
            self._leave_batch(*members, *(batch[0] if batch else ()))
            layers = zip(*(self._caches[number] for number in members), strict=True)
            batch = self._batches[self._fed_under] = members, [caches[0].merge(list(caches)) for caches in layers]
            self._caches.update({number: self._model.new_cache() for number in members})
        self._model.use_long_factors(members[0] in self._long)
        with self._adapted(self._fed_under), self._edited([self._contexts[number] for number in members]):
            logits = self._model.logits(mx.array([tokens[n] for n in members]), batch[1])
        mx.eval(rows := logits[:, -1].astype(mx.float32))
        for number in members:
            self._positions.advance(number, 1)
        return {number: [rows[index]] for index, number in enumerate(members)}

    def _leave_batch(self, *sequences: int) -> None:
        """The sequences under each set of adapters have a batch of their own."""
        for scales in [key for key, (members, _) in self._batches.items() if set(sequences) & set(members)]:
            members, layers = self._batches.pop(scales)
            for index, number in enumerate(members):
                self._caches[number] = [layer.extract(index) for layer in layers]

    def _has_plain_cache(self, sequence: int) -> bool:
        """No sliding window and no recurrent state."""
        return all(type(cache).__name__ == "KVCache" for cache in self._caches[sequence])
