"""Scoring many continuations. Sorted, their tokens form a prefix tree, in which what they share is read once."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array
from nbkit.decoding.detokenizer import Detokenizer
from nbkit.decoding.jobs import Job
from nbkit.decoding.scoring import shared_length
from nbkit.decoding.sequences import ModelFacts, Queue, TokenSequence


class Continuation(NamedTuple):
    """`ids[first:]` is scored, where `first` is 1 or more. The last id is never read."""

    ids: list[int]
    first: int


class Likelihood(NamedTuple):
    logprob: float
    greedy: bool
    """Whether each of its tokens was the likeliest."""


@dataclass(eq=False)
class Branch:
    """A continuation in the tree. It reads its positions from `start` up to `end`; earlier branches read the rest."""

    index: int
    ids: list[int]
    first: int
    start: int
    later: dict[int, list[Branch]] = field(default_factory=dict)
    """By position, the later branches that need the logits there."""
    logprob: float = 0.0
    greedy: bool = True

    @property
    def end(self) -> int:
        return len(self.ids) - 1

    @property
    def first_row(self) -> int:
        """The first of its positions whose logits are needed."""
        return min([max(self.first - 1, self.start), *self.later])

    def scored_at(self, position: int) -> list[Branch]:
        """The branches whose next token is scored by the logits at this position."""
        return [self] * (position >= self.first - 1) + self.later.get(position, [])

    def add(self, logprob: float, greedy: bool) -> None:
        self.logprob, self.greedy = self.logprob + logprob, self.greedy and greedy


def prefix_tree(continuations: dict[int, Continuation]) -> list[Branch]:
    """The branches in depth-first order. Each is whole once it and those before it have been read."""
    branches: list[Branch] = []
    path: list[Branch] = []  # those that read the last branch's tokens
    previous: list[int] = []
    for index, (ids, first) in sorted(continuations.items(), key=lambda each: each[1].ids[:-1]):
        branch = Branch(index, ids, first, shared_length(previous, read := ids[:-1]))
        path = [each for each in path if each.start < branch.start]
        for position in range(first - 1, branch.start):
            reader = path[bisect_right(path, position, key=lambda each: each.start) - 1]
            reader.later.setdefault(position, []).append(branch)
        path.append(branch)
        branches.append(branch)
        previous = read
    return branches


class LikelihoodJob(Job):
    def __init__(self, model: ModelInfo, continuations: dict[int, Continuation]) -> None:
        super().__init__(model, Detokenizer())
        self.branches = prefix_tree(continuations)
        self.finished = 0
        """How many of the branches are whole."""
        self.to_read = sum(branch.end - branch.start for branch in self.branches)
        self.read = 0
        self._taken = 0

    def take(self) -> Iterator[tuple[int, Likelihood]]:
        """The continuations that have been finished since the last call, each with its key."""
        while self._taken < self.finished:
            branch = self.branches[self._taken]
            yield branch.index, Likelihood(branch.logprob, branch.greedy)
            self._taken += 1


class LikelihoodSequence(TokenSequence):
    """Walks the tree on any engine: after each branch, its KV cache is rewound to where the next one begins."""

    job: LikelihoodJob

    def __init__(self, job: LikelihoodJob, model: ModelFacts) -> None:
        super().__init__(job, job.branches[0].ids[:-1], job.branches[0].first_row)
        self._model, self._read_before = model, 0

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        job = self.job
        branch = job.branches[job.finished]
        for each in branch.scored_at(position):
            step = self._model.measure(logits, each.ids[position + 1], 1)
            assert step.logprob is not None
            each.add(step.logprob, step.top[0].id == step.id)
        job.read = self._read_before + position + 1 - branch.start
        if position + 1 < branch.end:
            return
        self._read_before = job.read
        for number in range(job.finished + 1, len(job.branches)):
            job.finished = number
            if (branch := job.branches[number]).start < branch.end:
                self.replace_from(branch.start, branch.ids[branch.start : -1])
                self.first_row = branch.first_row
                return
        job.finished = len(job.branches)
        job.finish(StopReason.COMPLETED)


def by_length(continuations: Sequence[Continuation], limits: Sequence[int]) -> dict[int, dict[int, Continuation]]:
    """The continuations by their index, grouped by the lowest limit that the tokens they read are within."""
    groups: dict[int, dict[int, Continuation]] = {}
    for index, each in enumerate(continuations):
        groups.setdefault(min(limit for limit in limits if len(each.ids) - 1 <= limit), {})[index] = each
    return groups
