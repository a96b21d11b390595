"""Getting a BERT model's own tokens through Ollama, which takes only text and tokenizes it in a way of its own."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from nbkit.core.embedding import EmbeddingConfig
from nbkit.core.errors import EngineError, InputError
from nbkit.engines.embedding.engine import Batch
from nbkit.engines.embedding.splitting import Send, Splitter, Window, embed_windows
from nbkit.engines.llamacpp.wordpiece import WordPiece

# What a tokenizer may drop without changing the count of tokens: a word with it and without, and how to know it.
_LOSSES: dict[tuple[str, str], Callable[[str], bool]] = {
    ("A", "a"): str.isupper,
    ("é", "e"): lambda letter: unicodedata.normalize("NFD", letter) != letter,
    ("का", "क"): lambda letter: unicodedata.category(letter).startswith("M"),
}


class WordPieceSender:
    """Tokenizes each text here, and sends words that Ollama tokenizes back to the same ids."""

    def __init__(self, wordpiece: WordPiece, limit: int, send: Send) -> None:
        self._wordpiece, self._send = wordpiece, send
        # It adds the two special tokens itself, and no text can spell a window that begins inside a word.
        self._splitter = Splitter(limit - 2, wordpiece.encode, wordpiece.begins_word)
        if not (trial := send([word for pair in _LOSSES for word in pair])) or not (one := send(["a"])):
            raise EngineError("Ollama's context has no room for a word. Raise n_ctx.")
        self._special_tokens = one.tokens - 1 if one.tokens else None
        self._lost = [
            test
            for (pair, test), vectors in zip(_LOSSES.items(), np.split(trial.vectors, len(_LOSSES)), strict=True)
            if self._ids(pair[0]) != self._ids(pair[1]) and np.allclose(vectors[0], vectors[1], atol=1e-5)
        ]

    def embed(self, texts: Sequence[str], config: EmbeddingConfig) -> Batch:
        prefix = config.prefix or ""
        windows = [self._splitter.windows(self._ids(prefix + text), prefix, config.truncate) for text in texts]
        return embed_windows(windows, self._send_as_words, config.batch_size, config.normalize)

    def _send_as_words(self, windows: Sequence[Window]) -> Batch:
        spelt = [self._wordpiece.words(cast(Sequence[int], window.item)) for window in windows]
        words = list(dict.fromkeys(word for each in spelt for word in each))
        word = next((word for word in words for test in self._lost if any(map(test, word))), None)
        if word is None and (batch := self._send_checked([" ".join(each) or " " for each in spelt])):
            return batch
        raise misread(word or self._find_misread(words))

    def _send_checked(self, texts: Sequence[str]) -> Batch | None:
        """`None` unless Ollama counts as many tokens as the model's own tokenizer does."""
        batch = self._send(texts)
        if batch is None or self._special_tokens is None:
            return batch
        return batch if batch.tokens == sum(len(self._ids(text)) + self._special_tokens for text in texts) else None

    def _find_misread(self, words: list[str]) -> str:
        """Searches in growing groups, as there may be thousands. Non-ASCII words are likeliest, and go first."""
        words, count = sorted(words, key=lambda word: word.isascii() and word.isalnum()), 1
        while len(words) > 1:
            first = words[: min(count, len(words) // 2)]
            words, count = words[len(first) :] if self._send_checked(first) else first, 2 * count
        return "".join(words)

    def _ids(self, text: str) -> list[int]:
        return self._wordpiece.encode(text, False)


def misread(word: str) -> InputError:
    return InputError(
        f"Ollama's tokenizer misreads {word!r}, so the vector would be wrong. "
        "Take that out of the texts, or load the model itself, its GGUF file or a llama-server."
    )
