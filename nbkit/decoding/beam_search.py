"""Beam search, as transformers does it. This is the arithmetic: `beam_sequences` gets it the logits."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.decoding.arrays import Array
from nbkit.decoding.beam_job import BeamJob, Hypothesis
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.reply import ReplyState
from nbkit.decoding.rules import Rules
from nbkit.decoding.sampler import NO_TOKEN_LEFT
from nbkit.decoding.sequences import ModelFacts

Ids: TypeAlias = tuple[int, ...]
"""A beam's tokens after the prompt, by which it is known."""


class OpenBeam(NamedTuple):
    so_far: Hypothesis
    reply: ReplyState


class Row(NamedTuple):
    """The logits after a beam. `allowed` is the logprob of all the tokens that a constraint allows there."""

    logits: Array
    likeliest: Step
    allowed: float | None
    given: bool


class Candidate(NamedTuple):
    total: float
    token: int
    beam: OpenBeam
    row: Row


class BeamSearch:
    """Once every open beam has had its logits, the likeliest of their continuations are the next beams.

    For a branch, `kept` are tokens of the answer that stand already, and `forced` come next.
    """

    def __init__(
        self, job: BeamJob, prompt: list[int], model: ModelFacts, rules: Rules, kept: list[Step], forced: list[int]
    ) -> None:
        self.job, self.prompt, self._model, self._config = job, prompt, model, job.config
        self.width = job.config.beams or 1
        # So many candidates leave enough open beams, even if each beam's likeliest tokens all end it.
        self._n_candidates = self.width * max(2, 1 + len(rules.end_ids.union(job.config.stop_ids)))
        self._room = model.n_ctx - len(prompt)
        reply = model.reply_state(job.config, prompt, rules, forced)
        for step in kept:
            reply.record(step.id or 0, given=True)
            job.keep(step)
        self.root: Ids = tuple(step.id or 0 for step in kept)
        logprob = sum(step.logprob or 0.0 for step in kept)
        total = sum(step.constrained_logprob or 0.0 for step in kept) if reply.constraint else logprob
        self.unread = {self.root: OpenBeam(Hypothesis(self.root, job.start(), logprob, total), reply)}
        """The open beams that still need their logits in this step."""
        self._candidates: list[Candidate] = []
        self._finished: list[Hypothesis] = []

    def take(self, ids: Ids, logits: Array) -> None:
        if beam := self.unread.pop(ids, None):
            self._candidates += self._continuations(beam, logits + 0)  # a copy, since the engine reuses its memory
            if not self.unread:
                self._step()

    def _continuations(self, beam: OpenBeam, logits: Array) -> list[Candidate]:
        """Penalties act on the logprobs. One beam is greedy, where they act on the logits.

        Under a constraint they are renormalised, or a longer answer would win by spreading the cost of forced tokens.
        """
        ops, (so_far, reply) = self._model.ops, beam
        likeliest = self._model.likeliest(logits, self._config.top_logprobs)
        log_total = logits.max().item() - (likeliest.logprob or 0.0)
        banned, bias = reply.banned([*self.prompt, *so_far.ids], so_far.text.counted), reply.bias()
        given = reply.next_given()
        allowed = None if bias is None else ops.log_sum_exp(reply.sampler.masked(logits, banned, bias)) - log_total
        row = Row(logits, likeliest, allowed, given is not None)
        start = so_far.total - (allowed or 0.0)
        if given is not None:
            return [Candidate(start + logits[given].item() - log_total, given, beam, row)]
        before = log_total if self.width > 1 else 0.0
        ranked = reply.sampler.ranked(logits - before, self._n_candidates, banned, bias)
        usable = self._usable([token for _, token in ranked], reply)
        totals = {token: start + value - (log_total - before) for value, token in ranked}
        return [Candidate(totals[token], token, beam, row) for token in usable]

    def _usable(self, tokens: list[int], reply: ReplyState) -> list[int]:
        """Under a constraint, no token may run from the thought into the answer, and one end token is enough."""
        if thought := reply.thought:
            return [token for token in tokens if not thought.instead_of(self._model.vocabulary.piece(token))]
        spare_ends = [token for token in tokens if token in reply.end_ids][1:] if reply.constraint else []
        return [token for token in tokens if token not in spare_ends]

    def _step(self) -> None:
        ranked = sorted(self._candidates, key=lambda each: -each.total)[: self._n_candidates]
        self._candidates, now = [], self.job.elapsed()
        beams: list[OpenBeam] = []
        for place, candidate in enumerate(ranked):
            if not (beam := self._extended(candidate, now)).so_far.stop_reason:
                beams.append(beam)
            elif place < self.width:
                self._finished.append(beam.so_far)
            if len(beams) == self.width:
                break
        self._finished = self.job.best_of(self._finished)
        if beams and self._goes_on(beams[0].so_far):
            self.unread = {beam.so_far.ids: beam for beam in beams}
            self.job.note_step([beam.so_far for beam in beams], self._finished)
        elif self._finished:
            self.job.note_step([], self._finished)
            self.job.finish(self._finished[0].stop_reason or StopReason.EOS)
        else:
            raise InputError(NO_TOKEN_LEFT)

    def _goes_on(self, best: Hypothesis) -> bool:
        """Whether the best open beam may yet beat a finished one."""
        early, penalty = self._config.early_stopping, self._config.length_penalty
        if len(self._finished) < self.width:
            return True
        if early is True or self.width == 1:
            return False
        length = min(self._config.max_tokens, self._room) if early == "never" and penalty > 0 else len(best.ids)
        return best.total / math.pow(length, penalty) > self._finished[-1].score

    def _extended(self, candidate: Candidate, now: float) -> OpenBeam:
        total, token, (before, earlier), row = candidate
        step, text, reply = self._measured(candidate), before.text.fork(), earlier.fork()
        reply.record(token, given=row.given)
        at_limit = text.reaches(step, self._config.max_tokens)
        last, reason, end_token = at_limit or len(before.ids) + 1 >= self._room, None, None
        if token in earlier.end_ids or text.stops_at(step, self._config.stop_ids):
            reason = StopReason.EOS if token in earlier.end_ids else StopReason.STOP_SEQUENCE
            end_token = step.token(step.piece.decode(errors="replace"), text.length, now)
        elif text.add(step, now, last=last):
            reason = StopReason.STOP_SEQUENCE
        elif last and earlier.constraint and reply.constraint and reply.constraint.finished():
            reason = StopReason.EOS
        elif last:
            reason = StopReason.LENGTH if at_limit else StopReason.CONTEXT
        ids, logprob = (*before.ids, token), before.logprob + (step.logprob or 0.0)
        score = total / math.pow(len(ids), self._config.length_penalty)
        return OpenBeam(Hypothesis(ids, text, logprob, total, score, reason, end_token), reply)

    def _measured(self, candidate: Candidate) -> Step:
        _, token, (_, reply), (logits, likeliest, allowed, given) = candidate
        (step,) = self._model.measure_beside(logits, likeliest, [token])
        if allowed is not None and step.logprob is not None:
            step = replace(step, constrained_logprob=min(0.0, step.logprob - allowed))
        return replace(step, forced=True) if given else reply.marked(step)
