"""What one feed captures."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import mlx.core as mx
import numpy as np

from nbkit.decoding.arrays import Array
from nbkit.decoding.captures import Capture, Floats
from nbkit.engines.mlx.blocks import Blocks, Tap


class Captured:
    """The last `rows` of a sequence's `length` positions. They stay on the device until they are asked for."""

    def __init__(self, blocks: Blocks, capture: Capture, rows: int, length: int) -> None:
        self._blocks, self._capture, self._rows, self._length = blocks, capture, rows, length
        self._arrays: dict[int, Array] = {}

    def taps(self) -> list[Tap]:
        return [Tap(self._capture.site, layer, partial(self._keep, layer)) for layer in self._capture.layers]

    def __iter__(self) -> Iterator[Floats]:
        for layer in self._capture.layers:
            if layer not in self._arrays:
                raise self._blocks.unreadable(self._capture.site, layer)
            yield np.array(self._arrays.pop(layer).astype(mx.float32))

    def _keep(self, layer: int, activations: Array) -> Array:
        if self._capture.site != "attention":
            self._arrays[layer] = activations[0, -self._rows :]
        elif activations.shape[-1] == self._length:  # or else keys were dropped or pooled, and their places are unknown
            self._arrays[layer] = activations[0, :, -self._rows :]
        return activations
