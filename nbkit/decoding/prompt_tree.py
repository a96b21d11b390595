"""Prefilling many prompts that are known in advance, in packed passes, as each gets its turn to generate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbkit.decoding.context import Context
from nbkit.decoding.jobs import Job
from nbkit.decoding.likelihoods import Branch, Continuation, prefix_tree
from nbkit.decoding.packing import Pass, ReadsTrees, packed


class PromptTree:
    """Holds one pass's KV cache, from which the prompts that end in that pass are copied."""

    def __init__(self, branches: Sequence[Branch], chunk: int, cells: int) -> None:
        self._passes = packed(branches, chunk, cells)
        self._last: Pass | None = None
        self._cache: Any = None

    def load(self, number: int, engine: ReadsTrees, sequence: int, context: Context, job: Job) -> bool:
        """Fill the empty `sequence` with a branch. False if the job ended first, or if the branch is out of turn."""
        while not job.done and (self._last is None or self._last.finished <= number):
            if (following := next(self._passes, None)) is None:
                return False
            try:
                self._last, (_, self._cache) = following, engine.read_pass(following, self._cache, context)
            except Exception:
                self._passes, self._last, self._cache = iter(()), None, None
                raise
        if self._last is None or number not in self._last.paths:
            return False
        engine.copy_path(self._cache, self._last.paths[number], sequence)
        return True


class TreePrompt(tuple[int, ...]):
    """Token ids, all but the last of which are a branch of a tree."""

    tree: PromptTree
    branch: int


def in_one_tree(prompts: Sequence[tuple[int, ...]], chunk: int, cells: int) -> dict[int, tuple[int, ...]]:
    """The prompts by their index, in the order in which to submit them."""
    fitting = {index: Continuation(list(ids), len(ids)) for index, ids in enumerate(prompts) if 1 < len(ids) <= cells}
    branches, reader = prefix_tree(fitting), 0
    tree, ordered = PromptTree(branches, chunk, cells), dict[int, tuple[int, ...]]()
    for number, branch in enumerate(branches):
        reader = number if branch.start < branch.end else reader  # one that adds nothing equals the one before
        prompt = ordered[branch.index] = TreePrompt(branch.ids)
        prompt.tree, prompt.branch = tree, reader
    return ordered | dict(sorted((each for each in enumerate(prompts) if each[0] not in fitting), key=lambda e: e[1]))
