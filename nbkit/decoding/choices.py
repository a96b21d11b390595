"""Answering with one of a list of choices: score each whole, then pick among them."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.messages import Prompt, is_continued, text_of
from nbkit.core.thinking import ReplyFormat
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array, NumpyOps
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.likelihoods import Continuation, prefix_tree
from nbkit.decoding.packing import Pass, in_one_pass
from nbkit.decoding.prompts import PromptEncoder
from nbkit.decoding.sampler import Sampler
from nbkit.decoding.scoring import shared_length
from nbkit.decoding.sequences import GenerationSequence, Queue, TokenSequence


def are_continuations(prompt: Prompt, config: GenerationConfig, encoder: PromptEncoder, known: ReplyFormat) -> bool:
    """Whether the choices carry on a text, which may go on after them, and are not each a whole answer."""
    if config.raw or isinstance(prompt, tuple) or not encoder.has_template:
        return True
    said = text_of(prompt[-1]["content"]) if isinstance(prompt, list) and is_continued(prompt) else ""
    answer = known.split(said).answer
    return known.begins != "thought" and answer is not None and bool(said[answer].strip())


def spaced(choices: Collection[str], space: str) -> list[str]:
    """Each with the template's space before it, unless it has its own or is also given with one."""
    given = set(choices)
    return [each if each[:1].isspace() or space + each in given else space + each for each in choices]


def is_as_given(steps: Sequence[Step], config: GenerationConfig) -> bool:
    """Whether these tokens spell a choice to which no space was added."""
    return b"".join(step.piece for step in steps).decode(errors="replace") in (config.choices or ())


def encoded_choices(
    config: GenerationConfig, encoder: PromptEncoder, prompt_tokens: int, n_ctx: int, space: str = ""
) -> list[list[int]]:
    found = []
    for number, text in enumerate(spaced(config.choices or (), space), 1):
        try:
            ids = encoder.data_ids(text)
        except InputError as error:
            raise InputError(f"Choice {number} cannot be used. {error}") from None
        if not ids:
            raise InputError(f"This tokenizer has no tokens for choice {number}. Use other text.")
        if prompt_tokens + len(ids) > n_ctx:
            raise InputError(
                f"Choice {number} has {len(ids):,} tokens and the prompt {prompt_tokens:,}, but the context holds "
                f"{n_ctx:,}. Shorten them, or load the model with a larger n_ctx."
            )
        found.append(ids)
    return found


class ChoiceScores:
    """The scored choices. `endings` has the end tokens after each; continuations have none."""

    def __init__(self, config: GenerationConfig, steps: list[list[Step]], endings: list[list[Step]]) -> None:
        self._config, self._steps, self._endings = config, steps, endings
        self._ids = [tuple(step.id for step in each) for each in steps]
        totals = np.array([sum(_logprobs(each)) for each in steps], dtype=np.float64)
        if any(endings):
            self._totals = totals + [np.logaddexp.reduce(_logprobs(each)) for each in endings]
        else:
            self._totals = self._without_longer(totals)
        if self._totals.max() == -math.inf:
            raise InputError("The model finds every one of the choices impossible. Offer others.")
        shares = np.exp(self._totals - np.logaddexp.reduce(self._totals))
        self.probs = dict(zip(config.choices or (), shares.tolist(), strict=True))

    def pick(self, allowed: Sequence[bool] | bool = True) -> tuple[list[Step], Step | None]:
        """One choice's tokens, and its end token."""
        sampler = Sampler(self._config, NumpyOps(), ())
        picked = int(sampler.pick(np.where(allowed, np.maximum(self._totals, -1e30), -math.inf)))
        return list(self._marked(picked)), max(self._endings[picked], key=lambda step: step.logprob or 0, default=None)

    def _marked(self, picked: int) -> Iterator[Step]:
        """A token counts as forced where all the choices that are still possible have it."""
        rivals = self._ids
        for at, step in enumerate(self._steps[picked]):
            agreeing = [ids for ids in rivals if ids[at : at + 1] == (step.id,)]
            yield replace(step, forced=len(agreeing) == len(rivals))
            rivals = agreeing

    def _without_longer(self, totals: Array) -> Array:
        """A choice that is a prefix of another includes that one's probability, which is taken out here."""
        taken, begun = np.zeros(len(totals)), list[int]()
        for index in sorted(range(len(totals)), key=self._ids.__getitem__):
            while begun and self._ids[index][: len(self._ids[begun[-1]])] != self._ids[begun[-1]]:
                begun.pop()
            if begun and totals[index] > -math.inf:
                taken[begun[-1]] += math.exp(totals[index] - totals[begun[-1]])
            begun.append(index)
        return totals + [math.log1p(-share) if share < 1 else -math.inf for share in taken]


class ChoiceSequence(GenerationSequence):
    """The prompt, and any thought, are read once. The choices are a tree whose root is the last token of those.

    An engine that `FeedsTrees` reads many choices in a pass, with the root. Any that are left are fed one by one, and
    after each the sequence goes back to the root. A choice that is a whole answer is scored with the end token. A
    branch picks only among those that are `allowed`.
    """

    def __init__(self, *generation: Any, choices: list[list[int]], allowed: list[bool], continuations: bool) -> None:
        super().__init__(*generation)
        self._choices = choices
        self._allowed = allowed
        self._ends = [] if continuations else sorted(self._rules.end_ids)
        self.job.paced, self.drafter = self._reply.thought is not None, None
        self._steps: list[list[Step]] = [[] for _ in choices]
        self._endings: list[list[Step]] = [[] for _ in choices]
        self._to_read = [ids if self._ends else ids[:-1] for ids in choices]
        self._unread = deque(sorted((n for n, ids in enumerate(self._to_read) if ids), key=self._to_read.__getitem__))
        self._root: int | None = None  # its position, once choices are fed one by one
        self._packs = True

    def next_tree(self, size: int, reach: int, most_paths: Callable[[int], int]) -> Pass | None:
        """The next choices that fit in `size` tokens, the root included, and keep the sequence within `reach`."""
        if self._reply.thought or not self._packs or self._overflows():
            return None
        longest = min(size - 1, reach - len(self.ids))
        chosen, used, last = list[int](), 1, list[int]()
        for index in self._unread:
            if len(ids := self._to_read[index]) <= longest:
                if used + (more := len(ids) - shared_length(last, ids)) > size:
                    break
                chosen.append(index)
                used, last = used + more, ids
        if not (chosen and (chosen := chosen[: most_paths(used)])):
            return None
        paths = {index: Continuation([self.ids[-1], *self._to_read[index], 0], 1) for index in chosen}
        return in_one_pass(prefix_tree(paths))

    def take_tree(self, tree: Pass, rows: Sequence[Array] | None) -> None:
        if rows is None:
            self._packs = False
            return
        if self.job.prompt_time_s is None:
            self.job.prompt_time_s, self.job.prefilled = self._prefill_s, len(self.ids)
        through: defaultdict[int, list[int]] = defaultdict(list)
        for (row, _), branch in zip(tree.targets, tree.scored, strict=True):
            through[row].append(branch.index)
        for row, indices in through.items():
            self._score(rows[row], tree.positions[row], indices)
        read = set(through[0])
        self._unread = deque(index for index in self._unread if index not in read)
        if not self._unread:
            self._answer()

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        if self._reply.thought:
            super().take(logits, position, queue)
            if not self._reply.thought:  # the root is not decoded, so that it may come with a tree
                self.n_prefill, self.first_row = len(self.ids), len(self.ids) - 1
            return
        if self._root is None:
            if self._overflows():
                self.job.finish(StopReason.CONTEXT)
                return
            self._root, self._packs = position, False
            self._score(logits, 0, [])
        else:
            self._score(logits, position - self._root, [self._unread[0]])
            if position + 1 < len(self.ids):
                return
            self._unread.popleft()
        if self._unread:
            self.replace_from(self._root + 1, self._to_read[self._unread[0]])
        else:
            self._answer()

    def answer_from(self, leader: TokenSequence) -> None:
        """Without a thought, every sample has the same scores."""
        if isinstance(leader, ChoiceSequence) and leader.job.choice_probs and not self._reply.thought:
            self.job.cached_tokens, self.job.prompt_time_s = len(self.ids), 0.0
            self._steps, self._endings = leader.scored()
            self._answer()

    def scored(self) -> tuple[list[list[Step]], list[list[Step]]]:
        return self._steps, self._endings

    def _overflows(self) -> bool:
        return len(self.ids) + max(map(len, self._choices)) > self._n_ctx

    def _score(self, logits: Array, depth: int, indices: Sequence[int]) -> None:
        """Use the logits after `depth` tokens of these choices. The root's are used once, and for all choices."""
        if depth == 0:
            indices = [] if self._steps[0] else range(len(self._choices))
        wanted: list[tuple[list[Step], int]] = []
        for index in indices:
            if depth < len(choice := self._choices[index]):
                wanted.append((self._steps[index], choice[depth]))
            else:
                wanted += [(self._endings[index], end) for end in self._ends]
        if tokens := list({token for _, token in wanted}):
            likeliest = self._model.likeliest(logits, self.job.config.top_logprobs)
            found = dict(zip(tokens, self._model.measure_beside(logits, likeliest, tokens), strict=True))
            for steps, token in wanted:
                steps.append(found[token])

    def _answer(self) -> None:
        job, scores = self.job, ChoiceScores(self.job.config, self._steps, self._endings)
        job.choice_probs = scores.probs
        steps, end = scores.pick(self._allowed)
        if is_as_given(steps, job.config):
            job.space = ""
        for at, step in enumerate(steps):
            job.add(step, StopReason.LENGTH if job.is_last(step) and at + 1 < len(steps) else None)
        if end:
            job.end_with(end, StopReason.EOS)
        job.finish(StopReason.EOS)


def _logprobs(steps: list[Step]) -> list[float]:
    return [step.logprob or 0.0 for step in steps]
