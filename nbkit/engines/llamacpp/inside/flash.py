"""The weights of a flash attention node, which llama.cpp never holds, computed from that node's own inputs."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbkit.decoding.captures import Floats
from nbkit.engines.llamacpp.inside.tensors import Tensor


def flash_weights(node: Tensor, rows: int) -> tuple[Floats, NDArray[Any]]:
    """For the last `rows` queries of one sequence: (heads, rows, keys), and the KV cell of each key."""
    queries, keys, _, mask, sinks, listed = (node.source(index) for index in range(6))
    assert queries
    assert keys
    assert mask
    scale, alibi, cap = node.op_params[:3]
    (query,), (key,), (bias,) = queries.read(), keys.read(), mask.read()
    heads, count, width = query.shape
    query, bias = query[:, -rows:], bias[:, :count][:, -rows:]
    seen = np.flatnonzero(np.isfinite(bias).any(axis=(0, 1)))
    cells = listed.read().ravel()[seen] if listed else seen
    # Not a matrix product, whose threads would fight llama.cpp's for the cores.
    grouped = np.einsum("hqd,hkd->hqk", query.reshape(len(key), -1, width), key[:, cells].astype(np.float32))
    scores = grouped.reshape(*query.shape[:2], len(cells)) * np.float32(scale)
    if cap:
        scores = cap * np.tanh(scores / cap)
    scores += bias[..., seen] * (_slopes(heads, alibi) if alibi else np.float32(1))
    sink = sinks.read().reshape(heads, 1, 1) if sinks else np.float32(-np.inf)
    highest = np.maximum(scores.max(axis=-1, keepdims=True), sink)
    weights = np.exp(scores - highest)
    weights /= weights.sum(axis=-1, keepdims=True) + np.exp(sink - highest)
    return weights, cells


def _slopes(heads: int, max_bias: float) -> Floats:
    """ALiBi's. The heads past a power of two fall between those before it."""
    power, head = 1 << (heads.bit_length() - 1), np.arange(heads)
    steps = np.where(head < power, head + 1, head - power + 0.5)
    return np.asarray(2 ** (-max_bias * steps / power), np.float32).reshape(heads, 1, 1)
