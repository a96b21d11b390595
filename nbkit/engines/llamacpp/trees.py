"""Reading a small tree after a sequence in one call. Each path is a sequence, and they share what they can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llama_cpp as lib

from nbkit.decoding.packing import Pass
from nbkit.engines.llamacpp.native import metadata

SPARE_SEQUENCES = 16
"""For paths, besides the sequences that are empty. llama.cpp keeps a row of logits for each."""


def keeps_tokens_apart(model: Any) -> bool:
    """Whether its cache has a cell for each token, and nothing else: no recurrent state, and no index of blocks."""
    indexed = metadata(model, f"{metadata(model, 'general.architecture')}.attention.indexer.head_count")
    return not (indexed or lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model))


@contextmanager
def copies(memory: Any, sequence: int, numbers: Sequence[int]) -> Iterator[None]:
    """Within the block, these empty sequences begin with the cells of `sequence`."""
    try:
        for number in numbers:
            lib.llama_memory_seq_cp(memory, sequence, number, -1, -1)
        yield
    finally:
        for number in numbers:
            lib.llama_memory_seq_rm(memory, number, -1, -1)


def add_tree(batch: Any, start: int, tree: Pass, numbers: Sequence[int]) -> None:
    """Append it from position `start`, as a sequence for each path. They all share the tokens already in the batch."""
    first = batch.n_tokens
    for at, (token, depth) in enumerate(zip(tree.tokens, tree.positions, strict=True), first):
        batch.token[at], batch.pos[at], batch.logits[at], batch.n_seq_id[at] = token, start + depth, True, 0
    for number, cells in zip(numbers, tree.paths.values(), strict=True):
        for at in (*range(first), *(first + cell for cell in cells)):
            batch.seq_id[at][batch.n_seq_id[at]] = number
            batch.n_seq_id[at] += 1
    batch.n_tokens = first + len(tree.tokens)
