"""An MLX model under the decode loop. Running alone, it starts on each token before the host has read it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_reduce

from nbkit.backends import weights
from nbkit.backends.mlxlm.families import sees
from nbkit.backends.mlxlm.models import SeeingModel, TextModel
from nbkit.backends.mlxlm.ops import MlxOps
from nbkit.backends.processor import ProcessorSenses, load_processor, placeholder_ids, processor_template
from nbkit.backends.settings import CPU_CHUNK, GPU_CHUNK, context_length, sequence_limits
from nbkit.backends.sources import Source
from nbkit.backends.tokenizer import TokenizerVocabulary, load_tokenizer
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError
from nbkit.core.identity import ModelInfo
from nbkit.decoding.arrays import Array, ArrayOps
from nbkit.decoding.engine import Feed, Vocabulary
from nbkit.decoding.grouping import batch_of
from nbkit.decoding.media import Ledger, Senses, Tile, tile_at


class MlxEngine:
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
        self._model: Any = (SeeingModel if sees(settings) else TextModel)(folder, dtype, config.trust_remote_code)
        self.weight_bytes = tree_reduce(lambda total, array: total + array.nbytes, self._model.module.parameters(), 0)
        self._caches: dict[int, list[Any]] = {}
        self._batch: tuple[list[int], list[Any]] | None = None
        self._crowded = False
        self._ledger = Ledger()
        self._queued: dict[int, Array] = {}
        self._long: set[int] = set()
        self.short_context: int | None = self._model.short_context
        # Shapes are known without computing anything.
        logits = self._model.logits(mx.array([[0]]), self._model.new_cache())
        tokenizer = load_tokenizer(folder, config.trust_remote_code)
        self.vocabulary: Vocabulary = TokenizerVocabulary(tokenizer, logits.shape[-1], weights.folder_end_ids(folder))
        self.senses: Senses | None = None
        if isinstance(self._model, SeeingModel):
            self.vocabulary.chat_template = processor_template(folder) or self.vocabulary.chat_template
            opening = partial(load_processor, folder, config.trust_remote_code)
            self.senses = ProcessorSenses(opening, placeholder_ids(settings), self.vocabulary)
        self.info = ModelInfo(
            source=source.name,
            backend="mlx",
            precision=f"{bits}bit" if bits else str(logits.dtype).rpartition(".")[2],
            device="gpu" if self._on_gpu else "cpu",
            n_ctx=self.n_ctx,
            revision=source.revision,
        )

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        self._crowded = len(feeds) > 1
        rows = self._together(feeds) if self._crowded else {}
        return [rows.get(feed.sequence) or self._rows(feed) for feed in feeds]

    def queue(self, sequence: int, token: Array) -> None:
        if not self._crowded:
            self._queued[sequence] = self._forward(sequence, token.reshape(1))[-1].astype(mx.float32)
            mx.async_eval(self._queued[sequence])

    def copy(self, source: int, target: int) -> bool:
        self._leave_batch(source)
        if not self._is_plain(source):
            return False
        for own, other in zip(self._caches[target], self._caches[source], strict=True):
            own.update_and_fetch(other.keys[..., : other.offset, :], other.values[..., : other.offset, :])
        self._ledger.keep(target, self._ledger.length(source), source)
        return True

    def rewind(self, sequence: int, keep: int) -> int:
        self._leave_batch(sequence)
        self._queued.pop(sequence, None)
        mx.clear_cache()
        if keep and all(cache.is_trimmable() for cache in self._caches[sequence]):
            for cache in self._caches[sequence]:
                cache.trim(self._ledger.length(sequence) - keep)
        else:
            self._caches[sequence], keep = self._model.new_cache(), 0
        return self._ledger.keep(sequence, keep)

    def rescale(self, sequence: int, long: bool) -> int:
        self._long = self._long | {sequence} if long else self._long - {sequence}
        return 0

    def memory_bytes(self) -> int:
        return mx.get_active_memory() if self._on_gpu else machine.resident_memory()

    def close(self) -> None:
        mx.synchronize()
        self._model = self._batch = None
        self._caches.clear()
        self._queued.clear()
        machine.release_memory()
        mx.clear_cache()
        self._resources.close()
        mx.clear_streams()  # left to the thread's end, this needs the GIL, and aborts a process that is exiting

    def _rows(self, feed: Feed) -> Sequence[Array]:
        if feed.sequence in self._queued:
            return [self._queued.pop(feed.sequence)]
        logits = self._forward(feed.sequence, mx.array(list(map(int, feed.tokens))), tile_at(feed.tokens, 0))
        rows = logits[-feed.rows :].astype(mx.float32) if feed.rows else []
        # With no rows wanted, the output layer is never computed.
        mx.eval(rows, [cache.state for cache in self._caches[feed.sequence]])
        return [rows[index] for index in range(feed.rows)]

    def _forward(self, sequence: int, tokens: Array, tile: Tile | None = None) -> Array:
        self._leave_batch(sequence)
        self._ledger.advance(sequence, len(tokens))
        self._model.use_long_factors(sequence in self._long)
        return self._model.logits(tokens[None], self._caches[sequence], tile)[0]

    def _together(self, feeds: Sequence[Feed]) -> dict[int, Sequence[Array]]:
        """One forward pass for the sequences that can share it. The batch stands until its members change."""
        tokens = {feed.sequence: list(feed.tokens) for feed in feeds if feed.sequence not in self._queued}
        if not (members := batch_of({n: self._ledger.length(n) for n in tokens if self._is_plain(n)}, self._long)):
            return {}
        if self._batch is None or self._batch[0] != members:
            self._leave_batch()
            layers = zip(*(self._caches[number] for number in members), strict=True)
            self._batch = members, [caches[0].merge(list(caches)) for caches in layers]
            self._caches.update({number: self._model.new_cache() for number in members})
        self._model.use_long_factors(members[0] in self._long)
        rows = self._model.logits(mx.array([tokens[n] for n in members]), self._batch[1])[:, -1].astype(mx.float32)
        mx.eval(rows)
        for number in members:
            self._ledger.advance(number, 1)
        return {number: [rows[index]] for index, number in enumerate(members)}

    def _leave_batch(self, sequence: int | None = None) -> None:
        if self._batch and sequence in (None, *self._batch[0]):
            (members, layers), self._batch = self._batch, None
            for index, number in enumerate(members):
                self._caches[number] = [layer.extract(index) for layer in layers]

    def _is_plain(self, sequence: int) -> bool:
        """No sliding window and no recurrent state."""
        return all(type(cache).__name__ == "KVCache" for cache in self._caches[sequence])


def uses_gpu(device: str | None) -> bool:
    has_gpu = mx.is_available(mx.Device(mx.gpu))
    if device in (None, "auto", "cpu"):
        return has_gpu and device != "cpu"
    if not has_gpu or device not in ("gpu", "metal", "mps", "cuda"):
        raise InputError(f"MLX has no device {device} here. Use {'gpu or ' if has_gpu else ''}cpu.")
    return True
