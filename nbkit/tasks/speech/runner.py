"""Running a speech engine's jobs on its own thread."""

from __future__ import annotations

import time
from collections.abc import Callable

from nbkit.core.audio import Audio
from nbkit.core.peak_memory import PeakMemory
from nbkit.core.tokens import StopReason
from nbkit.engines.speech import SpeechEngine, SpeechRequest
from nbkit.processes.owner import Owner
from nbkit.tasks.speech.job import SpeechJob, SpeechOptions


class SpeechRunner:
    def __init__(self, load: Callable[[], SpeechEngine]) -> None:
        started = time.perf_counter()
        self._owner = Owner(load)
        assert self._owner.owned is not None
        self.info, self._language_code = self._owner.owned.info, self._owner.owned.language_code
        self._load_time_s: float | None = time.perf_counter() - started

    def start(self, audio: Audio, options: SpeechOptions) -> SpeechJob:
        """Return at once, with a job that fills in."""
        language = self._language_code(options.language, options.translate)
        request = SpeechRequest(audio, language, options.translate, options.top_logprobs, options.timestamps)
        job = SpeechJob(self.info, audio, options)
        job.load_time_s, self._load_time_s = self._load_time_s, None
        self._owner.submit(job, lambda engine: _transcribe(engine, request, job))
        return job

    def close(self) -> None:
        self._owner.close()


def _transcribe(engine: SpeechEngine, request: SpeechRequest, job: SpeechJob) -> None:
    if job.done:
        return
    job.admitted = True
    with PeakMemory(engine.memory_bytes) as peak:
        job.when_done(lambda: setattr(job, "peak_memory_bytes", peak.bytes))
        end = engine.transcribe(request, job)
    if end is None:
        job.finish(StopReason.CONTEXT)
    else:
        job.end_with(end, StopReason.EOS)
