"""Splitting a long text into blocks whose tokens, joined, are those of the whole."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator

Encode = Callable[[str], list[int]]

_CONTEXT_CHARS = 200
_TRIES = 8
_WORD_END = re.compile(r"(?<=\w)[ \n。，、]|(?<=[\w|｜][>\]])")


def blocks(text: str, size: int, encode: Encode) -> Iterator[tuple[int, str, int]]:
    """For each block: where it starts, its text after some context, and how many tokens that context has."""
    start = 0
    while start < len(text):
        end, lead = _cut(text, start + size, size, encode), max(0, start - _CONTEXT_CHARS)
        yield start, text[lead:end], len(encode(text[lead:start])) if start else 0
        start = end


def encode_in_blocks(text: str, size: int, encode: Encode) -> list[int]:
    """For llama.cpp, whose time for one call grows with the square of the number of added tokens in it."""
    return [token for _, block, known in blocks(text, size, encode) for token in encode(block)[known:]]


def _cut(text: str, earliest: int, size: int, encode: Encode) -> int:
    """The end of a word where the tokens before do not depend on the text after; or else the end of the text."""
    for start in range(earliest, len(text), size):
        for match in itertools.islice(_WORD_END.finditer(text, start, start + size), _TRIES):
            cut = match.start()
            lead = max(0, cut - _CONTEXT_CHARS)
            before = encode(text[lead:cut])
            if encode(text[lead : cut + _CONTEXT_CHARS])[: len(before)] == before:
                return cut
    return len(text)
