"""The logit lens. Each layer's logits are measured a chunk at a time, and only the measures are kept."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import islice, product

import numpy as np

from nbkit.decoding.captures import Capture, Chunk
from nbkit.decoding.multimodal import tile_at
from nbkit.models.inside.inspector import Inspector, Text, require_fit
from nbkit.results.lens import Lens

TOP_TOKENS = 5
_ROWS_A_CALL = 128  # each call reads the whole unembedding matrix, so layers share one


def read_lens(inspector: Inspector, text: Text, layers: Sequence[int], track: int | None, first: int = 0) -> Lens:
    """The lens of the positions from `first` on. What precedes them is read, but not unembedded."""
    model, ids = inspector.runner.model, text.ids
    shape = len(layers), len(ids) - first
    require_fit("The lens", top_shape := (*shape, min(TOP_TOKENS, model.vocabulary.size)), bytes_each=24)
    lens = Lens(
        tokens=text.tokens[first:],
        ids=[int(token) for token in ids[first:]],
        layers=tuple(layers),
        model=inspector.runner.info,
        answer_start=None if text.answer_start is None else max(0, text.answer_start - first),
        targets=[""] * shape[1],
        track=None if track is None else inspector.spelt(track),
        logprobs=np.full(shape, np.nan),
        ranks=np.zeros(shape, np.int64),
        entropy=np.full(shape, np.nan),
        top_tokens=np.full(top_shape, "", object),
        top_ids=np.full(top_shape, -1, np.int64),
        top_logprobs=np.full(top_shape, np.nan),
    )
    capture = Capture("stream", tuple(sorted(layers)), len(ids))
    together = min(_ROWS_A_CALL, 2 * inspector.runner.chunk, model.n_ctx)

    def reduce(chunk: Chunk) -> None:
        targets = [track] * (chunk.stop - chunk.start) if track is not None else ids[chunk.start + 1 : chunk.stop + 1]
        if track is None and (chunk.stop == len(ids) or tile_at(ids, chunk.stop)):
            targets[chunk.stop - chunk.start - 1 :] = [int(model.ops.top(chunk.logits, 1)[1][0].item())]
        lens.targets[chunk.start - first : chunk.stop - first] = map(inspector.spelt, targets)
        streams = zip(capture.layers, chunk.layers, strict=False)
        while group := dict(islice(streams, max(1, together // len(targets)))):
            cells = product(group, enumerate(targets, chunk.start - first))
            rows = chunk.unembed(np.concatenate(list(group.values())))
            for logits, (layer, (position, target)) in zip(rows, cells, strict=True):
                step, cell = model.measure(logits, int(target), TOP_TOKENS), (layers.index(layer), position)
                lens.logprobs[cell], lens.entropy[cell], lens.ranks[cell] = step.logprob, step.entropy, step.rank or 0
                lens.top_tokens[cell] = [sys.intern(each.text) for each in step.top]
                lens.top_ids[cell] = [each.id or 0 for each in step.top]
                lens.top_logprobs[cell] = [each.logprob for each in step.top]

    inspector.capture(ids, capture, reduce, first)
    return lens
