"""Running the harness's log-likelihood requests, on an engine or on a server."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from nbkit.core import progress
from nbkit.core.errors import EngineError
from nbkit.decoding.jobs import ScoringJob
from nbkit.decoding.likelihoods import Continuation, Likelihood, LikelihoodJob
from nbkit.engines.engine_runner import EngineRunner
from nbkit.engines.runner import BackendRunner, Runner
from nbkit.models.window import job_window, require_completed

Keep = Callable[[int, Likelihood], None]


def score(runner: Runner, continuations: Sequence[Continuation], keep: Keep) -> None:
    """`keep` gets each index and its likelihood as soon as that is known, so an interrupt loses none."""
    if isinstance(runner, EngineRunner):
        _on_engine(runner, continuations, keep)
    else:
        _on_server(cast(BackendRunner, runner), continuations, keep)


def _on_engine(runner: EngineRunner, continuations: Sequence[Continuation], keep: Keep) -> None:
    planned = runner.plan_likelihoods(continuations)
    total = sum(job.to_read for job, _ in planned)

    def collect() -> None:
        for job, _ in planned:
            for index, likelihood in job.take():
                keep(index, likelihood)

    def tick() -> None:
        collect()
        label = f"Scoring ({sum(job.finished for job, _ in planned):,} of {len(continuations):,} done)"
        progress.report(progress.Progress(label, sum(job.read for job, _ in planned), total, "tokens"))

    def ended(job: LikelihoodJob) -> None:
        collect()
        require_completed(job)

    with job_window(1, tick) as jobs:
        for job, start in jobs.paced(planned):
            start()
            jobs.add(job, ended)


def _on_server(runner: BackendRunner, continuations: Sequence[Continuation], keep: Keep) -> None:
    """In sorted order, so that the server's own cache finds what they share."""
    done, total = 0, len(continuations)

    def ended(index: int, job: ScoringJob) -> None:
        nonlocal done
        require_completed(job)
        logprobs = [token.logprob for token in job.tokens if token.logprob is not None]
        if len(logprobs) < len(continuations[index].ids) - continuations[index].first:
            raise EngineError("The server gave no logprob for a token. Run this task on an in-process engine.")
        keep(index, Likelihood(sum(logprobs), all(token.rank == 1 for token in job.tokens)))
        done += 1

    def tick() -> None:
        progress.report(progress.Progress(f"Scoring ({done:,} of {total:,} done)", done, total))

    with job_window(runner.backend.concurrency, tick) as jobs:
        for index in jobs.paced(sorted(range(total), key=continuations.__getitem__)):
            jobs.add(runner.start_scoring_ids(*continuations[index]), partial(ended, index))
