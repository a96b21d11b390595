"""What a model class talks to: something that turns requests into jobs."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import fields
from typing import Protocol, cast, runtime_checkable

from nbkit.core.calls.usual_formats import CALL_TAGS
from nbkit.core.config import SCORE_OPTIONS, GenerationConfig, SamplerConfig, changed_options
from nbkit.core.errors import EngineError, InputError, NbkitError, detached
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Prompt, media_in, text_of
from nbkit.core.schemas.enums import has_enums
from nbkit.core.thinking import ReplyFormat, format_after
from nbkit.core.tokens import StopReason
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.jobs import GenerationJob, ScoringJob
from nbkit.decoding.prompts import PromptEncoder
from nbkit.decoding.scoring import ScoringPlan, plan_ids
from nbkit.engines.backend import Backend, Capabilities, Report, Request
from nbkit.engines.server_fields import score_options
from nbkit.processes.owner import CLOSED

_FACTS = [field.name for field in fields(Report) if field.name not in ("note", "stop_reason", "end_token")]
_CLOSING_WAIT_S = 2.0


@runtime_checkable
class ScoresIds(Protocol):
    """A backend whose prompts are tokenized here, and that can score the ids."""

    encoder: PromptEncoder

    def score_ids(self, plan: ScoringPlan, request: Request) -> Iterator[Step]: ...


class Runner(Protocol):
    """Its requests have been checked by the client. Each `start_` method returns at once, with a job that fills in."""

    info: ModelInfo
    encoder: PromptEncoder | None
    """`None` if the backend prepares prompts by itself."""
    recommended: SamplerConfig | None = None

    @property
    def capabilities(self) -> Capabilities: ...

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        """See `Backend.settle`."""

    def check(self, config: GenerationConfig) -> None:
        """Raise the error that `start_generating` would give any prompt under these options."""
        return

    def start_generating(self, prompt: Prompt, config: GenerationConfig) -> GenerationJob: ...

    def start_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool) -> ScoringJob: ...

    def max_scored_tokens(self) -> int:
        """The most ids that `start_scoring_ids` takes. Ask first: it refuses a backend that cannot score ids."""

    def start_scoring_ids(self, ids: list[int], first: int, *, resumes: bool = False) -> ScoringJob:
        """Score `ids[first:]`, where `first` is 1 or more. The tokens have numbers, but no text.

        If it `resumes`, it takes all that it can from the KV cache, and may round differently from a cold run.
        """

    def tokenize(self, text: str) -> list[int]: ...

    def detokenize(self, ids: Sequence[int]) -> str: ...

    def server_stats(self) -> dict[str, float]:
        raise InputError("This model runs in this process, so there is no server. See a result's profile.")

    def cache_use(self) -> tuple[int | None, int | None]:
        """The tokens in the KV cache, and its capacity."""
        return None, None

    def close(self) -> None: ...


class BackendRunner(Runner):
    """Reads a `Backend`'s generators into jobs, each on a thread of its own."""

    def __init__(self, backend: Backend, load_time_s: float | None = None, *, patient: bool = False) -> None:
        """If `patient`, the backend is not closed while one of its generators is running."""
        self._patient = patient
        self.info = backend.info
        self.backend = backend
        self.encoder = backend.encoder if isinstance(backend, ScoresIds) else None
        self._load_time_s = load_time_s
        self._concurrency = threading.Semaphore(backend.concurrency)
        self._running: dict[GenerationJob | ScoringJob, threading.Thread] = {}
        self._lock = threading.RLock()
        self._closed = False

    @property
    def capabilities(self) -> Capabilities:
        return self.backend.capabilities

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        return self.backend.settle(config, asked)

    def start_generating(self, prompt: Prompt, config: GenerationConfig) -> GenerationJob:
        if isinstance(prompt, tuple) and not self.capabilities.tokenize:
            raise self.backend.cannot("read token ids")
        job = GenerationJob(self.info, config)
        request = Request(prompt=prompt, config=config, when_done=job.when_done)
        if not isinstance(prompt, tuple):  # until the backend says what the model really saw
            job.prompt = "\n\n".join(text_of(message["content"]) for message in request.messages)
        if config.raw and not config.constraint:
            job.reply_format = format_after(job.reply_format, job.prompt)
        if config.tools and config.tool_choice != "none":  # until the backend reports a format
            job.reply_format = ReplyFormat(calls=CALL_TAGS)
        job.images, job.audio = media_in(prompt, "image"), media_in(prompt, "audio")
        self._check_detail(prompt, config)
        job.holds_end = bool(self.encoder and config.schema and has_enums(config.schema))
        self._start(job, lambda: self.backend.stream(request))
        return job

    def start_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool) -> ScoringJob:
        if not self.capabilities.score:
            raise self.backend.cannot("score a text")
        self._check_detail(prompt, config)
        config = self.settle(config, changed_options(config).intersection(SCORE_OPTIONS) - {"detail"})
        job = ScoringJob(self.info, config.top_logprobs)
        request = Request(prompt=prompt, config=config, when_done=job.when_done)
        self._start(job, lambda: self.backend.score(request, text, echo))
        return job

    def max_scored_tokens(self) -> int:
        if not isinstance(self.backend, ScoresIds):
            raise InputError(
                f"The {self.info.backend} backend cannot score token ids here, which perplexity needs. "
                "Use an in-process backend, vLLM or llama-server."
            )
        return (self.info.n_ctx or 0) - 1  # a server scores only while generating a token

    def start_scoring_ids(self, ids: list[int], first: int, *, resumes: bool = False) -> ScoringJob:
        server, job = cast(ScoresIds, self.backend), ScoringJob(self.info, top_logprobs=0)
        job.prompt_tokens = len(ids)
        request = Request(prompt=None, config=GenerationConfig(top_logprobs=0), when_done=job.when_done)
        self._start(job, lambda: server.score_ids(plan_ids(ids, first), request))
        return job

    def tokenize(self, text: str) -> list[int]:
        return self.backend.tokenize(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.backend.detokenize(ids)

    def server_stats(self) -> dict[str, float]:
        return self.backend.server_stats()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            running = dict(self._running)
        for job in running:
            job.cancel()
        deadline = time.monotonic() + _CLOSING_WAIT_S
        for thread in running.values():
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

        def close_after_them() -> None:
            for thread in running.values():
                thread.join()
            self.backend.close()

        if self._patient and any(thread.is_alive() for thread in running.values()):
            threading.Thread(target=close_after_them, name="nbkit-closing", daemon=True).start()
        else:
            self.backend.close()

    def _check_detail(self, prompt: Prompt | None, config: GenerationConfig) -> None:
        if config.detail != "auto" and not self.capabilities.detail and media_in(prompt, "image"):
            raise InputError(f"The {self.info.backend} backend cannot honour detail here. Leave it out.")

    def _start(self, job: GenerationJob | ScoringJob, events: Callable[[], Iterator[Step | Report]]) -> None:
        def run() -> None:
            try:
                with self._concurrency:
                    if not job.done:
                        job.admitted = True
                        _read(events(), job)
                        if isinstance(job, GenerationJob) and job.holds_end:
                            score_options(job, (server := cast(ScoresIds, self.backend)).encoder, server.score_ids)
                job.finish(StopReason.COMPLETED if isinstance(job, ScoringJob) else StopReason.EOS)
            except BaseException as error:
                doing = f"The {self.info.backend} backend failed"
                job.finish(StopReason.ERROR, detached(error, EngineError, doing, "Try again, or load the model anew."))
            finally:
                with self._lock:
                    del self._running[job]

        with self._lock:
            if self._closed:
                raise NbkitError(CLOSED)
            job.load_time_s, self._load_time_s = self._load_time_s, None
            self._running[job] = threading.Thread(target=run, name="nbkit-request", daemon=True)
            self._running[job].start()


def _read(events: Iterator[Step | Report], job: GenerationJob | ScoringJob) -> None:
    try:
        for event in events:
            if job.done:
                return
            if isinstance(event, Report):
                _take_report(event, job)
            elif isinstance(job, ScoringJob):
                job.add(event)
                job.prefilled = (job.prefilled or 0) + 1
            elif job.counted >= job.config.max_tokens:
                job.finish(StopReason.LENGTH)
            elif job.stops_at(event):
                job.end_with(event, StopReason.STOP_SEQUENCE)
            else:
                job.add(event)
            if job.done or job.ending:
                return
    finally:
        getattr(events, "close", lambda: None)()


def _take_report(report: Report, job: GenerationJob | ScoringJob) -> None:
    for name in _FACTS:
        if (value := getattr(report, name)) is not None:
            setattr(job, name, value)
    if report.note:
        job.notes.append(report.note)
    if report.stop_reason and report.end_token and isinstance(job, GenerationJob):
        asked = report.end_token.id in job.config.stop_ids
        job.end_with(report.end_token, StopReason.STOP_SEQUENCE if asked else report.stop_reason)
    elif report.stop_reason:
        job.finish(report.stop_reason)
