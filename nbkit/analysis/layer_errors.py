"""How far each model's residual stream is from the reference's, after each block."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nbkit.core import progress
from nbkit.core.errors import InputError
from nbkit.decoding.captures import Capture, Chunk, Floats
from nbkit.decoding.multimodal import tile_at
from nbkit.models.base import client_of
from nbkit.models.inside.inspector import Inspector
from nbkit.models.llm import LLM

HELD_BYTES = 256 * 2**20
_CURE = "Compare versions of one model, or leave out layers."


def matching_inspectors(models: Mapping[str, LLM]) -> dict[str, Inspector]:
    """Refuse a model that cannot be looked into, or whose stream has another shape than the first's."""
    inspectors = {}
    for name, llm in models.items():
        try:
            inspectors[name] = Inspector(client_of(llm))
        except InputError as error:
            raise InputError(f"The layers of {name} cannot be compared. {error}") from None
    shapes = {name: f"{each.anatomy.layers} layers of width {each.anatomy.width}" for name, each in inspectors.items()}
    (reference, expected), *others = shapes.items()
    for name, shape in others:
        if shape != expected:
            raise InputError(f"{name} has {shape}, and {reference} has {expected}, so they do not line up. {_CURE}")
    return inspectors


def require_same_tokens(tokens: Mapping[str, object], cause: str = "tokenizer or chat template") -> None:
    """`tokens` has what each model made of the same input."""
    (reference, expected), *others = tokens.items()
    for name, own in others:
        if own != expected:
            raise InputError(f"{name} has another {cause} than {reference}, so their positions do not line up. {_CURE}")


def layer_errors(inspectors: Mapping[str, Inspector], ids: Mapping[str, list[int]]) -> dict[str, NDArray[np.float64]]:
    """For each model, its relative errors and its cosines, of shape (2, layers). Images and sounds are left out.

    Only one stretch of the reference's stream is held, and the others are measured against it as they are computed.
    """
    reference, *others = inspectors
    depth, width = (anatomy := inspectors[reference].anatomy).layers, anatomy.width
    positions = [at for at in range(len(ids[reference])) if not tile_at(ids[reference], at)]
    stretch = min(len(positions), max(1, HELD_BYTES // (4 * depth * width)))
    held, sums = np.empty((depth, stretch, width), np.float32), {name: np.zeros((2, depth)) for name in others}

    def reduce(name: str, chunk: Chunk) -> None:
        row = bisect_left(positions, chunk.start) % stretch
        for layer, stream in enumerate(chunk.layers):
            expected = held[layer, row : row + len(stream)]
            if name == reference:
                expected[:] = stream
            else:
                sums[name][:, layer] += _summed(expected, stream)

    for done in range(0, len(positions), stretch):
        progress.report(progress.Progress("Comparing layers", done, len(positions), "tokens"))
        stop = positions[done : done + stretch][-1] + 1
        capture = Capture("stream", tuple(range(depth)), stop)
        for name, inspector in inspectors.items():
            inspector.capture(ids[name][:stop], capture, partial(reduce, name), positions[done])
    means = {name: each / len(positions) for name, each in sums.items()}
    return {reference: np.array([np.zeros(depth), np.ones(depth)]), **means}


def _summed(reference: Floats, other: Floats) -> tuple[float, float]:
    """The relative error and the cosine, each summed over the positions."""
    a, b = reference.astype(np.float64), other.astype(np.float64)
    gap, size, own = (np.linalg.norm(rows, axis=1) for rows in (a - b, a, b))
    cosines = np.clip((a * b).sum(axis=1) / (size * own), -1, 1)
    return np.where(gap == 0, 0, gap / size).sum(), np.where(gap == 0, 1, cosines).sum()  # even if both are zero
