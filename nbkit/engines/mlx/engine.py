"""An MLX model under the decode loop. With one sequence, it starts each step before the host reads the last token."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_reduce

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError
from nbkit.decoding.arrays import Array, ArrayOps
from nbkit.decoding.batching import batch_of
from nbkit.decoding.captures import Anatomy, Floats
from nbkit.decoding.context import Adapter, Context
from nbkit.decoding.edits import Sweep, edits_of
from nbkit.decoding.engine import Feed, Vocabulary
from nbkit.decoding.multimodal import MediaProcessor, SequencePositions, Tile, tile_at
from nbkit.engines.mlx.blocks import Blocks, Tap, edit_tap
from nbkit.engines.mlx.caches import in_order
from nbkit.engines.mlx.captures import Captured
from nbkit.engines.mlx.config import uses_mlx_vlm
from nbkit.engines.mlx.models import TextModel, VisionModel, uses_gpu
from nbkit.engines.mlx.ops import MlxOps
from nbkit.engines.mlx.sweeps import SweepRun
from nbkit.engines.settings import CPU_CHUNK, GPU_CHUNK, context_length, sequence_limits
from nbkit.engines.transformers.processor import TransformersProcessor, placeholder_ids
from nbkit.engines.transformers.tokenizer import TokenizerVocabulary, load_tokenizer
from nbkit.sources import weights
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
        self._batch: tuple[list[int], list[Any]] | None = None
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
        self.info = source.info("mlx", precision, "gpu" if self._on_gpu else "cpu", self.n_ctx)

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        self._batching, self._captured = len(feeds) > 1, None
        self._contexts.update({feed.sequence: feed.context for feed in feeds})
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
        if any(isinstance(change, Adapter) for change in context):
            raise InputError("The mlx backend takes no adapters. Merge the adapter into the model, and load that.")
        with self._blocks().tapped(map(edit_tap, edits_of([context], self.anatomy()))):
            pass  # a place that cannot be reached is refused

    def anatomy(self) -> Anatomy:
        return self._blocks().anatomy

    def captured(self, feed: Feed) -> Iterator[Floats]:
        captured, self._captured = self._captured, None
        return iter(captured or ())

    def unembed(self, stream: Floats) -> Sequence[Array]:
        mx.eval(rows := self._blocks().unembed(stream))
        return list(rows)

    def patched(self, sweep: Sweep, cancelled: Callable[[], bool]) -> Generator[Sequence[Array], None, None]:
        return SweepRun(self._blocks(), sweep, cancelled, self.chunk, self.pool).batches()

    def memory_bytes(self) -> int:
        return mx.get_active_memory() if self._on_gpu else machine.resident_memory()

    def close(self) -> None:
        mx.synchronize()
        self._model = self._batch = self._found_blocks = self._captured = None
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
        with self._tapped([sequence], taps):
            return self._model.logits(tokens[None], self._caches[sequence], tile)[0]

    def _tapped(self, sequences: Sequence[int], taps: Sequence[Tap] = ()) -> AbstractContextManager[None]:
        """The edits of these sequences' contexts, and then `taps`."""
        contexts = [self._contexts[number] for number in sequences]
        if not (taps or any(contexts)):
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
        if self._batch is None or self._batch[0] != members:
            self._leave_batch()
            layers = zip(*(self._caches[number] for number in members), strict=True)
            self._batch = members, [caches[0].merge(list(caches)) for caches in layers]
            self._caches.update({number: self._model.new_cache() for number in members})
        self._model.use_long_factors(members[0] in self._long)
        with self._tapped(members):
            logits = self._model.logits(mx.array([tokens[n] for n in members]), self._batch[1])
        mx.eval(rows := logits[:, -1].astype(mx.float32))
        for number in members:
            self._positions.advance(number, 1)
        return {number: [rows[index]] for index, number in enumerate(members)}

    def _leave_batch(self, sequence: int | None = None) -> None:
        if self._batch and sequence in (None, *self._batch[0]):
            (members, layers), self._batch = self._batch, None
            for index, number in enumerate(members):
                self._caches[number] = [layer.extract(index) for layer in layers]

    def _has_plain_cache(self, sequence: int) -> bool:
        """No sliding window and no recurrent state."""
        return all(type(cache).__name__ == "KVCache" for cache in self._caches[sequence])
