"""Images and sounds among a prompt's tokens."""

from __future__ import annotations

import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from nbkit.core.audio import Audio
from nbkit.core.errors import InputError
from nbkit.decoding.blocks import Encode
from nbkit.media.images import image_digest

LOW_DETAIL_SIDE = 512
_MAX_TILES = 48


@dataclass(eq=False)
class Tile:
    """What an encoder takes in one go: an image, a part of one, or a sound. It is fed whole, in a call of its own."""

    length: int
    inputs: Any
    positions: int
    """How far it moves the model's position. Some models lay an image out in two dimensions, which takes fewer."""
    features: Any = None
    """The encoder's output, once the engine has needed it."""


class MediaToken(int):
    """A token id that stands for part of a tile. It equals only tokens of that tile, so no prefix is mistaken."""

    tile: Tile

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MediaToken) and other.tile is self.tile and int(other) == int(self)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def media_tokens(ids: Sequence[int], inputs: Any, positions: int | None = None) -> list[int]:
    tile, tokens = Tile(len(ids), inputs, positions or len(ids)), [MediaToken(token) for token in ids]
    for token in tokens:
        token.tile = tile
    return list(tokens)


def tile_at(ids: Sequence[int], index: int) -> Tile | None:
    return getattr(ids[index], "tile", None)


@dataclass(frozen=True)
class Attachments:
    """A prompt's media by kind, each in order; and the detail, low or high, at which to read the images."""

    items: Mapping[str, Sequence[Any]]
    detail: str

    def split(self, text: str, markers: Mapping[str, str]) -> Iterator[str | tuple[str, Any]]:
        """The stretches of `text`, and between them each marker's kind and item."""
        for kind, items in self.items.items():
            if (found := text.count(markers[kind])) != len(items):
                cure = "Take it out of the text" if found > len(items) else "Use another chat_template"
                raise InputError(
                    f"This model writes {markers[kind]} for each {kind}, and the prompt has {found} of those "
                    f"for {len(items)}. {cure}."
                )
        waiting = {markers[kind]: (kind, iter(items)) for kind, items in self.items.items()}
        for index, piece in enumerate(re.split(f"({'|'.join(map(re.escape, waiting))})", text)):
            yield (waiting[piece][0], next(waiting[piece][1])) if index % 2 else piece


class MediaProcessor(Protocol):
    """How a model takes images or sound. Like a vocabulary, it may be used from any thread."""

    kinds: frozenset[str]

    def marker(self, kind: str, written: str | None) -> str:
        """The text that stands for one item in a prompt. `written` is what the chat template writes for one."""

    def layout(self, kind: str, item: Any, detail: str) -> list[int]:
        """One item's tokens: those of its tiles, and the plain ones that frame them."""

    def join(self, pieces: Sequence[str | tuple[str, list[int]]], encode: Encode) -> list[int]:
        """The ids of a prompt, from its stretches of text, which `encode` reads, and each item's kind and layout."""


@dataclass
class MediaCache:
    """The latest images' and sounds' tokens, by content. Their tiles keep their features, so each is encoded once."""

    processor: MediaProcessor
    remember: bool
    _known: OrderedDict[object, list[int]] = field(default_factory=OrderedDict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def layout(self, kind: str, item: Any, detail: str) -> list[int]:
        key = hashlib.sha256(item.wav()).digest() if isinstance(item, Audio) else (image_digest(item), detail)
        with self._lock:
            layout = self._known.pop(key, None) or self.processor.layout(kind, item, detail)
            if self.remember:
                self._known[key] = layout
            return layout

    def trim(self, spare: int) -> None:
        """Forget the oldest, but not the last `spare`, which are one prompt's."""
        with self._lock:
            while len(self._known) > spare and sum(map(_tile_count, self._known.values())) > _MAX_TILES:
                self._known.popitem(last=False)

    def clear(self) -> None:
        self._known = OrderedDict()


def scaled_down(image: Any) -> Any:
    """The image for low detail, on a model whose token count follows the size of an image."""
    small = image.copy()
    small.thumbnail((LOW_DETAIL_SIDE, LOW_DETAIL_SIDE))
    return small


def _tile_count(layout: Sequence[int]) -> int:
    return len({token.tile for token in layout if isinstance(token, MediaToken)})


class SequencePositions:
    """For an engine: how many tokens each sequence holds, and the model's position there."""

    def __init__(self) -> None:
        self._lengths: dict[int, int] = {}
        self._savings: dict[int, list[tuple[int, int]]] = {}  # each tile's end, and its tokens minus its positions

    def length(self, sequence: int) -> int:
        return self._lengths.get(sequence, 0)

    def position(self, sequence: int, index: int | None = None) -> int:
        index = self.length(sequence) if index is None else index
        return index - sum(fewer for end, fewer in self._savings.get(sequence, ()) if end <= index)

    def advance(self, sequence: int, count: int, tile: Tile | None = None) -> None:
        self._lengths[sequence] = self.length(sequence) + count
        if tile and tile.positions != count:
            self._savings.setdefault(sequence, []).append((self.length(sequence), count - tile.positions))

    def keep(self, sequence: int, count: int, source: int | None = None) -> int:
        """The sequence now holds its own first `count` tokens, or those of `source`."""
        earlier = self._savings.get(sequence if source is None else source, [])
        self._lengths[sequence], self._savings[sequence] = count, [each for each in earlier if each[0] <= count]
        return count
