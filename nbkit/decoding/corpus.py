"""Tokenizing a long text in blocks, since one call on all of it takes much memory and cannot be interrupted."""

from __future__ import annotations

import codecs
import itertools
import re
from array import array
from dataclasses import dataclass

from nbkit.core import progress
from nbkit.decoding.prompts import PromptEncoder

_BLOCK_CHARS = 32_000
_CONTEXT_CHARS = 200
_TRIES = 8
_WORD_END = re.compile(r"(?<=\w)[ \n。，、]")


@dataclass(frozen=True)
class Corpus:
    """Token `i` has `sizes[i]` bytes, and completes `text[offsets[i] : offsets[i + 1]]`."""

    text: str
    ids: array[int]
    offsets: array[int]
    sizes: array[int]
    opening: int
    """How many special tokens the tokenizer put in front."""


def tokenized(text: str, encoder: PromptEncoder) -> Corpus:
    """The ids of the whole text, with the tokenizer's own special tokens."""
    ids, offsets, sizes, parts = array("i"), array("i", [0]), array("i"), []
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(new: list[int], pieces: list[bytes]) -> None:
        texts = [decoder.decode(piece) for piece in pieces]
        ids.extend(new)
        sizes.extend(map(len, pieces))
        offsets.extend(itertools.accumulate(map(len, texts), initial=offsets.pop()))
        parts.append("".join(texts))

    start = 0
    while start < len(text):
        end = _cut(text, start + _BLOCK_CHARS, encoder)
        if start:
            progress.report(progress.Progress("Tokenizing", start, len(text)))
            lead = max(0, start - _CONTEXT_CHARS)
            known = len(encoder.vocabulary.encode(text[lead:start]))
            block = encoder._tokenize(text[lead:end], opening=False)
            add(block[known:], encoder._pieces(block)[known:])
        else:
            block = encoder._tokenize(text[:end])
            add(block, encoder._shown(block, text[:end]))
        start = end
    add(encoder._closing, [b""] * len(encoder._closing))
    return Corpus("".join(parts), ids, offsets, sizes, len(encoder._opening))


def _cut(text: str, earliest: int, encoder: PromptEncoder) -> int:
    """The end of a word where the tokens before do not depend on the text after; or else the end of the text."""
    encode = encoder.vocabulary.encode
    for match in itertools.islice(_WORD_END.finditer(text, earliest), _TRIES):
        cut = match.start()
        lead = max(0, cut - _CONTEXT_CHARS)
        before = encode(text[lead:cut])
        if encode(text[lead : cut + _CONTEXT_CHARS])[: len(before)] == before:
            return cut
    return len(text)
