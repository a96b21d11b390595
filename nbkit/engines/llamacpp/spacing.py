"""llama.cpp's SentencePiece puts a space after each special token in a text. transformers' does only in legacy mode."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from nbkit.decoding.engine import encode_continuation, special_around

SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
"""In a GGUF file, "always" marks a model in legacy mode."""
_LIKE_A_TOKEN = re.compile(r"<[^<>\s]{1,60}>|\[[^\[\]\s]{1,60}\]")


def spellings_in(text: str) -> set[str]:
    """What may be a special token with more text after it."""
    return set(_LIKE_A_TOKEN.findall(text, 0, len(text) - 1))


def encode_unspaced(
    text: str, special: bool, encode: Callable[[str, bool], list[int]], decode: Callable[[Sequence[int]], str]
) -> list[int]:
    """The ids of `text`, without a space after its special tokens."""
    if not (candidates := spellings_in(text)):
        return encode(text, special)
    echo = decode(encode("a".join([*candidates, ""]), False))
    spaced = {match[0] for match in _LIKE_A_TOKEN.finditer(echo) if echo.startswith(" ", match.end())}
    ends = [match.end() for match in _LIKE_A_TOKEN.finditer(text) if match[0] in spaced]
    if not ends:
        return encode(text, special)
    ids = encode(text[: ends[0]], False)
    for start, end in zip(ends, [*ends[1:], len(text)], strict=True):
        ids += encode_continuation(text[start:end], lambda part: encode(part, False))
    opening, closing = special_around(encode("a", False), encode("a", special))
    return opening + ids + closing
