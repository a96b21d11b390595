"""Each option's share in an answer's enums and booleans, from as few more passes of the model as settle it.

The options' tokens form a tree. What is not scored yet cannot have more than its branch has left, so the heaviest open
branch is scored next, until the open ones no longer matter.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from nbkit.core.json_reader import JsonValue
from nbkit.core.schemas.enums import spelt
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob
from nbkit.decoding.prompts import PromptEncoder
from nbkit.decoding.scoring import shared_length
from nbkit.results.fields import MAX_OPTIONS, MAX_PASSES, TOLERANCE, AnswerFields, Shares, ranked, token_at

Path: TypeAlias = tuple[int, ...]
Row: TypeAlias = Mapping[int, float]
"""The raw logprobs of some of the tokens at one position."""

_RELATIVE = 0.05  # how far off a small share may be
_KEPT_OPTIONS = 20
_FOLLOWING_CHARS = 8


class OptionTree:
    """One field's options, as paths of tokens after the answer's ids `before`."""

    def __init__(self, before: list[int], paths: dict[str, Path], own: str) -> None:
        shared = min(shared_length(paths[own][:-1], path[:-1]) for path in paths.values())
        self.before, self._own = [*before, *paths[own][:shared]], own
        self._paths = {text: path[shared:] for text, path in paths.items()}
        self._forks: defaultdict[Path, set[int]] = defaultdict(set)
        for path in self._paths.values():
            for depth, token in enumerate(path):
                self._forks[path[:depth]].add(token)
        self._rows: defaultdict[Path, dict[int, float]] = defaultdict(dict)

    def wanted(self, node: Path) -> Collection[int]:
        """The tokens that some option has after these."""
        return self._forks.get(node, ())

    def record(self, node: Path, row: Row) -> None:
        self._rows[node].update(row)

    def next_to_score(self) -> tuple[Path, int] | None:
        """An option, and how many of its tokens are known; or `None` once the shares are settled."""
        whole, branches, unscored = self._weigh()
        if self._own in unscored:
            return self._paths[self._own], len(unscored[self._own])
        if not branches:
            return None
        heaviest, rest, known = max(branches, key=branches.__getitem__), sum(branches.values()), sum(whole.values())
        slack = TOLERANCE * (known + rest)
        if rest <= _RELATIVE * known and branches[heaviest] <= slack and max(whole.values()) * rest <= slack * known:
            return None
        return next(self._paths[text] for text, node in unscored.items() if node == heaviest), len(heaviest)

    def shares(self) -> Shares:
        """The open branches count as all that they can be, so that no share is too high."""
        whole, branches, unscored = self._weigh()
        if not (total := sum(whole.values()) + sum(branches.values())):
            return {}
        shares = ranked({**{text: weight / total for text, weight in whole.items()}, **dict.fromkeys(unscored)})
        return {text: each for at, (text, each) in enumerate(shares.items()) if at < _KEPT_OPTIONS or text == self._own}

    def _weigh(self) -> tuple[dict[str, float], dict[Path, float], dict[str, Path]]:
        """The scored options' weights, the most that each open branch can weigh, and the other options' branches."""
        whole, branches, unscored = {}, {}, {}
        for text, path in self._paths.items():
            weight = 1.0
            for depth, token in enumerate(path):
                if token not in (row := self._rows[node := path[:depth]]):
                    unscored[text] = node
                    if node not in branches:
                        branches[node] = weight * max(0.0, 1 - sum(map(math.exp, row.values())))
                    break
                weight *= math.exp(row[token])
            else:
                whole[text] = weight
        return whole, branches, unscored


class Probe(NamedTuple):
    """One pass: read the answer's ids `tree.before` and then `path`. Its first `known` tokens need no score."""

    tree: OptionTree
    path: Path
    known: int


class OptionScorer:
    """Fills in the `option_shares` of a job that has its last token. `rows` are by the index of the answer's token."""

    def __init__(self, job: GenerationJob, encoder: PromptEncoder, rows: Mapping[int, Row]) -> None:
        self._job, self._encoder, self._rows = job, encoder, rows
        self._tokens = list(job.tokens)
        self._answer = job.reply_format.split("".join(token.text for token in self._tokens)).answer or slice(0, 0)
        self.passes_left = MAX_PASSES + len(self._tokens)
        self._encode = cache(encoder.data_ids)

    def probes(self, room: int) -> Iterator[Probe]:
        """The last field comes first, so that the KV cache only ever loses what no other field needs.

        Each probe's rows must be recorded before the next is taken. None reads over `room` of the answer's ids.
        """
        job, trees = self._job, {}
        fields = AnswerFields(self._tokens, self._answer, job.config.schema or {}, {}, job.ending != StopReason.EOS)
        for value, options in fields.enums.items():
            if len(options) > MAX_OPTIONS:
                job.set_shares(value.start, {})
            elif len(options) > 1 and value.start not in job.option_shares:
                tree = self._tree(fields.text, value, options)
                if tree and tree.next_to_score():
                    trees[value.start] = tree
                elif tree:
                    job.set_shares(value.start, tree.shares())
        for start, tree in sorted(trees.items(), reverse=True):
            least = max(0, self.passes_left - MAX_PASSES)
            while (
                (step := tree.next_to_score()) and self.passes_left > least and len(tree.before) + len(step[0]) <= room
            ):
                self.passes_left -= 1
                yield Probe(tree, *step)
            job.set_shares(start, {} if step else tree.shares())

    def _tree(self, text: str, value: JsonValue, options: list[str]) -> OptionTree | None:
        """Each option is put in the value's place, and tokenized with the text around it."""
        tokens, first = self._tokens, self._anchor(text, value)
        lead = text[tokens[first].offset : value.start]
        if self._job.space and not tokens[first].offset:
            first, lead = 0, self._job.space + lead
        following = text[value.end : min(value.end + _FOLLOWING_CHARS, self._answer.stop)]
        own = spelt(value.value)
        texts = {option: text[value.start : value.end] if option == own else option for option in options}
        ordered = sorted(texts.values())
        # 1 begins 10, and "a" may share a token with its comma where null does not. Then all are scored with it.
        more = any(longer.startswith(shorter) for shorter, longer in pairwise(ordered)) or any(
            self._path(lead + written, following, False) == self._path(lead + written, following, True)
            for written in ordered
        )
        paths = {option: self._path(lead + written, following, more) for option, written in texts.items()}
        before = self._ids(first)
        if not all(paths.values()):
            return None
        tree, ids = OptionTree(before, paths, own), [token.id for token in tokens]
        start = len(tree.before)
        if ids[:start] == tree.before:
            for index in range(start, min(len(tokens) + 1, first + len(paths[own]))):
                tree.record(tuple(token or 0 for token in ids[start:index]), self._rows.get(index, {}))
        return tree

    def _anchor(self, text: str, value: JsonValue) -> int:
        """The index of the token that has the punctuation before a value, which may share a token with it."""
        return token_at(self._tokens, max(len(text[: value.start].rstrip()) - 1, self._answer.start))

    def _ids(self, count: int) -> list[int]:
        """Those of the answer's first tokens. A server may not have said them all."""
        tokens = self._tokens[:count]
        ids = [token.id for token in tokens if token.id is not None]
        return ids if len(ids) == count else self._encoder.continuation("".join(token.text for token in tokens))

    def _path(self, text: str, following: str, more: bool) -> Path:
        """The tokens that hold `text`, and with `more` at least a byte after it."""
        ids, needed = self._encode(text + following), len(text.encode(errors="replace")) + more
        for count, token in enumerate(ids, 1):
            if (needed := needed - len(self._encoder.vocabulary.piece(token))) <= 0:
                return tuple(ids[:count])
        if not more:
            return tuple(ids)
        end = self._job.end_token.id if self._job.end_token else None
        return () if end is None else (*ids, end)
