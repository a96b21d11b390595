"""The residual stream and the attention weights, as whole arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbkit.decoding.captures import Capture, Chunk, Floats
from nbkit.models.inside.inspector import Inspector, Text, require_fit


def read_stream(inspector: Inspector, text: Text, layers: Sequence[int]) -> Floats:
    """(layers, positions, width), with NaN inside images and sounds."""
    require_fit("The activations", shape := (len(layers), len(text.ids), inspector.anatomy.width))
    stream, capture = np.full(shape, np.nan, np.float32), Capture("stream", tuple(sorted(layers)), len(text.ids))

    def reduce(chunk: Chunk) -> None:
        for layer, values in zip(capture.layers, chunk.layers, strict=False):
            stream[layers.index(layer), chunk.start : chunk.stop] = values

    inspector.capture(text.ids, capture, reduce)
    return stream


def read_attention(inspector: Inspector, text: Text, layers: Sequence[int], first: int = 0) -> Floats:
    """(layers, heads, positions from `first` on, all positions), with NaN where there is no such head."""
    inspector.require_attention()
    heads, length = inspector.anatomy.heads, len(text.ids)
    require_fit("The attention weights", shape := (len(layers), max(heads), length - first, length))
    weights = np.full(shape, np.nan, np.float32)
    capture = Capture("attention", tuple(layer for layer in sorted(layers) if heads[layer]), length)

    def reduce(chunk: Chunk) -> None:
        for layer, values in zip(capture.layers, chunk.layers, strict=False):
            rows = weights[layers.index(layer), : heads[layer], chunk.start - first : chunk.stop - first]
            rows[..., : chunk.stop], rows[..., chunk.stop :] = values, 0

    if capture.layers:
        inspector.capture(text.ids, capture, reduce, first)
    return weights
