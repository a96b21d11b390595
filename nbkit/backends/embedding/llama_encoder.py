"""Embedding with llama.cpp. A converted model keeps its own tokenizer and recipe, and a GGUF file has its own."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import llama_cpp as lib
import numpy as np
from numpy.typing import NDArray

from nbkit.backends.embedding.local import Tokenize, tokenizing, with_limit
from nbkit.backends.embedding.pooling import pool
from nbkit.backends.embedding.recipe import Recipe, read_recipe
from nbkit.backends.embedding.spacing import SCHEME, encode_unspaced
from nbkit.backends.embedding.wordpiece import SETTINGS, WordPiece
from nbkit.backends.llamacpp import native
from nbkit.backends.llamacpp.inspection import GgufFacts
from nbkit.backends.llamacpp.metadata import stated
from nbkit.backends.llamacpp.vocabulary import LlamaVocabulary
from nbkit.backends.settings import context_length
from nbkit.backends.sources import Source
from nbkit.backends.tokenizer import load_tokenizer
from nbkit.backends.weights import read_settings
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError
from nbkit.core.identity import ModelInfo
from nbkit.decoding.arrays import NumpyOps

_SEQUENCES = 32
# The texts of a pass share one attention matrix, so a long pass costs more than it saves.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 256, 2048
_MODES = {
    lib.LLAMA_POOLING_TYPE_MEAN: "mean",
    lib.LLAMA_POOLING_TYPE_CLS: "cls",
    lib.LLAMA_POOLING_TYPE_LAST: "lasttoken",
}


class LlamaEncoder:
    def __init__(self, source: Source, path: Path, facts: GgufFacts, converted: bool, config: ModelConfig) -> None:
        native.start()
        gpu_layers = native.layers_on_gpu(config)
        self.info = ModelInfo(
            source=source.name,
            backend="llama_cpp",
            precision=facts.quant,
            device="gpu" if gpu_layers else "cpu",
            n_ctx=context_length(config, facts.trained_context),
            revision=source.revision,
        )
        self.tokenize: Tokenize
        if converted:
            settings = read_settings(source.folder / "config.json")
            tokenizer = load_tokenizer(source.folder, config.trust_remote_code)
            self.recipe, self.tokenize = read_recipe(source.folder, settings), tokenizing(tokenizer)
            self.info = with_limit(self.info, config, self.recipe, settings, tokenizer)
        self._pass_tokens = _GPU_PASS_TOKENS if gpu_layers else _CPU_PASS_TOKENS
        room = -(-max(self.info.n_ctx or 0, self._pass_tokens) // 256) * 256
        if config.check_memory and not gpu_layers:
            # Besides any cache, a whole text's attention mask is held at once, in two precisions.
            working = room * (2 * facts.cache_values + 6 * room)
            machine.require_memory(facts.weight_bytes, working, machine.available_memory(), "use a smaller quant")

        with ExitStack() as stack:
            model = native.load_model(path, gpu_layers)
            stack.callback(lib.llama_model_free, model)
            if lib.llama_model_has_encoder(model) and lib.llama_model_has_decoder(model):
                raise LoadError(f"{source.name} is an encoder with a decoder. Use the transformers backend.")
            self._context = native.made(
                lib.llama_init_from_model(model, _params(config, room, converted)), "make a context"
            )
            stack.callback(lib.llama_free, self._context)
            self._batch = lib.llama_batch_init(room, 0, 1)
            stack.callback(lib.llama_batch_free, self._batch)
            self._width = lib.llama_model_n_embd_out(model)
            self.vocabulary_size: int = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
            pooling = lib.llama_pooling_type(self._context)
            if pooling == lib.LLAMA_POOLING_TYPE_RANK:
                raise LoadError(f"{source.name} ranks pairs of texts, and gives no vectors. Name an embedding model.")
            self._pools = pooling in _MODES
            if not converted:
                vocabulary = LlamaVocabulary(model, frozenset())
                stack.callback(vocabulary.close)
                self.tokenize = _tokenizing(model, vocabulary)
                self.recipe = Recipe([_MODES[pooling]]) if self._pools else Recipe.guessed(causal=facts.generates)
            self._resources = stack.pop_all()

    def pooled(self, texts: Sequence[Sequence[int]], counted: NDArray[np.bool_]) -> NDArray[np.float32]:
        vectors = []
        for rows in self._passes(texts):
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

    def memory_bytes(self) -> int:
        return machine.resident_memory()

    def close(self) -> None:
        self._resources.close()

    def _passes(self, texts: Sequence[Sequence[int]]) -> Iterator[range]:
        first, tokens = 0, 0
        for row, ids in enumerate(texts):
            if row > first and (tokens + len(ids) > self._pass_tokens or row - first == _SEQUENCES):
                yield range(first, row)
                first, tokens = row, 0
            tokens += len(ids)
        yield range(first, len(texts))

    def _run(self, texts: Sequence[Sequence[int]]) -> None:
        batch, count = self._batch, 0
        for sequence, ids in enumerate(texts):
            for position, token in enumerate(ids):
                batch.token[count], batch.pos[count], batch.logits[count] = token, position, True
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, sequence
                count += 1
        batch.n_tokens = count
        if memory := lib.llama_get_memory(self._context):
            lib.llama_memory_clear(memory, False)
        native.check(lib.llama_decode(self._context, batch))

    def _copied(self, pointer: Any, rows: int) -> NDArray[np.float32]:
        return np.frombuffer(ctypes.string_at(pointer, 4 * rows * self._width), np.float32).reshape(rows, -1)


def _tokenizing(model: Any, vocabulary: LlamaVocabulary) -> Tokenize:
    def encode(text: str, special: bool) -> list[int]:
        return vocabulary.encode(text, add_special=special)

    def decode(ids: Sequence[int]) -> str:
        return b"".join(map(vocabulary.piece, ids)).decode(errors="replace")

    kind = lib.llama_vocab_type(lib.llama_model_get_vocab(model))
    if kind == lib.LLAMA_VOCAB_TYPE_SPM and stated(model, SCHEME) != "always":
        return lambda texts, special: [encode_unspaced(text, special, encode, decode) for text in texts]
    if kind != lib.LLAMA_VOCAB_TYPE_WPM:
        return lambda texts, special: [encode(text, special) for text in texts]
    settings = {key: value == "true" for key in SETTINGS if (value := stated(model, key))}
    pieces = [vocabulary.piece(token).decode(errors="replace") for token in range(vocabulary.size)]
    wordpiece = WordPiece(pieces, vocabulary.encode("", add_special=True), settings)
    return lambda texts, special: [wordpiece.encode(text, special) for text in texts]


def _params(config: ModelConfig, room: int, converted: bool) -> Any:
    params = lib.llama_context_default_params()
    params.embeddings = params.kv_unified = True
    params.pooling_type = lib.LLAMA_POOLING_TYPE_NONE if converted else lib.LLAMA_POOLING_TYPE_UNSPECIFIED
    params.n_ctx = params.n_batch = params.n_ubatch = room  # an encoder aborts on a text that is split
    params.n_seq_max = _SEQUENCES
    params.n_threads = params.n_threads_batch = config.n_threads or machine.cpu_count()
    return params
