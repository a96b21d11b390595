"""Embedding with llama.cpp. A converted model keeps its own tokenizer and recipe, and a GGUF file has its own."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp as lib
import numpy as np
from numpy.typing import NDArray

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError
from nbkit.decoding.arrays import NumpyOps
from nbkit.engines.embedding.encoder import Encoder
from nbkit.engines.embedding.pooling import pool
from nbkit.engines.embedding.recipe import Recipe, read_recipe
from nbkit.engines.llamacpp import native
from nbkit.engines.llamacpp.inspection import GgufFacts
from nbkit.engines.llamacpp.spacing import SCHEME, encode_unspaced
from nbkit.engines.llamacpp.vocabulary import LlamaVocabulary
from nbkit.engines.llamacpp.wordpiece import SETTINGS, WordPiece
from nbkit.engines.settings import context_length
from nbkit.engines.transformers.tokenizer import load_tokenizer
from nbkit.sources.source import Source

Encode = Callable[[str, bool], list[int]]
_SEQUENCES = 32
# The texts of a pass share one attention matrix, so a long pass costs more than it saves.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 256, 2048
_MODES = {
    lib.LLAMA_POOLING_TYPE_MEAN: "mean",
    lib.LLAMA_POOLING_TYPE_CLS: "cls",
    lib.LLAMA_POOLING_TYPE_LAST: "lasttoken",
}


class LlamaEncoder(Encoder):
    def __init__(self, source: Source, path: Path, facts: GgufFacts, converted: bool, config: ModelConfig) -> None:
        native.start()
        gpu_layers = native.layers_on_gpu(config)
        n_ctx = context_length(config, facts.trained_context)
        self.info = source.info("llama_cpp", facts.quant, "gpu" if gpu_layers else "cpu", n_ctx)
        self._encode: Encode | None = None
        if converted:
            settings = source.settings()
            self.recipe = read_recipe(source.folder, settings)
            self._use_tokenizer(load_tokenizer(source.folder, config.trust_remote_code), settings, self.info, config)
        self._pass_tokens = _GPU_PASS_TOKENS if gpu_layers else _CPU_PASS_TOKENS
        room = native.padded(max(self.info.n_ctx or 0, self._pass_tokens))
        if config.check_memory and not gpu_layers:
            # Besides any cache, a whole text's attention mask is held at once, in two precisions.
            working = room * (2 * facts.cache_values + 6 * room)
            machine.require_memory(facts.weight_bytes, working, machine.available_memory(), "use a smaller quant")

        with ExitStack() as stack:
            model = native.load_model(stack, path, gpu_layers)
            if lib.llama_model_has_encoder(model) and lib.llama_model_has_decoder(model):
                raise LoadError(f"{source.name} is an encoder with a decoder. Use the transformers backend.")
            self._context = native.new_context(stack, model, _params(config, room, converted))
            self._batch = lib.llama_batch_init(room, 0, 1)
            stack.callback(lib.llama_batch_free, self._batch)
            self._width = lib.llama_model_n_embd_out(model)
            self.vocabulary_size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
            pooling = lib.llama_pooling_type(self._context)
            if pooling == lib.LLAMA_POOLING_TYPE_RANK:
                raise LoadError(f"{source.name} ranks pairs of texts, and gives no vectors. Name an embedding model.")
            self._pools = pooling in _MODES
            if not converted:
                vocabulary = LlamaVocabulary(model, frozenset())
                stack.callback(vocabulary.close)
                self._encode = _own_tokenizer(model, vocabulary)
                self.recipe = Recipe([_MODES[pooling]]) if self._pools else Recipe.guessed(causal=facts.generates)
            self._resources = stack.pop_all()

    def pooled(self, texts: Sequence[Sequence[int]], counted: NDArray[np.bool_]) -> NDArray[np.float32]:
        vectors = []
        for rows in self._batches(texts):
            self._run([texts[row] for row in rows])
            first = 0
            for sequence, row in enumerate(rows):
                length = len(texts[row])
                if self._pools:
                    vectors.append(self._copied(lib.llama_get_embeddings_seq(self._context, sequence), 1))
                else:
                    states = self._copied(lib.llama_get_embeddings_ith(self._context, first), length)
                    vectors.append(pool(states[None], counted[None, row, :length], self.recipe.modes, NumpyOps()))
                first += length
        return np.concatenate(vectors)

    def tokenize(self, texts: list[str], special: bool) -> list[list[int]]:
        return [self._encode(text, special) for text in texts] if self._encode else super().tokenize(texts, special)

    def close(self) -> None:
        self._resources.close()

    def _batches(self, texts: Sequence[Sequence[int]]) -> Iterator[range]:
        first, tokens = 0, 0
        for row, ids in enumerate(texts):
            if row > first and (tokens + len(ids) > self._pass_tokens or row - first == _SEQUENCES):
                yield range(first, row)
                first, tokens = row, 0
            tokens += len(ids)
        yield range(first, len(texts))

    def _run(self, texts: Sequence[Sequence[int]]) -> None:
        self._batch.n_tokens = 0
        for sequence, ids in enumerate(texts):
            native.add_to_batch(self._batch, sequence, 0, ids, len(ids))
        if memory := lib.llama_get_memory(self._context):
            lib.llama_memory_clear(memory, False)
        native.check(lib.llama_decode(self._context, self._batch))

    def _copied(self, pointer: Any, rows: int) -> NDArray[np.float32]:
        return np.frombuffer(ctypes.string_at(pointer, 4 * rows * self._width), np.float32).reshape(rows, -1)


def _own_tokenizer(model: Any, vocabulary: LlamaVocabulary) -> Encode:
    """The GGUF file's tokenizer, corrected where llama.cpp's differs from transformers'."""

    def encode(text: str, special: bool) -> list[int]:
        return vocabulary.encode(text, add_special=special)

    def decode(ids: Sequence[int]) -> str:
        return b"".join(map(vocabulary.piece, ids)).decode(errors="replace")

    kind = lib.llama_vocab_type(lib.llama_model_get_vocab(model))
    if kind == lib.LLAMA_VOCAB_TYPE_SPM and native.metadata(model, SCHEME) != "always":
        return partial(encode_unspaced, encode=encode, decode=decode)
    if kind != lib.LLAMA_VOCAB_TYPE_WPM:
        return encode
    settings = {key: value == "true" for key in SETTINGS if (value := native.metadata(model, key))}
    pieces = [vocabulary.piece(token).decode(errors="replace") for token in range(vocabulary.size)]
    return WordPiece(pieces, encode("", True), settings).encode


def _params(config: ModelConfig, room: int, converted: bool) -> Any:
    params = lib.llama_context_default_params()
    params.embeddings = params.kv_unified = True
    params.pooling_type = lib.LLAMA_POOLING_TYPE_NONE if converted else lib.LLAMA_POOLING_TYPE_UNSPECIFIED
    params.n_ctx = params.n_batch = params.n_ubatch = room  # an encoder aborts on a text that is split
    params.n_seq_max = _SEQUENCES
    params.n_threads = params.n_threads_batch = config.n_threads or machine.cpu_count()
    return params
