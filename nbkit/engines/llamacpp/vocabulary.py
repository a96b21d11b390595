"""The tokenizer inside a GGUF file."""

from __future__ import annotations

import ctypes
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import llama_cpp as lib

from nbkit.core.config import SamplerConfig
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.options import options_of
from nbkit.decoding.blocks import encode_in_blocks
from nbkit.decoding.engine import special_around
from nbkit.engines.llamacpp.native import metadata

_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_BLOCK_CHARS = 4000
_SHORT_RUN = 500
_LONGEST_RUN = 250_000


class LlamaVocabulary:
    def __init__(self, model: Any, end_ids: frozenset[int]) -> None:
        self._vocab = lib.llama_model_get_vocab(model)
        self._lock = threading.Lock()  # so that the model is not freed during a call from another thread
        self._pieces: dict[int, bytes] = {}
        vocab = self._open()
        self.size: int = lib.llama_vocab_n_tokens(vocab)
        # Without the model's own list, llama.cpp's stands in: it also guesses from the tokens' names.
        guessed = (token for token in range(self.size) if lib.llama_vocab_is_eog(vocab, token))
        ends = {*end_ids, lib.llama_vocab_eos(vocab)} if end_ids else guessed
        self.end_ids = frozenset(token for token in ends if 0 <= token < self.size)
        template = lib.llama_model_chat_template(model, None)
        self.chat_template = template.decode(errors="replace") if template else None
        for_tools = lib.llama_model_chat_template(model, b"tool_use")
        self.tool_template = for_tools.decode(errors="replace") if for_tools else None
        self.declared = _declared(model, vocab)
        special = {"bos_token": lib.llama_vocab_bos(vocab), "eos_token": lib.llama_vocab_eos(vocab)}
        self.special_tokens = {
            name: self.piece(token).decode(errors="replace") for name, token in special.items() if token >= 0
        }

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        if len(text) <= _BLOCK_CHARS:
            return self._encode_block(text, add_special)
        ids = encode_in_blocks(text, _BLOCK_CHARS, self._encode_block)
        if not add_special:
            return ids
        opening, closing = special_around(self._encode("a", False), self._encode("a", True))
        return opening + ids + closing

    def _encode_block(self, text: str, add_special: bool = False) -> list[int]:
        # Some of llama.cpp's tokenizers recurse once for each character of a word, and overflow the stack.
        run = max(map(len, re.findall(r"\S+|\s+", text)), default=0)
        if run <= _SHORT_RUN:
            return self._encode(text, add_special)
        if run > _LONGEST_RUN:
            raise InputError(
                f"The text has an unbroken run of {run:,} characters, and the limit on llama.cpp is "
                f"{_LONGEST_RUN:,}. Break it with a space."
            )
        with ThreadPoolExecutor(1) as pool:
            usual = threading.stack_size((16 + run // 512) * 2**20)
            try:
                ids = pool.submit(self._encode, text, add_special)
            finally:
                threading.stack_size(usual)
            return ids.result()

    def special_ids(self) -> frozenset[int]:
        kinds = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN | lib.LLAMA_TOKEN_ATTR_UNUSED
        with self._lock:
            return frozenset(t for t in range(self.size) if lib.llama_vocab_get_attr(self._open(), t) & kinds)

    def piece(self, token: int) -> bytes:
        room = 64
        while token not in self._pieces:
            buffer = ctypes.create_string_buffer(room)
            with self._lock:
                size = lib.llama_token_to_piece(self._open(), token, buffer, room, 0, True)
            if size >= 0:
                self._pieces[token] = buffer.raw[:size]
            room = -size
        return self._pieces[token]

    def close(self) -> None:
        with self._lock:
            self._vocab = None

    def _encode(self, text: str, add_special: bool) -> list[int]:
        data = text.encode()
        room = len(data) + 8
        with self._lock:
            while True:
                ids = (lib.llama_token * room)()
                count = lib.llama_tokenize(self._open(), data, len(data), ids, room, add_special, True)
                if count >= 0:
                    return list(ids[:count])
                room = -count

    def _open(self) -> Any:
        if self._vocab is None:
            raise NbkitError("This model has been closed. Load it again.")
        return self._vocab


def _declared(model: Any, vocab: Any) -> dict[str, Any]:
    """What the file keeps of the model's generation config."""
    count = ctypes.c_int32()
    suppressed = lib.llama_vocab_get_suppress_tokens(vocab, ctypes.byref(count))
    declared: dict[str, Any] = {"suppress_tokens": suppressed[: count.value] if count.value else []}
    for name in options_of(SamplerConfig):
        with suppress(ValueError):
            declared[name] = json.loads(metadata(model, f"general.sampling.{_GGUF_NAMES.get(name, name)}"))
    return declared
