"""Getting a BERT model's own tokens through Ollama, which takes only text and tokenizes it in a way of its own."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbkit.backends.embedding.engine import Batch
from nbkit.backends.embedding.splitting import Send, Splitter, averaged
from nbkit.backends.embedding.wordpiece import WordPiece
from nbkit.core.embedding import EmbeddingConfig
from nbkit.core.errors import EngineError, InputError

# What a tokenizer may drop without changing the count of tokens: a word with it and without, and how to know it.
_LOSSES: dict[tuple[str, str], Callable[[str], bool]] = {
    ("A", "a"): str.isupper,
    ("é", "e"): lambda letter: unicodedata.normalize("NFD", letter) != letter,
    ("का", "क"): lambda letter: unicodedata.category(letter).startswith("M"),
}


class Speller:
    def __init__(self, wordpiece: WordPiece, limit: int, send: Send) -> None:
        self._wordpiece, self._send = wordpiece, send
        # It adds the two special tokens itself, and no text can spell a window that begins inside a word.
        self._splitter = Splitter(limit - 2, wordpiece.encode, wordpiece.begins_word)
        if not (trial := send([word for pair in _LOSSES for word in pair])) or not (one := send(["a"])):
            raise EngineError("Ollama's context has no room for a word. Raise n_ctx.")
        self._framing = one.tokens - 1 if one.tokens else None
        self._lost = [
            test
            for (pair, test), vectors in zip(_LOSSES.items(), np.split(trial.vectors, len(_LOSSES)), strict=True)
            if self._ids(pair[0]) != self._ids(pair[1]) and np.allclose(vectors[0], vectors[1], atol=1e-5)
        ]

    def embed(self, texts: Sequence[str], config: EmbeddingConfig) -> Batch:
        prefix, step = config.prefix or "", config.batch_size
        windows = [self._splitter.windows(self._ids(prefix + text), prefix, config.truncate) for text in texts]
        rows = [window.item for each in windows for window in each]
        batches = [self._spelt(rows[first : first + step]) for first in range(0, len(rows), step)]
        return averaged(windows, batches, config.normalize)

    def _spelt(self, windows: Sequence[Any]) -> Batch:
        spelt = [self._wordpiece.words(ids) for ids in windows]
        words = list(dict.fromkeys(word for each in spelt for word in each))
        word = next((word for word in words for test in self._lost if any(map(test, word))), None)
        if word is None and (batch := self._exactly([" ".join(each) or " " for each in spelt])):
            return batch
        raise misread(word or self._misread(words))

    def _exactly(self, texts: Sequence[str]) -> Batch | None:
        batch = self._send(texts)
        if batch is None or self._framing is None:
            return batch
        return batch if batch.tokens == sum(len(self._ids(text)) + self._framing for text in texts) else None

    def _misread(self, words: list[str]) -> str:
        """Those outside plain English go first, and the search widens from there, as there may be thousands."""
        words, count = sorted(words, key=lambda word: word.isascii() and word.isalnum()), 1
        while len(words) > 1:
            first = words[: min(count, len(words) // 2)]
            words, count = words[len(first) :] if self._exactly(first) else first, 2 * count
        return "".join(words)

    def _ids(self, text: str) -> list[int]:
        return self._wordpiece.encode(text, False)


def misread(word: str) -> InputError:
    return InputError(
        f"Ollama's tokenizer misreads {word!r}, so the vector would be wrong. "
        "Take that out of the texts, or load the model itself, its GGUF file or a llama-server."
    )
