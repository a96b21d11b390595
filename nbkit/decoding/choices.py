"""Answering with one of a list of choices: score each whole, then pick among them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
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
from nbkit.decoding.prompts import PromptEncoder
from nbkit.decoding.sampler import Sampler
from nbkit.decoding.sequences import GenerationSequence, Queue, TokenSequence


def are_continuations(prompt: Prompt, config: GenerationConfig, encoder: PromptEncoder, known: ReplyFormat) -> bool:
    """Whether the choices carry on a text, which may go on after them, and are not each a whole answer."""
    if config.raw or isinstance(prompt, tuple) or not encoder.has_template:
        return True
    said = text_of(prompt[-1]["content"]) if isinstance(prompt, list) and is_continued(prompt) else ""
    answer = known.split(said).answer
    return known.begins != "thought" and answer is not None and bool(said[answer].strip())


def encoded_choices(
    config: GenerationConfig, encoder: PromptEncoder, prompt_tokens: int, n_ctx: int
) -> list[list[int]]:
    found = []
    for number, text in enumerate(config.choices or (), 1):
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
    """The prompt, and any thought, are read once. After each choice, the sequence goes back to their end.

    A choice that is a whole answer is scored with the end token. A branch picks only among those that are `allowed`.
    """

    def __init__(self, *generation: Any, choices: list[list[int]], allowed: list[bool], continuations: bool) -> None:
        super().__init__(*generation)
        self._prompt: list[int] = []
        self._choices = choices
        self._allowed = allowed
        self._ends = [] if continuations else sorted(self._rules.end_ids)
        self.job.paced, self.drafter = self._thought is not None, None
        self._steps: list[list[Step]] = []
        self._endings: list[list[Step]] = [[] for _ in choices]
        self._index = -1

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        if self._thought:
            super().take(logits, position, queue)
            return
        self._prompt = self._prompt or list(self.ids)
        index, at = self._index, position + 1 - len(self._prompt)
        if at == 0:
            if len(self._prompt) + max(map(len, self._choices)) > self._n_ctx:
                self.job.finish(StopReason.CONTEXT)
                return
            self._steps = [[self._step(logits, choice[0])] for choice in self._choices]
        elif at < len(self._choices[index]):
            self._steps[index].append(self._step(logits, self._choices[index][at]))
        else:
            self._endings[index] = [self._step(logits, end) for end in self._ends]
        if position + 1 < len(self.ids):
            return
        for following in range(index + 1, len(self._choices)):
            if unread := self._choices[following][: None if self._ends else -1]:
                self._index = following
                self.replace_from(len(self._prompt), unread)
                return
        self._answer()

    def answer_from(self, leader: TokenSequence) -> None:
        """Without a thought, every sample has the same scores."""
        if isinstance(leader, ChoiceSequence) and leader.job.choice_probs and not self._thought:
            self.job.cached_tokens, self.job.prompt_time_s = len(self.ids), 0.0
            self._steps, self._endings = leader.scored()
            self._answer()

    def scored(self) -> tuple[list[list[Step]], list[list[Step]]]:
        return self._steps, self._endings

    def _step(self, logits: Array, token: int) -> Step:
        return self._model.measure(logits, token, self.job.config.top_logprobs)

    def _answer(self) -> None:
        job, scores = self.job, ChoiceScores(self.job.config, self._steps, self._endings)
        job.choice_probs = scores.probs
        steps, end = scores.pick(self._allowed)
        for at, step in enumerate(steps):
            cut = job.count + 1 >= job.config.max_tokens and at + 1 < len(steps)
            job.add(step, StopReason.LENGTH if cut else None)
        if end:
            job.end_with(end, StopReason.EOS)
        job.finish(StopReason.EOS)


def _logprobs(steps: list[Step]) -> list[float]:
    return [step.logprob or 0.0 for step in steps]
