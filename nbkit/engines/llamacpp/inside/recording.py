"""Reading activations as they are computed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkit.decoding.captures import Capture, Floats
from nbkit.decoding.engine import Feed
from nbkit.engines.llamacpp.inside.flash import flash_weights
from nbkit.engines.llamacpp.inside.hook import Watch
from nbkit.engines.llamacpp.inside.sites import FLASH_ATTENTION, KEY_CACHE, Sites
from nbkit.engines.llamacpp.inside.tensors import Tensor

_KEYS_STORED = b"keys stored"


class Recorder:
    """Keeps what the last feed captured. KV cells are in no order, so it also notes which one each token went to."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._cells: dict[int, dict[bytes, list[int]]] = {}  # by sequence and cache
        self._pieces: dict[int, list[Floats]] = defaultdict(list)  # by layer, with rows as the first axis

    def clear(self) -> None:
        self._pieces.clear()

    def keep(self, sequence: int, count: int, source: int) -> None:
        """The sequence now holds the first `count` tokens of `source`."""
        caches = self._cells.get(source, {})
        self._cells[sequence] = {cache: cells[:count] for cache, cells in caches.items() if count}

    def add_to(self, watch: Watch, feed: Feed, capture: Capture) -> None:
        """A feed may take several calls, and a call several graphs."""
        caches = self._cells.setdefault(feed.sequence, {})
        if self._sites.key_caches:
            watch.before.append(_name_nodes)
            watch.after[_KEYS_STORED].append(partial(_note_cells, caches))
        names = {layer: self._sites.name(capture.site, layer) for layer in capture.layers if feed.rows}
        if capture.site != "attention":
            for layer, name in names.items():
                watch.after[name].append(partial(self._read_rows, layer))
        elif FLASH_ATTENTION in names.values():
            layers = cycle(layer for layer, heads in enumerate(self._sites.anatomy.heads) if heads)

            def read_flash(tensor: Tensor) -> None:
                if (layer := next(layers)) in names:
                    self._read_attention(layer, caches, feed.rows, tensor)

            watch.after[FLASH_ATTENTION].append(read_flash)
        else:
            for layer, name in names.items():
                watch.after[name].append(partial(self._read_attention, layer, caches, feed.rows))

    def layers(self, capture: Capture, rows: int) -> Iterator[Floats]:
        for layer in capture.layers:
            pieces = self._pieces.pop(layer)
            if capture.site == "attention":
                length = pieces[-1].shape[-1]
                pieces = [np.pad(piece, [(0, 0), (0, 0), (0, length - piece.shape[-1])]) for piece in pieces]
            values = np.concatenate(pieces)[-rows:]
            if len(values) != rows:
                raise RuntimeError(f"llama.cpp computed {len(values)} of {rows} rows in layer {layer}")
            if capture.site == "heads":
                values = values.reshape(rows, self._sites.anatomy.heads[layer], -1)
            yield values.swapaxes(0, 1) if capture.site == "attention" else values

    def _read_rows(self, layer: int, tensor: Tensor) -> None:
        self._pieces[layer].append(tensor.read().reshape(-1, tensor.ne[0]))

    def _read_attention(self, layer: int, caches: dict[bytes, list[int]], rows: int, tensor: Tensor) -> None:
        if not all(tensor.ne):
            return
        if tensor.operation == FLASH_ATTENTION:
            weights, cells = flash_weights(tensor, rows)
        else:
            (weights,), cells = tensor.read()[:, :, -rows:], np.arange(tensor.ne[0])
        self._pieces[layer].append(_by_position(weights, cells, caches[self._sites.key_caches[layer]]).swapaxes(0, 1))


def _name_nodes(tensor: Tensor) -> None:
    """llama.cpp gives these no name to be known by."""
    if (operation := tensor.operation) == FLASH_ATTENTION:
        tensor.name = FLASH_ATTENTION
    elif operation == b"SET_ROWS" and KEY_CACHE.match(tensor.name):
        tensor.name = _KEYS_STORED


def _note_cells(caches: dict[bytes, list[int]], store: Tensor) -> None:
    cache, indices = Tensor.from_address(store.view_src), store.source(1)
    assert indices
    # Where each sequence has cells of its own, the indices count through all sequences'.
    caches.setdefault(cache.name, []).extend((indices.read().ravel() % cache.ne[1]).tolist())


def _by_position(weights: Floats, cells: NDArray[Any], cell_of_token: list[int]) -> Floats:
    """`cells` are those of the last axis. One that has left a window may have gone to a later token."""
    token_in = {cell: token for token, cell in enumerate(cell_of_token)}
    tokens = np.array([token_in.get(cell, -1) for cell in cells.tolist()])
    if (weights[..., tokens < 0] > 0).any():
        raise RuntimeError("llama.cpp attended to a KV cell that holds no token of this text")
    ordered = np.zeros((*weights.shape[:2], len(cell_of_token)), np.float32)
    ordered[..., tokens[tokens >= 0]] = weights[..., tokens >= 0]
    return ordered
