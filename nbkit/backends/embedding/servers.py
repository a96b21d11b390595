"""Embedding on a server, through `/v1/embeddings`. A known kind of server also tells which texts are cut."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.backends.embedding.engine import Batch, Cutter, EmbeddingEngine
from nbkit.backends.embedding.spelling import Speller
from nbkit.backends.embedding.wordpiece import SETTINGS, WordPiece
from nbkit.backends.servers.compatible import find_model
from nbkit.backends.servers.connection import Connection, MissingRouteError, RefusedError
from nbkit.backends.servers.llama_server import describe
from nbkit.backends.servers.ollama import Ollama, loaded_context
from nbkit.backends.servers.openai import server_kind
from nbkit.backends.servers.shapes import unexpected
from nbkit.backends.servers.vllm import context_length
from nbkit.core.config import ModelConfig
from nbkit.core.embedding import EmbeddingConfig, Item
from nbkit.core.errors import EngineError, InputError
from nbkit.core.identity import ModelInfo

_MOST_SPECIAL_TOKENS = 8
_BERT_POSITIONS = 512
_WORDPIECE = 3  # llama.cpp's LLAMA_VOCAB_TYPE_WPM


def open_server(url: str, config: ModelConfig) -> EmbeddingEngine:
    connection = Connection(url, config)
    with connection.closing_on_error():
        model = find_model(connection, config.model)
        own = {"llamacpp": _LlamaServer, "vllm": _Vllm}.get(str(model.get("owned_by")))
        if kind := _Ollama if server_kind(connection, model) is Ollama else own:
            with suppress(MissingRouteError):  # behind a proxy, its own routes may be out of reach
                return kind(connection, model, config)
        return _Server(connection, model, config)


class _Server:
    notes: Sequence[str] = ("This server does not say whether it cuts long texts.",)

    def __init__(self, connection: Connection, model: Mapping[str, Any], config: ModelConfig) -> None:
        self._connection, self._model = connection, model["id"]
        self._extra = dict(config.engine_args or {})
        self.prefixes: Mapping[str, str] = {}
        self.info = ModelInfo(source=self._model, backend=config.backend or "openai", device=connection.root)
        self.dim = 0
        self.info = replace(self.info, n_ctx=self._limit(model, config.n_ctx))
        self.dim = self.embed(["a"], EmbeddingConfig()).vectors.shape[1]

    def embed(self, items: Sequence[Item], config: EmbeddingConfig) -> Batch:
        self._settle(config)
        sent, truncated = self._fitted(
            [(config.prefix or "") + item if isinstance(item, str) else item for item in items]
        )
        vectors: list[Any] = [None] * len(sent)
        tokens: int | None = 0
        for kind in (str, tuple):  # one request cannot hold both
            if rows := [row for row, item in enumerate(sent) if isinstance(item, kind)]:
                batch = self._request([sent[row] for row in rows])
                for row, vector, cut in zip(rows, batch.vectors, batch.truncated, strict=True):
                    vectors[row], truncated[row] = vector, cut if truncated[row] is None else truncated[row]
                tokens = None if tokens is None or batch.tokens is None else tokens + batch.tokens
        return Batch(np.stack(vectors), truncated, tokens)

    def tokenize(self, text: str) -> list[int]:
        raise InputError("This server gives no token ids. Use an in-process backend for that.")

    def close(self) -> None:
        self._connection.close()

    def _limit(self, model: Mapping[str, Any], n_ctx: int | None) -> int | None:
        if n_ctx:
            raise InputError("This server has no tokenizer to cut a text with. Leave n_ctx out.")
        return None

    def _settle(self, config: EmbeddingConfig) -> None:
        if not config.normalize:
            raise InputError("This server may normalise its vectors, so normalize=False cannot apply. Leave it out.")
        if not config.truncate and self.info.n_ctx is None:
            raise InputError(
                "This server does not say when it cuts a text, so truncate=False cannot apply. Leave it out."
            )

    def _fitted(self, items: list[Item]) -> tuple[list[Item], list[bool | None]]:
        return items, [None] * len(items)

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


class _Tokenizing(_Server):
    """A text that may be too long is sent as token ids, cut here."""

    notes: Sequence[str] = ()

    def tokenize(self, text: str) -> list[int]:
        return self._encode(text, True)

    def _limit(self, model: Mapping[str, Any], n_ctx: int | None) -> int:
        if (n_ctx or 0) > (most := self._most_tokens(model)):
            raise InputError(f"n_ctx is {n_ctx}, but this server takes {most} tokens. Lower n_ctx.")
        self._cutter = Cutter(n_ctx or most, self._encode)
        return self._cutter.limit

    def _fitted(self, items: list[Item]) -> tuple[list[Item], list[bool | None]]:
        fitted: list[Item] = []
        truncated: list[bool | None] = []
        for item in items:
            short = isinstance(item, str) and self._goes_as_text(item)
            ids = () if short else self.tokenize(item) if isinstance(item, str) else item
            fitted.append(item if short else tuple(self._cutter.cut(ids)))
            truncated.append(len(ids) > self._cutter.limit)
        return fitted, truncated

    def _goes_as_text(self, text: str) -> bool:
        """A token has at least a byte, which spares short texts a request."""
        return bool(text) and len(text.encode()) + _MOST_SPECIAL_TOKENS <= self._cutter.limit

    def _most_tokens(self, model: Mapping[str, Any]) -> int:
        raise NotImplementedError

    def _encode(self, text: str, special: bool) -> list[int]:
        body = {"model": self._model, **self._tokenizing(text, special)}
        return list(self._connection.call(f"{self._connection.root}/tokenize", body, shape={"tokens": [int]})["tokens"])

    def _tokenizing(self, text: str, special: bool) -> dict[str, object]:
        raise NotImplementedError


class _LlamaServer(_Tokenizing):
    _wordpiece: WordPiece | None = None

    def _most_tokens(self, model: Mapping[str, Any]) -> int:
        """With a causal model it refuses a text that fills its context."""
        props, meta = describe(self._connection, model, "n_ctx_train", "n_vocab")
        if meta.get("vocab_type") == _WORDPIECE:
            self._wordpiece = self._read_wordpiece(meta["n_vocab"])
        n_ctx = props["default_generation_settings"]["n_ctx"]
        return int(min(n_ctx - 1, meta.get("n_ctx_train", n_ctx)))

    def _read_wordpiece(self, size: int) -> WordPiece:
        """All the pieces come as one text, with a special token after each."""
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
        return self._wordpiece is None and super()._goes_as_text(text)

    def _encode(self, text: str, special: bool) -> list[int]:
        return self._wordpiece.encode(text, special) if self._wordpiece else super()._encode(text, special)

    def _tokenizing(self, text: str, special: bool) -> dict[str, object]:
        return {"content": text, "add_special": special}

    def _settle(self, config: EmbeddingConfig) -> None:
        pass

    def _request(self, items: Sequence[Item], **fields: object) -> Batch:
        return super()._request(items, embd_normalize=-1)


class _Vllm(_Tokenizing):
    def _most_tokens(self, model: Mapping[str, Any]) -> int:
        return context_length(self._connection, model)

    def _tokenizing(self, text: str, special: bool) -> dict[str, object]:
        return {"prompt": text, "add_special_tokens": special}


class _Ollama(_Server):
    """Through its own route, since its OpenAI one cuts a long text silently."""

    notes: Sequence[str] = ()
    _speller: Speller | None = None

    def _limit(self, model: Mapping[str, Any], n_ctx: int | None) -> int | None:
        self._extra |= {"num_ctx": n_ctx} if n_ctx else {}
        self._request(["a"])  # it settles on a context when it loads the model
        limit = loaded_context(self._connection, self._model)
        if n_ctx and limit != n_ctx:
            raise InputError(f"Ollama's context is {limit or 'unknown'}, whatever n_ctx says. Leave n_ctx out.")
        if (facts := self._facts(verbose=False)).get("tokenizer.ggml.model") == "bert":
            trained = facts.get(f"{facts.get('general.architecture')}.context_length")
            limit = min(filter(None, (limit, trained)), default=_BERT_POSITIONS)
            self._speller = Speller(self._read_wordpiece(), limit, self._uncut)
        return limit

    def _facts(self, *, verbose: bool) -> dict[str, Any]:
        """The GGUF file's metadata. Its lists come only when `verbose`."""
        shape = {"model_info": {"tokenizer.ggml.tokens": [str]}} if verbose else {"model_info?": dict}
        body = {"model": self._model, "verbose": verbose}
        return self._connection.call(f"{self._connection.root}/api/show", body, shape=shape).get("model_info") or {}

    def _read_wordpiece(self) -> WordPiece:
        facts = self._facts(verbose=True)
        pieces = [piece.replace("▁", " ") for piece in facts["tokenizer.ggml.tokens"]]
        return WordPiece(pieces, (), {key: facts[key] for key in SETTINGS if key in facts})

    def _request(self, items: Sequence[Item], **fields: object) -> Batch:
        """It only says that some text of a batch is too long, so halving the batch finds which."""
        if not isinstance(items[0], str):
            raise InputError("Ollama takes texts, not token ids. Pass texts, or use another backend.")
        if self._speller:
            return self._speller.embed([str(item) for item in items])
        if batch := self._uncut(items):
            return batch
        if len(items) == 1:
            return self._post(items, truncate=True)
        halves = [self._request(items[: len(items) // 2]), self._request(items[len(items) // 2 :])]
        vectors, truncated = [half.vectors for half in halves], [cut for half in halves for cut in half.truncated]
        return Batch(np.concatenate(vectors), truncated, sum(half.tokens or 0 for half in halves) or None)

    def _uncut(self, items: Sequence[Item]) -> Batch | None:
        try:
            return self._post(items, truncate=False)
        except RefusedError as error:
            if "exceeds the context length" not in str(error):
                raise
        return None

    def _post(self, items: Sequence[Item], *, truncate: bool) -> Batch:
        body = {"model": self._model, "input": items, "truncate": truncate, "options": self._extra}
        reply = self._connection.call(f"{self._connection.root}/api/embed", body)
        return self._batch(reply.get("embeddings"), [truncate] * len(items), reply.get("prompt_eval_count"))
