"""From a vector for each token to one for the text, in sentence-transformers' six ways."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nbkit.decoding.arrays import Array, ArrayOps

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def padded(texts: Sequence[Sequence[int]], pad: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Token ids and their mask. Padding goes on the right, where it moves no position."""
    lengths = np.array([len(ids) for ids in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad, dtype=np.int64)
    ids[mask] = np.concatenate(texts)
    return ids, mask.astype(np.int64)


def pool(states: Array, counted: NDArray[np.bool_], modes: Sequence[str], ops: ArrayOps) -> NDArray[np.float32]:
    """`states` is (texts, tokens, width) in float32 on its device, and `counted` marks the tokens that count."""
    vectors = []
    for mode in modes:
        if mode == "max":
            vectors.append(np.where(counted[..., None], ops.to_numpy(states), -np.inf).max(axis=1))
        else:
            vectors.append(ops.to_numpy(ops.array(_weights(counted, mode)[:, None]) @ states)[:, 0])
    return np.concatenate(vectors, axis=1, dtype=np.float32)


def _weights(counted: NDArray[np.bool_], mode: str) -> Array:
    place, count = counted.cumsum(axis=1), counted.sum(axis=1, keepdims=True)
    shape = {"cls": place == 1, "lasttoken": place == count, "weightedmean": np.arange(1, counted.shape[1] + 1)}
    weights = counted * shape.get(mode, 1)
    total = np.sqrt(count) if mode == "mean_sqrt_len_tokens" else weights.sum(axis=1, keepdims=True)
    return (weights / np.maximum(total, 1)).astype(np.float32)
