"""BERT's tokenizer, rebuilt from a GGUF file's vocabulary. Those of llama.cpp and Ollama only approximate it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from nbkit.core.errors import LoadError

SETTINGS = ("tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents")
_SPECIAL = re.compile(r"\[[A-Z]+\]|</?[a-z]+>")
_ACCENTED = "éüñйが이"
_RARE_LETTERS = range(0x20000, 0x2A6DF)


class WordPiece:
    """`pieces` are as llama.cpp spells them: one that begins a word has a space first.

    `frame` is the ids of an empty text. Where the file's `settings` are silent, the vocabulary shows what they were.
    """

    def __init__(self, pieces: Sequence[str], frame: Sequence[int], settings: Mapping[str, bool]) -> None:
        self._opening, self._closing = list(frame[:1]), list(frame[1:])
        names = (p[1:] if p.startswith(" ") else p if _SPECIAL.fullmatch(p) else f"##{p}" for p in pieces)
        ids = {name: token for token, name in enumerate(names)}
        unknown = next((name for name in ("[UNK]", "<unk>") if name in ids), None)
        if unknown is None:
            raise LoadError("This model's vocabulary has no token for unknown words. Convert the model again.")
        self._spellings = [f" {piece} " if _SPECIAL.fullmatch(piece) else piece for piece in pieces]
        self._spellings[ids[unknown]] = next(f" {letter} " for letter in map(chr, _RARE_LETTERS) if letter not in ids)
        lowercase = settings.get(SETTINGS[0], not ids.keys() >= set("ABCDE"))
        unaccented = SETTINGS[0] in settings or ids.keys().isdisjoint(_ACCENTED)
        strip_accents = settings.get(SETTINGS[1], lowercase and unaccented)
        self._tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
        self._tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
        self._tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        self._tokenizer.add_special_tokens(list(filter(_SPECIAL.fullmatch, pieces)))

    def encode(self, text: str, special: bool) -> list[int]:
        ids = list(self._tokenizer.encode(text).ids)
        return [*self._opening, *ids, *self._closing] if special else ids

    def begins_word(self, token: int) -> bool:
        return self._spellings[token].startswith(" ")

    def words(self, ids: Sequence[int]) -> list[str]:
        """Words that give these ids, with nothing left to normalise or split."""
        return "".join(self._spellings[token] for token in ids).split()
