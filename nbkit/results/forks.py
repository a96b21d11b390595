"""Several answers to one prompt as a tree, which forks where their tokens first differ."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from nbkit.core.tokens import Token
from nbkit.results.generation import Generation, thought_length


@dataclass(eq=False)
class Branch:
    """The tokens that some answers have in common from `start` on. With none, those answers end there."""

    members: list[int]
    start: int
    parent: Branch | None = None
    probability: float | None = None
    """Of its first token, or of the end token."""
    tokens: list[Token] = field(default_factory=list)
    children: list[Branch] = field(default_factory=list)
    """The largest first."""

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    def walk(self) -> Iterator[Branch]:
        """Itself and all below it, depth first."""
        stack = [self]
        while stack:
            yield (branch := stack.pop())
            stack += reversed(branch.children)


def fork_tree(answers: Sequence[Generation]) -> Branch:
    """Thoughts are left out, and so are replies with no answer. Members are positions in `answers`."""
    paths = {
        at: answer.tokens[0 if answer.thinking is None else thought_length(answer) :]
        for at, answer in enumerate(answers)
        if answer.answered and (answer.tokens or answer.end_token)
    }

    def split(members: list[int], position: int) -> list[list[int]]:
        by_token: dict[object, list[int]] = {}
        for member in members:
            token = paths[member][position] if position < len(paths[member]) else None
            by_token.setdefault((token.id, token.text) if token else answers[member].stop_reason, []).append(member)
        return sorted(by_token.values(), key=len, reverse=True)

    root = Branch(list(paths), 0)
    for branch in root.walk() if paths else ():
        path, position = paths[branch.members[0]], branch.start
        while len(ways := split(branch.members, position)) == 1 and position < len(path):
            position += 1
        branch.tokens = path[branch.start : position]
        if len(ways) > 1:
            for way in ways:
                firsts = [next(iter(paths[at][position : position + 1]), answers[at].end_token) for at in way]
                branch.children.append(Branch(way, position, branch, _probability(firsts)))
    return root


def _probability(tokens: Sequence[Token | None]) -> float | None:
    """A mean, since each sample may have had another thought before it."""
    logprobs = [
        token.logprob if token.constrained_logprob is None else token.constrained_logprob for token in tokens if token
    ]
    known = [math.exp(logprob) for logprob in logprobs if logprob is not None]
    return fmean(known) if known else None
