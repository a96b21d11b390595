"""What a model class talks to: something that turns requests into jobs."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import fields

from nbkit.backends.base import Backend, Capabilities, Report, Request
from nbkit.core.config import TEMPLATE_OPTIONS, GenerationConfig, SamplerConfig, changed_options
from nbkit.core.errors import EngineError, InputError, NbkitError, detached
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Prompt, media_in
from nbkit.core.parts import text_of
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob, ScoringJob
from nbkit.decoding.prompts import PromptEncoder
from nbkit.decoding.transcript import Step

_FACTS = [field.name for field in fields(Report) if field.name not in ("note", "stop_reason", "end_token")]
_CLOSING_WAIT_S = 2.0


class Runner(ABC):
    info: ModelInfo
    recommended: SamplerConfig | None = None

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abstractmethod
    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        """See `Backend.settle`."""

    @abstractmethod
    def start_generating(self, prompt: Prompt, config: GenerationConfig) -> GenerationJob:
        """Return at once, with a job that fills in."""

    @abstractmethod
    def start_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool) -> ScoringJob: ...

    @abstractmethod
    def tokenize(self, text: str) -> list[int]: ...

    @abstractmethod
    def detokenize(self, ids: Sequence[int]) -> str: ...

    @property
    @abstractmethod
    def encoder(self) -> PromptEncoder | None:
        """Where prompts are prepared here, and not by the backend."""

    def server_stats(self) -> dict[str, float]:
        raise InputError("This model runs in this process, so there is no server. See a result's profile.")

    def cache_use(self) -> tuple[int | None, int | None]:
        """The tokens in the cache, and how many it holds."""
        return None, None

    @abstractmethod
    def close(self) -> None: ...


class BackendRunner(Runner):
    """Reads a `Backend`'s generators into jobs, each on a thread of its own."""

    def __init__(self, backend: Backend, load_time_s: float | None = None, *, patient: bool = False) -> None:
        """If `patient`, the backend is not closed while one of its generators is running."""
        self._patient = patient
        self.info = backend.info
        self._backend = backend
        self._load_time_s = load_time_s
        self._turns = threading.Semaphore(backend.concurrency)
        self._running: dict[GenerationJob | ScoringJob, threading.Thread] = {}
        self._lock = threading.RLock()
        self._closed = False

    @property
    def capabilities(self) -> Capabilities:
        return self._backend.capabilities

    @property
    def encoder(self) -> PromptEncoder | None:
        return encoder if isinstance(encoder := getattr(self._backend, "encoder", None), PromptEncoder) else None

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        return self._backend.settle(config, asked)

    def start_generating(self, prompt: Prompt, config: GenerationConfig) -> GenerationJob:
        if isinstance(prompt, tuple) and not self.capabilities.tokenize:
            raise self._backend.cannot("read token ids")
        job = GenerationJob(self.info, config)
        request = Request(prompt=prompt, config=config, when_done=job.when_done)
        if not isinstance(prompt, tuple):  # until the backend says what the model really saw
            job.prompt = "\n\n".join(text_of(message["content"]) for message in request.messages)
        if config.raw and not config.constraint:
            job.reply_format = job.reply_format.after(job.prompt)
        job.images, job.audio = media_in(prompt, "image"), media_in(prompt, "audio")
        self._check_detail(prompt, config)
        self._start(job, lambda: self._backend.stream(request), StopReason.EOS)
        return job

    def start_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool) -> ScoringJob:
        if not self.capabilities.score:
            raise self._backend.cannot("score a text")
        self._check_detail(prompt, config)
        framing = {name: getattr(config, name) for name in (*TEMPLATE_OPTIONS, "raw", "top_logprobs")}
        config = self.settle(config, changed_options(GenerationConfig(**framing)))
        job = ScoringJob(self.info, config.top_logprobs)
        request = Request(prompt=prompt, config=config, when_done=job.when_done)
        self._start(job, lambda: self._backend.score(request, text, echo), StopReason.COMPLETED)
        return job

    def tokenize(self, text: str) -> list[int]:
        return self._backend.tokenize(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._backend.detokenize(ids)

    def server_stats(self) -> dict[str, float]:
        return self._backend.server_stats()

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
            self._backend.close()

        if self._patient and any(thread.is_alive() for thread in running.values()):
            threading.Thread(target=close_after_them, name="nbkit-closing", daemon=True).start()
        else:
            self._backend.close()

    def _check_detail(self, prompt: Prompt | None, config: GenerationConfig) -> None:
        if config.detail != "auto" and not self.capabilities.detail and media_in(prompt, "image"):
            raise InputError(f"The {self.info.backend} backend cannot honour detail here. Leave it out.")

    def _start(
        self, job: GenerationJob | ScoringJob, events: Callable[[], Iterator[Step | Report]], usual: StopReason
    ) -> None:
        def run() -> None:
            try:
                with self._turns:
                    if not job.done:
                        job.admitted = True
                        _read(events(), job)
                job.finish(usual)
            except BaseException as error:
                doing = f"The {self.info.backend} backend failed"
                job.finish(StopReason.ERROR, detached(error, EngineError, doing, "Try again, or load the model anew."))
            finally:
                with self._lock:
                    del self._running[job]

        with self._lock:
            if self._closed:
                raise NbkitError("This model has been closed. Load it again.")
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
            elif job.count >= job.config.max_tokens:
                job.finish(StopReason.LENGTH)
            elif job.stops_at(event):
                job.end_with(event, StopReason.STOP_SEQUENCE)
            else:
                job.add(event)
            if job.done:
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
