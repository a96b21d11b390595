"""Drawing several answers to one prompt."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nbkit.core import interrupts, progress
from nbkit.core.config import GenerationConfig, SamplerConfig, changed_options
from nbkit.core.messages import Prompt
from nbkit.core.options import build
from nbkit.core.progress import Progress
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob
from nbkit.engines.engine_runner import EngineRunner
from nbkit.models.client import LLMClient
from nbkit.models.partial import keeping
from nbkit.models.seeding import checked_count, for_sampling, greedy_note, sample_seeds
from nbkit.models.window import job_window
from nbkit.results.generation import Generation
from nbkit.results.profile import ProfilingData
from nbkit.results.samples import Key, Samples, check_key, default_vote
from nbkit.views.live import passing_progress

_QUIET_S = 0.5  # a run shorter than this shows no progress


def sample(
    client: LLMClient, prompt: object, images: Any, n: int, key: Key | None, base: SamplerConfig | None, options: Any
) -> Samples:
    n, config = checked_count("n", n), build(GenerationConfig, base, options)
    check_key(key)
    asked = {*options, *(changed_options(base) if base else ())}
    settled = client.settle(for_sampling(config, asked), asked)
    return draw_samples(client, client.check_prompt(prompt, images), settled, n, key)


def draw_samples(
    client: LLMClient,
    prompt: Prompt,
    config: GenerationConfig,
    n: int,
    key: Key | None = None,
    keep: Callable[[Samples], object] = lambda _: None,
) -> Samples:
    """All arguments have been checked. However it ends, what there is goes to `last_samples`, and to `keep`."""
    seeds, started = sample_seeds(config.seed, n), time.perf_counter()
    jobs: list[GenerationJob] = []

    def build(reason: StopReason) -> Samples | None:
        begun = [job for job in jobs if job.tokens or job.stop_reason is not StopReason.USER]
        if reason is StopReason.ERROR and not any(job.tokens for job in begun):
            return None
        answers = tuple(map(_answer, begun))
        samples = Samples(
            generations=answers,
            n=n,
            seed=seeds[0] if "seed" in client.capabilities.options else None,
            model=client.info,
            profile=_profile(answers, reason, time.perf_counter() - started),
            notes=tuple(filter(None, [greedy_note(config)])),
            _vote=default_vote(answers),
        )
        if key and reason is not StopReason.COMPLETED:
            with suppress(Exception):  # the reason why it ended comes first
                return samples.regroup(key)
        return samples

    def store(samples: Samples) -> None:
        client.last_samples = samples
        keep(samples)

    def report() -> None:
        if time.perf_counter() - started > _QUIET_S:
            progress.report(_progress(jobs, n))

    # An engine gets them all at once, to read the prompt once. A backend has a thread for each that it gets.
    batches = [seeds] if isinstance(client.runner(), EngineRunner) else [[seed] for seed in seeds]
    with keeping(build, store, show=True) as kept:
        with passing_progress(), job_window(tick=report) as window:
            for batch in window.paced(batches):
                with interrupts.held():
                    for job in client.submit_samples(prompt, config, batch):
                        jobs.append(job)
                        window.add(job)
        if jobs[0].error and all(job.error for job in jobs):
            raise jobs[0].error
        if any(job.stop_reason is StopReason.USER for job in jobs):
            client.runner()  # which says that the model was closed
    if key:  # only now, so that a key that fails loses no sample
        client.last_samples = kept.result = kept.result.regroup(key)
    return kept.result


def _answer(job: GenerationJob) -> Generation:
    answer = job.result()
    return replace(answer, notes=(*answer.notes, str(job.error))) if job.error else answer


def _progress(jobs: Sequence[GenerationJob], n: int) -> Progress:
    tokens, done = sum(job.count for job in jobs), sum(job.done for job in jobs)
    if not (tokens or done):
        return jobs[0].progress()
    return Progress(f"Drawing {n:,} samples, {tokens:,} tokens so far", done, n)


def _profile(answers: Sequence[Generation], reason: StopReason, seconds: float) -> ProfilingData:
    def total(name: str) -> int | None:
        counts = [getattr(answer.profile, name) for answer in answers]
        return None if None in counts else sum(counts)

    return ProfilingData(
        total_time_s=seconds,
        prompt_tokens=total("prompt_tokens"),
        cached_tokens=total("cached_tokens"),
        generated_tokens=total("generated_tokens"),
        guessed_tokens=total("guessed_tokens"),
        stop_reason=reason,
    )
