"""Scoring stretches of token ids, on whichever runners can: in-process engines, and servers that tokenize."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from nbkit.backends.base import Request
from nbkit.backends.local import EngineRunner
from nbkit.backends.runner import BackendRunner, Runner
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import ScoringJob
from nbkit.decoding.prompts import PromptEncoder, ScoringPlan
from nbkit.decoding.sequences import Scoring

if TYPE_CHECKING:
    from nbkit.backends.servers.tokenizing import TokenizingServer

_NO_ALTERNATIVES = GenerationConfig(top_logprobs=0)


class EngineScorer:
    def __init__(self, runner: EngineRunner) -> None:
        self._runner = runner
        self.encoder = _unbounded(runner._encoder)
        self.longest: int = min(runner._n_ctx, runner._max_prompt)

    def start(self, ids: list[int], first: int) -> ScoringJob:
        """Score `ids[first:]`, where `first` is 1 or more. The tokens have numbers, but no text."""
        runner, job = self._runner, ScoringJob(self._runner.info, top_logprobs=0)
        runner._submit(Scoring(job, _plan(ids, first), runner._ops, runner._vocabulary), None)
        return job


class ServerScorer:
    def __init__(self, runner: BackendRunner, server: TokenizingServer) -> None:
        self._runner, self._server = runner, server
        self.encoder = _unbounded(server.encoder)
        self.longest = (runner.info.n_ctx or 0) - 1  # a server scores only while generating a token

    def start(self, ids: list[int], first: int) -> ScoringJob:
        job = ScoringJob(self._runner.info, top_logprobs=0)
        job.prompt_tokens = len(ids)
        request = Request(prompt=None, config=_NO_ALTERNATIVES, when_done=job.when_done)
        self._runner._start(job, lambda: self._server._score(_plan(ids, first), request), StopReason.COMPLETED)
        return job


def scorer_for(runner: Runner) -> EngineScorer | ServerScorer:
    if isinstance(runner, EngineRunner):
        return EngineScorer(runner)
    from nbkit.backends.servers.tokenizing import TokenizingServer  # httpx is slow to import

    if isinstance(runner, BackendRunner) and isinstance(runner._backend, TokenizingServer):
        return ServerScorer(runner, runner._backend)
    raise InputError(
        f"The {runner.info.backend} backend cannot score token ids here, which perplexity needs. "
        "Use an in-process backend, vLLM or llama-server."
    )


def _plan(ids: list[int], first: int) -> ScoringPlan:
    return ScoringPlan(ids, first, [b""] * (len(ids) - first))


def _unbounded(encoder: PromptEncoder) -> PromptEncoder:
    """The same encoder, for texts longer than the context."""
    encoder = copy.copy(encoder)
    encoder._n_ctx = 2**31
    return encoder
