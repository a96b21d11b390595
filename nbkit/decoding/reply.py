"""Where one reply stands under its rules: which tokens may come next, and which must."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.decoding.arrays import Array
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.rules import Rules
from nbkit.decoding.sampler import NO_TOKEN_LEFT, Sampler


class ReplyState:
    """`forced` are tokens that come next, whatever the model says. A constraint waits for the end of the thought."""

    def __init__(
        self, config: GenerationConfig, vocabulary: Vocabulary, sampler: Sampler, rules: Rules, forced: Sequence[int]
    ) -> None:
        self._config, self._vocabulary, self._rules = config, vocabulary, rules
        self.sampler = sampler
        self.forced = deque(forced)
        self.thought = rules.thought
        """While it is open."""
        self.constraint = None if self.thought else rules.constraint
        self.end_ids = vocabulary.end_ids if self.thought else rules.end_ids

    def fork(self) -> ReplyState:
        """Another that goes on from here, and leaves this one as it is."""
        thought, constraint = self.thought and self.thought.fork(), self._rules.constraint
        rules = replace(self._rules, thought=thought, constraint=constraint and constraint.fork())
        return ReplyState(self._config, self._vocabulary, self.sampler.fork(), rules, self.forced)

    def next_given(self) -> int | None:
        """Take the next token of a branch, or of the template's text after a thought."""
        if self.forced:
            return self.forced.popleft()
        return self.thought.forced_token() if self.thought else None

    def banned(self, ids: Sequence[int], generated: int) -> Collection[int]:
        banned = self._rules.suppression.after(ids, generated)
        return banned if generated >= self._config.min_tokens else banned.union(self._config.stop_ids, self.end_ids)

    def bias(self) -> Array | None:
        return self.constraint.bias() if self.constraint else None

    def marked(self, step: Step) -> Step:
        """A picked token counts as forced if the constraint allowed no other text."""
        forced = self.constraint and step.constrained_logprob is not None and self.constraint.forces(step.id or 0)
        return replace(step, forced=True) if forced else step

    def record(self, token: int, *, given: bool) -> None:
        self.sampler.record(token)
        if thought := self.thought:
            before_answer = thought.take(self._vocabulary.piece(token))
            if thought.over:
                self.thought, self.constraint, self.end_ids = None, self._rules.constraint, self._rules.end_ids
            if before_answer:
                return
        if self.constraint and not self.constraint.advance(token):
            if not given:
                raise InputError(NO_TOKEN_LEFT)
            text = self._vocabulary.piece(token).decode(errors="backslashreplace")
            raise InputError(f"The {self._config.constraint} does not allow {text!r} there. Branch on something else.")
