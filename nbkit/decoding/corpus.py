"""Tokenizing a long text in blocks, since one call on all of it takes much memory and cannot be interrupted."""

from __future__ import annotations

import codecs
import itertools
from array import array
from dataclasses import dataclass

from nbkit.core import progress
from nbkit.decoding.text import TextEncoder

_BLOCK_CHARS = 32_000


@dataclass(frozen=True)
class Corpus:
    """Token `i` has `sizes[i]` bytes, and completes `text[offsets[i] : offsets[i + 1]]`."""

    text: str
    ids: array[int]
    offsets: array[int]
    sizes: array[int]
    opening: int
    """How many special tokens the tokenizer put in front."""


def tokenized(text: str, encoder: TextEncoder) -> Corpus:
    """The ids of the whole text, with the tokenizer's own special tokens."""
    ids, offsets, sizes, parts = array("i"), array("i", [0]), array("i"), []
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for start, new, pieces in encoder.tokenize_in_blocks(text, _BLOCK_CHARS):
        if 0 < start < len(text):
            progress.report(progress.Progress("Tokenizing", start, len(text)))
        texts = [decoder.decode(piece) for piece in pieces]
        ids.extend(new)
        sizes.extend(map(len, pieces))
        offsets.extend(itertools.accumulate(map(len, texts), initial=offsets.pop()))
        parts.append("".join(texts))
    return Corpus("".join(parts), ids, offsets, sizes, len(encoder.opening))
