"""Packing a prefix tree into forward passes with no padding. A mask lets each token see only its ancestors."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from nbkit.decoding.arrays import Array
from nbkit.decoding.context import Context
from nbkit.decoding.engine import Feed
from nbkit.decoding.likelihoods import Branch, Likelihood, LikelihoodJob
from nbkit.decoding.logprobs import NotFiniteError

_CHUNKS_A_PASS = 8
MOST_ROWS = 256  # of logits in one pass


@dataclass
class Pass:
    """One forward pass. The KV cache is first cut down to the cells in `kept`, and then `tokens` are appended."""

    kept: list[int]
    visible: NDArray[np.bool_]
    """(tokens, kept + tokens): the cells that each token attends to."""
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    """The indices of the tokens whose logits are needed."""
    targets: list[tuple[int, int]] = field(default_factory=list)
    """What to score: an index into `rows`, and a token."""
    scored: list[Branch] = field(default_factory=list)
    """Whose each target is."""
    paths: dict[int, list[int]] = field(default_factory=dict)
    """By number, the cells of each branch that ends in it."""
    finished: int = 0
    """How many branches are whole after it."""


@runtime_checkable
class ReadsTrees(Protocol):
    """An engine that takes any attention mask."""

    chunk: int

    def tree_cells(self) -> int:
        """The most tokens that a pass and its KV cache may hold together; 0 if this model cannot read a tree."""

    def read_pass(self, each: Pass, cache: Any, context: Context) -> tuple[list[Likelihood], Any]:
        """The scores of its targets, and the KV cache for the next pass. The first is given `None`."""

    def copy_path(self, cache: Any, cells: list[int], sequence: int) -> None:
        """Make the empty `sequence` hold these cells of a pass's KV cache."""


@runtime_checkable
class FeedsTrees(Protocol):
    """An engine that can read a small tree after a sequence, and leave no trace of it."""

    def most_paths(self, sequence: int, cells: int) -> int:
        """How many paths a tree may have, if it and the sequence have so many tokens together. 0 rules out any."""

    def feed_tree(self, feed: Feed, tree: Pass) -> Sequence[Array] | None:
        """Append the feed, which has no rows and may be empty. Return the logits after each token of the tree.

        The tree's positions count from the sequence's new end. `None` means that only the feed could be read.
        """


def in_one_pass(branches: Sequence[Branch]) -> Pass:
    """They may need up to `MOST_ROWS` rows."""
    size = sum(branch.end - branch.start for branch in branches)
    return next(packed(branches, size, size))


def read_packed(job: LikelihoodJob, engine: ReadsTrees, context: Context) -> Generator[None, None, None]:
    """A task for the scheduler."""
    cache = None
    for each in packed(job.branches, engine.chunk, engine.tree_cells()):
        scores, cache = engine.read_pass(each, cache, context)
        for branch, score in zip(each.scored, scores, strict=True):
            if math.isnan(score.logprob):
                raise NotFiniteError.under(context)
            branch.add(*score)
        job.finished, job.read = each.finished, job.read + len(each.tokens)
        yield
    job.finished = len(job.branches)


def packed(branches: Sequence[Branch], chunk: int, cells: int) -> Iterator[Pass]:
    """Passes of a few prefill chunks each. No branch may read more than `cells` tokens."""
    path: list[int] = []  # the cells of the next token's ancestors
    filling: Pass | None = None
    for number, branch in enumerate(branches):
        del path[branch.start :]
        while len(path) < branch.end:
            if filling is None:
                room = min(_CHUNKS_A_PASS * chunk, cells - len(path))
                filling = Pass(path, np.zeros((room, len(path) + room), dtype=np.bool_))
                path = list(range(len(path)))
            _extend(filling, branch, path)
            filling.finished = number + (len(path) == branch.end)
            if len(path) == branch.end:
                filling.paths[number] = list(path)
            if len(filling.tokens) == len(filling.visible) or len(filling.rows) == MOST_ROWS:
                yield _trimmed(filling)
                filling = None
    if filling:
        yield _trimmed(filling)


def _extend(filling: Pass, branch: Branch, path: list[int]) -> None:
    """Add as much of the branch as fits, to the pass and to the path."""
    before, start = len(filling.tokens), len(path)
    for position in range(start, min(branch.end, start + len(filling.visible) - before)):
        if scored := branch.scored_at(position):
            filling.targets += [(len(filling.rows), each.ids[position + 1]) for each in scored]
            filling.scored += scored
            filling.rows.append(len(filling.tokens))
        filling.tokens.append(branch.ids[position])
        filling.positions.append(position)
        if len(filling.rows) == MOST_ROWS:
            break
    count, cell = len(filling.tokens) - before, len(filling.kept) + before
    filling.visible[before : before + count, path] = True
    filling.visible[before : before + count, cell : cell + count] = np.tri(count, dtype=np.bool_)
    path.extend(range(cell, cell + count))


def _trimmed(full: Pass) -> Pass:
    full.visible = full.visible[: len(full.tokens), : len(full.kept) + len(full.tokens)]
    return full
