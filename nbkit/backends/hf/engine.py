"""A transformers model under the decode loop. Each sequence has a cache of its own, or a row of the running batch's."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch

from nbkit.backends.hf.caches import Batch, is_attention_only, is_whole, roomy, sharing
from nbkit.backends.hf.layout import weight_bytes
from nbkit.backends.hf.loading import token_bytes, trained_context
from nbkit.backends.hf.media import TileInputs
from nbkit.backends.hf.ops import TorchOps
from nbkit.backends.hf.rotary import long_factors
from nbkit.backends.hf.running import evaluating, identity, release, used_memory
from nbkit.backends.positions import short_context
from nbkit.backends.processor import ProcessorSenses, load_processor, placeholder_ids, processor_template
from nbkit.backends.settings import CPU_CHUNK, GPU_CHUNK, context_length, sequence_limits
from nbkit.backends.sources import Source
from nbkit.backends.tokenizer import TokenizerVocabulary
from nbkit.backends.weights import declared_end_ids
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError
from nbkit.decoding.arrays import Array, ArrayOps, NumpyOps
from nbkit.decoding.engine import Feed, Vocabulary
from nbkit.decoding.grouping import batch_of
from nbkit.decoding.media import Ledger, Senses, tile_at

_CACHE_ARGUMENTS = ("past_key_values", "cache_params", "cache", "state")
_USUAL_THREADS = torch.get_num_threads()


class TransformersEngine:
    def __init__(self, source: Source, model: Any, tokenizer: Any, config: ModelConfig) -> None:
        """For a model in memory that takes media, `tokenizer` is its processor."""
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
        self._batch: Batch | None = None
        self._batches = {"position_ids", "attention_mask"} <= arguments.keys()
        self._ledger = Ledger()
        self._long: set[int] = set()
        self.short_context = short_context(model.config.get_text_config().to_dict())
        self._decode_threads = config.n_threads or min(_USUAL_THREADS, machine.cpu_count())
        self._prefill_threads = config.n_threads_batch or self._decode_threads

        end_ids = declared_end_ids(
            getattr(model.config.get_text_config(), "eos_token_id", None), model.generation_config.eos_token_id
        )
        size = model.config.get_text_config().vocab_size
        processor = tokenizer if hasattr(tokenizer, "tokenizer") else None
        self.vocabulary: Vocabulary = TokenizerVocabulary(
            processor.tokenizer if processor else tokenizer, size, end_ids
        )
        self._tiles: TileInputs | None = None
        self.senses: Senses | None = None
        if placeholders := placeholder_ids(model.config.to_dict()):
            self._tiles = TileInputs(inner, placeholders.get("image"))
            self._add_senses(source, processor, placeholders)
        self.ops: ArrayOps = NumpyOps() if self._on_cpu else TorchOps(self._device)
        self.n_ctx = context_length(config, trained_context(model.config))
        self.max_prompt = self.n_ctx
        self.weight_bytes = weight_bytes(model)
        self.n_sequences, self.pool = sequence_limits(config, self.n_ctx, token_bytes(model.config, model.dtype))
        self.chunk = config.n_batch or (CPU_CHUNK if self._on_cpu else GPU_CHUNK)
        self.info = identity(source, model, self.n_ctx)

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        with torch.inference_mode(), evaluating(self._model) if self._model.training else nullcontext():
            rows = self._together(feeds) if len(feeds) > 1 else {}
            for feed in feeds:
                if feed.sequence not in rows:
                    self._leave_batch(feed.sequence)
                    rows[feed.sequence] = [row for part in self._parts(feed) for row in self._forward(part)]
            return [rows[feed.sequence] for feed in feeds]

    def copy(self, source: int, target: int) -> bool:
        self._leave_batch(source)
        if not is_whole(cache := self._caches.get(source), length := self._ledger.length(source)):
            return False
        self._caches[target] = sharing(cache)
        self._ledger.keep(target, length, source)
        return True

    def rewind(self, sequence: int, keep: int) -> int:
        self._leave_batch(sequence)
        cache, length = self._caches.pop(sequence, None), self._ledger.length(sequence)
        if keep == 0 or (keep < length and not is_whole(cache, length)):
            return self._ledger.keep(sequence, 0)
        if keep < length:
            with torch.inference_mode():
                cache.crop(keep - length)
        self._caches[sequence] = cache
        return self._ledger.keep(sequence, keep)

    def rescale(self, sequence: int, long: bool) -> int:
        self._long = self._long | {sequence} if long else self._long - {sequence}
        return 0

    def memory_bytes(self) -> int:
        return used_memory(self._device)

    def close(self) -> None:
        self._model = self._batch = self._tiles = self.senses = None
        self._caches.clear()
        torch.set_num_threads(_USUAL_THREADS)
        release(self._device)

    def _add_senses(self, source: Source, processor: Any, placeholders: dict[str, int]) -> None:
        assert self._tiles is not None
        if source.model is None:
            opening = partial(load_processor, source.folder, source.trust_remote_code)
            template = processor_template(source.folder)
        elif processor is not None:
            opening, template = partial(lambda: processor), processor.chat_template
        else:
            return
        self.vocabulary.chat_template = template if isinstance(template, str) else self.vocabulary.chat_template
        self.senses = ProcessorSenses(opening, placeholders, self.vocabulary, self._tiles.positions)

    def _together(self, feeds: Sequence[Feed]) -> dict[int, Sequence[Array]]:
        """One forward pass for the sequences that can share it. The batch stands until its members change."""
        tokens = {feed.sequence: list(feed.tokens) for feed in feeds}
        lengths = {number: self._ledger.length(number) for number in tokens if self._batches}
        whole = {n: size for n, size in lengths.items() if is_whole(self._caches.get(n), size + 1)}
        if not (members := batch_of(whole, self._long)):
            return {}
        if self._batch is None or self._batch.sequences != members:
            self._leave_batch()
            self._batch = Batch({number: self._caches[number] for number in members})
        output = self._run(
            [tokens[number] for number in members],
            1,
            self._decode_threads,
            members[0] in self._long,
            attention_mask=self._batch.mask(self._device),
            position_ids=self._position_ids(members, 1),
            **{self._cache_argument: self._batch.cache},
        )
        for number in members:
            self._ledger.advance(number, 1)
        return {number: [row] for number, row in zip(members, self._rows(output.logits[:, -1]), strict=True)}

    def _leave_batch(self, sequence: int | None = None) -> None:
        if (batch := self._batch) and sequence in (None, *batch.sequences):
            self._batch = None
            with torch.inference_mode():
                batch.split()

    def _parts(self, feed: Feed) -> list[Feed]:
        cache = self._caches.get(feed.sequence)
        if (
            len(feed.tokens) == 1
            or cache is None
            or is_attention_only(cache)
            or tile_at(feed.tokens, 0)
            or self._resumes_chunks
        ):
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
        number, ledger, tile = feed.sequence, self._ledger, tile_at(feed.tokens, 0)
        options = {self._cache_argument: self._caches.get(number)}
        if self._tiles and tile:
            options |= self._tiles.of(tile, feed.tokens, ledger.length(number), ledger.position(number))
        if self._tiles and self._tiles.spatial and options.get("position_ids") is None:
            options["position_ids"] = self._position_ids([number], len(feed.tokens))
        threads = self._decode_threads if len(feed.tokens) == 1 else self._prefill_threads
        output = self._run([list(map(int, feed.tokens))], max(feed.rows, 1), threads, number in self._long, **options)
        cache = output[self._cache_argument]
        self._caches[number] = cache if cache is options[self._cache_argument] else roomy(cache)
        ledger.advance(number, len(feed.tokens), tile)
        return self._rows(output.logits[0, -feed.rows :]) if feed.rows else []

    def _run(self, ids: list[list[int]], rows: int, threads: int, long: bool, **options: Any) -> Any:
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        if self._trims_logits:
            options["logits_to_keep"] = rows
        with long_factors(self._model, self.short_context) if long and self.short_context else nullcontext():
            return self._model(
                input_ids=torch.tensor(ids, device=self._device), use_cache=True, return_dict=True, **options
            )

    def _rows(self, logits: torch.Tensor) -> list[Array]:
        return list(logits.float().numpy() if self._on_cpu else logits.float().to(self._device))

    def _position_ids(self, sequences: list[int], count: int) -> torch.Tensor:
        starts = torch.tensor([[self._ledger.position(number)] for number in sequences], device=self._device)
        places = starts + torch.arange(count, device=self._device)
        return places.expand(3, -1, -1) if self._tiles and self._tiles.spatial else places
