"""Embedding on a server, through `/v1/embeddings`, or through what a known kind of server has besides."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from nbkit.core.config import ModelConfig
from nbkit.core.embedding import EmbeddingConfig, Item
from nbkit.core.errors import EngineError, InputError
from nbkit.core.identity import ModelInfo
from nbkit.engines.embedding.engine import Batch, EmbeddingEngine
from nbkit.engines.embedding.splitting import Splitter, Window, by_halves, embed_windows, max_tokens_in, with_prefix
from nbkit.engines.llamacpp.spacing import SCHEME, encode_unspaced, spellings_in
from nbkit.engines.llamacpp.wordpiece import SETTINGS, WordPiece
from nbkit.engines.servers.connection import Connection, MissingRouteError, RefusedError
from nbkit.engines.servers.llama_server import LlamaServer, describe
from nbkit.engines.servers.ollama import Ollama, is_too_long, loaded_context, show, special_tokens
from nbkit.engines.servers.ollama_tokens import WordPieceSender, misread
from nbkit.engines.servers.openai import server_kind
from nbkit.engines.servers.shapes import unexpected
from nbkit.engines.servers.vllm import Vllm, context_length

_MOST_SPECIAL_TOKENS = 8
_BERT_POSITIONS = 512
_SENTENCEPIECE, _WORDPIECE = 1, 3  # llama.cpp's kinds of vocabulary
_FITS_ANY_MODEL = 64  # tokens
_SAME = 0.02  # above what half precision puts between two unit vectors of the same tokens
_TOO_LONG = re.compile(r"too (long|large|many tokens)|context|length|\d+ tokens", re.IGNORECASE)


def open_server(connection: Connection, model: Mapping[str, Any], config: ModelConfig) -> EmbeddingEngine:
    if kind := _KINDS.get(server_kind(connection, model)):
        with suppress(MissingRouteError):  # behind a proxy, its own routes may be out of reach
            return kind(connection, model, config)
    return _Generic(connection, model, config)


class _Server(ABC):
    notes: Sequence[str] = ()
    _normalises = True

    def __init__(self, connection: Connection, model: Mapping[str, Any], config: ModelConfig) -> None:
        self._connection, self._model = connection, model["id"]
        self._extra = dict(config.engine_args or {})
        self.prefixes: Mapping[str, str] = {}
        self.info = ModelInfo(source=self._model, backend=config.backend or "openai", device=connection.root)
        self.dim = 0
        self.info = replace(self.info, n_ctx=self._limit(model, config.n_ctx))
        self.dim = self.embed(["a"], EmbeddingConfig(truncate=True)).vectors.shape[1]

    def embed(self, items: Sequence[Item], config: EmbeddingConfig) -> Batch:
        if not config.normalize and self._normalises:
            raise InputError("This server may normalise its vectors, so normalize=False cannot apply. Leave it out.")
        return self._embed(items, config)

    def tokenize(self, text: str) -> list[int]:
        raise InputError("This server gives no token ids. Use an in-process backend for that.")

    def close(self) -> None:
        self._connection.close()

    @abstractmethod
    def _limit(self, model: Mapping[str, Any], n_ctx: int | None) -> int | None:
        """The most tokens that the model is given at once, if that can be known."""

    @abstractmethod
    def _embed(self, items: Sequence[Item], config: EmbeddingConfig) -> Batch: ...

    def _send(self, items: Sequence[Item]) -> Batch:
        """One request cannot hold both texts and token ids."""
        kinds = [[row for row, item in enumerate(items) if isinstance(item, kind)] for kind in (str, tuple)]
        batch = Batch.joined([self._request([items[row] for row in rows]) for rows in kinds if rows])
        return replace(batch, vectors=batch.vectors[np.argsort([*kinds[0], *kinds[1]])])

    def _request(self, items: Sequence[Item], **fields: object) -> Batch:
        body = {**self._extra, **fields, "model": self._model, "input": items, "encoding_format": "float"}
        try:
            reply = self._connection.call(f"{self._connection.api}/embeddings", body)
        except RefusedError as error:
            if "physical batch size" not in str(error):
                raise
            raise InputError(
                "A text is longer than llama-server's physical batch. Start it with a larger -ub, or lower n_ctx."
            ) from None
        rows, tokens = None, None
        with suppress(AttributeError, KeyError, TypeError):
            rows = [entry["embedding"] for entry in sorted(reply["data"], key=lambda entry: entry.get("index", 0))]
            tokens = reply["usage"]["prompt_tokens"]
        return self._batch(rows, [None] * len(items), tokens)

    def _batch(self, rows: Any, truncated: Sequence[bool | None], tokens: object) -> Batch:
        with suppress(TypeError, ValueError):
            vectors = np.array(rows, dtype=np.float32)
            if vectors.ndim == 2 and vectors.size and vectors.shape == (len(truncated), self.dim or vectors.shape[1]):
                return Batch(vectors, truncated, tokens if isinstance(tokens, int) and tokens else None)
        raise EngineError(
            f"{self._connection.root} did not send one vector for each text. Check that its model embeds."
        )


class _Generic(_Server):
    """Any other server may refuse a long text or truncate it silently: a text fits if more words change its vector."""

    notes: Sequence[str] = ("This server does not say how much of a text it reads, so that is found by trying.",)
    _known_to_fit = _FITS_ANY_MODEL
    _truncates: bool | None = None

    def _limit(self, model: Mapping[str, Any], n_ctx: int | None) -> None:
        if n_ctx:
            raise InputError("This server has no tokenizer to count a text's tokens with. Leave n_ctx out.")

    def _embed(self, items: Sequence[Item], config: EmbeddingConfig) -> Batch:
        if config.truncate:
            return self._send([with_prefix(item, config) for item in items])
        return by_halves(items, config, self._uncut, lambda item: self._send([item]))

    def _uncut(self, items: Sequence[Item]) -> Batch | None:
        self._probe_limit(max(map(max_tokens_in, items)))
        if (batch := self._unless_refused(items)) is None or not self._truncates:
            return batch
        doubtful = [row for row, item in enumerate(items) if max_tokens_in(item) > self._known_to_fit]
        if doubtful and (longer := self._unless_refused([_lengthened(items[row]) for row in doubtful])):
            return None if _any_same(batch.vectors[doubtful], longer.vectors) else batch
        return batch

    def _probe_limit(self, tokens: int) -> None:
        """Find a length that fits, and whether longer texts are truncated, so that most texts need one request."""
        while self._truncates is None and self._known_to_fit < tokens:
            text = " a" * 2 * self._known_to_fit
            if (batch := self._unless_refused([text, _lengthened(text)])) is None:
                self._truncates = False
            elif _any_same(batch.vectors[:1], batch.vectors[1:]):
                self._truncates = True
            else:
                self._known_to_fit *= 2

    def _unless_refused(self, items: Sequence[Item]) -> Batch | None:
        try:
            return self._send(items)
        except RefusedError as error:
            is_length = error.status == 413 or (error.status in (400, 422, 500) and _TOO_LONG.search(str(error)))
            if not is_length or max(map(max_tokens_in, items)) <= _FITS_ANY_MODEL:
                raise
        return None


def _lengthened(item: Item) -> Item:
    more = 8 + len(item) // 16
    return item + " zebra 7" * more if isinstance(item, str) else item + (min(item), max(item)) * more


def _any_same(vectors: Any, others: Any) -> bool:
    return bool((np.linalg.norm(vectors - others, axis=1) <= _SAME * np.linalg.norm(vectors, axis=1)).any())


class _Tokenizing(_Server):
    """A text that may be too long is sent as token ids, split here."""

    _tokenize_fields: tuple[str, str]
    """What its /tokenize calls the text, and the switch for special tokens."""

    def tokenize(self, text: str) -> list[int]:
        return self._encode(text, True)

    def _limit(self, model: Mapping[str, Any], n_ctx: int | None) -> int:
        if (n_ctx or 0) > (most := self._most_tokens(model)):
            raise InputError(f"n_ctx is {n_ctx}, but this server takes {most} tokens. Lower n_ctx.")
        self._splitter = Splitter(n_ctx or most, self._encode)
        return self._splitter.limit

    def _embed(self, items: Sequence[Item], config: EmbeddingConfig) -> Batch:
        texts = [self._windows(with_prefix(item, config), config) for item in items]
        step, normalize = config.batch_size, config.normalize
        return embed_windows(texts, lambda rows: self._send([row.item for row in rows]), step, normalize)

    def _windows(self, item: Item, config: EmbeddingConfig) -> list[Window]:
        if isinstance(item, str) and self._goes_as_text(item):
            return [Window(item)]
        ids = self.tokenize(item) if isinstance(item, str) else item
        return self._splitter.windows(ids, config.prefix or "", config.truncate)

    def _goes_as_text(self, text: str) -> bool:
        """A token has at least a byte, which spares short texts a request."""
        return bool(text) and len(text.encode()) + _MOST_SPECIAL_TOKENS <= self._splitter.limit

    @abstractmethod
    def _most_tokens(self, model: Mapping[str, Any]) -> int: ...

    def _encode(self, text: str, special: bool) -> list[int]:
        body = {"model": self._model, **dict(zip(self._tokenize_fields, (text, special), strict=True))}
        return list(self._connection.call(f"{self._connection.root}/tokenize", body, shape={"tokens": [int]})["tokens"])


class _LlamaServer(_Tokenizing):
    _tokenize_fields = ("content", "add_special")
    _normalises = False
    _wordpiece: WordPiece | None = None

    def _most_tokens(self, model: Mapping[str, Any]) -> int:
        """With a causal model it refuses a text that fills its context."""
        props, meta = describe(self._connection, model, "n_ctx_train", "n_vocab")
        self._adds_spaces = meta.get("vocab_type") == _SENTENCEPIECE
        if meta.get("vocab_type") == _WORDPIECE:
            self._wordpiece = self._read_wordpiece(meta["n_vocab"])
        n_ctx = props["default_generation_settings"]["n_ctx"]
        return int(min(n_ctx - 1, meta.get("n_ctx_train", n_ctx)))

    def _read_wordpiece(self, size: int) -> WordPiece:
        """All the pieces come as one text, with a special token after each."""
        if size > 2**20:
            raise unexpected(f"{self._connection.api}/models", f"no vocabulary has {size:,} tokens")
        frame = self._encode("", True)
        others = [token for token in range(size) if token != frame[-1]]
        separator = self._decode(frame[-1:])
        pieces = self._decode([each for token in others for each in (token, frame[-1])]).split(separator)[:-1]
        if len(pieces) != len(others):
            raise unexpected(f"{self._connection.root}/detokenize", f"it has {len(pieces)} of {len(others)} pieces")
        pieces.insert(frame[-1], separator)
        return WordPiece(pieces, frame, {})

    def _decode(self, ids: Sequence[int]) -> str:
        url, body = f"{self._connection.root}/detokenize", {"model": self._model, "tokens": ids}
        return str(self._connection.call(url, body, shape={"content": str})["content"])

    def _goes_as_text(self, text: str) -> bool:
        doubtful = self._wordpiece or (self._adds_spaces and spellings_in(text))
        return not doubtful and super()._goes_as_text(text)

    def _encode(self, text: str, special: bool) -> list[int]:
        if self._adds_spaces:
            return encode_unspaced(text, special, super()._encode, self._decode)
        return self._wordpiece.encode(text, special) if self._wordpiece else super()._encode(text, special)

    def _request(self, items: Sequence[Item], **fields: object) -> Batch:
        return super()._request(items, embd_normalize=-1)


class _Vllm(_Tokenizing):
    _tokenize_fields = ("prompt", "add_special_tokens")

    def _most_tokens(self, model: Mapping[str, Any]) -> int:
        return context_length(self._connection, model)


class _Ollama(_Server):
    """Through its own route, since its OpenAI one cuts a long text silently."""

    _sender: WordPieceSender | None = None

    def _limit(self, model: Mapping[str, Any], n_ctx: int | None) -> int | None:
        self._extra |= {"num_ctx": n_ctx} if n_ctx else {}
        self._post(["a"], truncate=True)  # it settles on a context when it loads the model
        limit = loaded_context(self._connection, self._model)
        if n_ctx and limit != n_ctx:
            raise InputError(f"Ollama's context is {limit or 'unknown'}, whatever n_ctx says. Leave n_ctx out.")
        facts = show(self._connection, self._model, verbose=False)["model_info"]
        if facts.get("tokenizer.ggml.model") == "bert":
            trained = facts.get(f"{facts.get('general.architecture')}.context_length")
            limit = min(filter(None, (limit, trained)), default=_BERT_POSITIONS)
            self._sender = WordPieceSender(self._read_wordpiece(), limit, self._uncut)
        spaces = facts.get("tokenizer.ggml.add_space_prefix", True) and facts.get(SCHEME) != "always"
        self._adds_spaces = facts.get("tokenizer.ggml.model") == "llama" and spaces
        return limit

    @cached_property
    def _special_tokens(self) -> set[str]:
        return set(special_tokens(self._with_vocabulary()))

    def _with_vocabulary(self) -> Mapping[str, Any]:
        """The GGUF file's metadata, with its lists."""
        facts: Mapping[str, Any] = show(self._connection, self._model, verbose=True)["model_info"]
        if not facts.get("tokenizer.ggml.tokens"):
            raise unexpected(f"{self._connection.root}/api/show", "it has no tokenizer.ggml.tokens")
        return facts

    def _read_wordpiece(self) -> WordPiece:
        facts = self._with_vocabulary()
        pieces = [piece.replace("▁", " ") for piece in facts["tokenizer.ggml.tokens"]]
        return WordPiece(pieces, (), {key: facts[key] for key in SETTINGS if key in facts})

    def _embed(self, items: Sequence[Item], config: EmbeddingConfig) -> Batch:
        if not all(isinstance(item, str) for item in items):
            raise InputError("Ollama takes texts, not token ids. Pass texts, or use another backend.")
        if self._sender:
            return self._sender.embed([str(item) for item in items], config)
        for item in items if self._adds_spaces else ():
            if (found := spellings_in(str(with_prefix(item, config)))) and (found := found & self._special_tokens):
                raise misread(min(found))
        return by_halves(items, config, self._uncut, lambda item: self._post([item], truncate=True))

    def _uncut(self, items: Sequence[Item]) -> Batch | None:
        try:
            return self._post(items, truncate=False)
        except RefusedError as error:
            if not is_too_long(error):
                raise
        return None

    def _post(self, items: Sequence[Item], *, truncate: bool) -> Batch:
        body = {"model": self._model, "input": items, "truncate": truncate, "options": self._extra}
        reply = self._connection.call(f"{self._connection.root}/api/embed", body)
        return self._batch(reply.get("embeddings"), [truncate] * len(items), reply.get("prompt_eval_count"))


_KINDS: dict[type, type[_Server]] = {LlamaServer: _LlamaServer, Vllm: _Vllm, Ollama: _Ollama}
