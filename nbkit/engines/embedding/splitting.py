"""A text past the model's limit, as windows that fit. Its vector is their mean, weighted by their tokens."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from nbkit.core.embedding import EmbeddingConfig, Item, unit
from nbkit.core.errors import InputError
from nbkit.decoding.engine import special_around
from nbkit.engines.embedding.engine import Batch

_SPACE = re.compile(r"\s")
Send = Callable[[Sequence[Item]], Batch | None]
"""Embeds items whole, or gives None if one is too long."""


class Window(NamedTuple):
    """`weight` counts the text's own tokens in it, and `unpooled` those at its start that pooling leaves out."""

    item: Item
    weight: int = 1
    truncated: bool = False
    unpooled: int = 0


class Splitter:
    """Splits token ids. `encode` takes a text and whether to add the special tokens."""

    def __init__(
        self, limit: int, encode: Callable[[str, bool], list[int]], can_begin: Callable[[int], bool] = lambda _: True
    ) -> None:
        self.limit, self._encode, self._can_begin = limit, encode, can_begin
        self._opening, closing = special_around(encode("a", False), encode("a", True))
        self._closing = tuple(closing)

    def _lead(self, prefix: str) -> list[int]:
        """The ids that come before a text's own."""
        if not prefix:
            return self._opening
        ids = self._encode(prefix, True)
        return ids[: len(ids) - len(self._closing)]

    def windows(self, ids: Sequence[int], prefix: str, truncate: bool, pools_prefix: bool = True) -> list[Window]:
        """Each window has the special tokens and the prefix that `ids` have."""
        ids, unpooled = tuple(ids), len(self._lead(prefix)) if prefix and not pools_prefix else 0
        if len(ids) <= self.limit:
            return [Window(ids, unpooled=unpooled)]
        closing = self._closing if ids[len(ids) - len(self._closing) :] == self._closing else ()
        if truncate:
            return [Window(ids[: self.limit - len(closing)] + closing, truncated=True, unpooled=unpooled)]
        # A space that ends the prefix may be part of the text's first token.
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(ids, self._lead(prefix), strict=False))
        head = tuple(token for token, _ in shared)
        if (room := self.limit - len(head) - len(closing)) < 1:
            raise _no_room()
        body = ids[len(head) : len(ids) - len(closing)]
        return [Window(head + part + closing, len(part), unpooled=unpooled) for part in self._parts(body, room)]

    def _parts(self, body: tuple[int, ...], room: int) -> Iterator[tuple[int, ...]]:
        start = 0
        while (end := start + room) < len(body):
            end = next((at for at in range(end, start, -1) if self._can_begin(body[at])), end)
            yield body[start:end]
            start = end
        yield body[start:]


def embed_windows(
    texts: Sequence[Sequence[Window]], run: Callable[[list[Window]], Batch], step: int, normalize: bool
) -> Batch:
    """One vector a text, where `run` embeds `step` windows at a time."""
    rows = [window for windows in texts for window in windows]
    return _averaged(texts, [run(rows[first : first + step]) for first in range(0, len(rows), step)], normalize)


def _averaged(texts: Sequence[Sequence[Window]], batches: Sequence[Batch], normalize: bool) -> Batch:
    """One vector a text, from the `batches` that hold those of all their windows, in order."""
    whole = Batch.joined(batches)
    vectors = unit(whole.vectors) if normalize else whole.vectors  # some servers give only unit vectors
    spans = pairwise(accumulate(map(len, texts), initial=0))
    means = [
        np.average(vectors[start:end], axis=0, weights=[window.weight for window in windows])
        for windows, (start, end) in zip(texts, spans, strict=True)
    ]
    truncated = [windows[0].truncated for windows in texts]
    return Batch(np.array(means, np.float32), truncated, whole.tokens, whole.peak_memory_bytes)


def with_prefix(item: Item, config: EmbeddingConfig) -> Item:
    return (config.prefix or "") + item if isinstance(item, str) else item


def by_halves(items: Sequence[Item], config: EmbeddingConfig, send: Send, cut: Callable[[Item], Batch]) -> Batch:
    """For a server with no tokenizer to ask. Halving a batch finds the long texts, and halving those, their windows."""
    if batch := send([with_prefix(item, config) for item in items]):
        return batch
    if middle := len(items) // 2:
        return Batch.joined([by_halves(half, config, send, cut) for half in (items[:middle], items[middle:])])
    if config.truncate:
        return cut(with_prefix(items[0], config))
    if (one := send([with_prefix("a", config)])) is None:
        raise _no_room()
    parts = list(_fitting_halves(items[0], config, send))
    windows = [
        Window(part, max(1, batch.tokens - one.tokens + 1) if batch.tokens and one.tokens else max_tokens_in(part))
        for part, batch in parts
    ]
    return _averaged([windows], [batch for _, batch in parts], config.normalize)


def max_tokens_in(item: Item) -> int:
    """The most tokens that it can have, besides the special ones."""
    return len(item.encode() if isinstance(item, str) else item)


def _fitting_halves(item: Item, config: EmbeddingConfig, send: Send) -> Iterator[tuple[Item, Batch]]:
    if not (middle := len(item) // 2):
        raise _no_room()
    space = _SPACE.search(item, middle, middle + middle // 2) if isinstance(item, str) else None
    end, start = space.span() if space else (middle, middle)
    for half in (item[:end], item[start:]):
        if batch := send([with_prefix(half, config)]):
            yield half, batch
        else:
            yield from _fitting_halves(half, config, send)


def _no_room() -> InputError:
    return InputError("The prefix and the special tokens leave no room for a text. Shorten prefix, or raise n_ctx.")
