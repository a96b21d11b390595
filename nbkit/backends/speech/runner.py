"""Opening a speech model, and running its jobs on its own thread."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from nbkit.backends import registry
from nbkit.backends.owner import Owner
from nbkit.backends.settings import dtype_for
from nbkit.backends.sources import Source
from nbkit.backends.speech.job import SpeechJob, SpeechOptions
from nbkit.backends.weights import read_settings
from nbkit.core.audio import Audio
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError, NbkitError
from nbkit.core.tokens import StopReason

if TYPE_CHECKING:
    from nbkit.backends.speech.whisper import Whisper

_OPTIONS = {"quant", "dtype", "device", "n_threads", "revision"}


class SpeechRunner:
    def __init__(self, source: Source, config: ModelConfig) -> None:
        _check(source, config)

        def load() -> Whisper:
            from nbkit.backends.speech.whisper import Whisper

            return Whisper(source, config)

        started = time.perf_counter()
        self._owner = Owner(load)
        self.info, self._language = self._owner.call(lambda whisper: (whisper.info, whisper.language))
        self._load_time_s: float | None = time.perf_counter() - started
        self._jobs: set[SpeechJob] = set()

    def start(self, audio: Audio, options: SpeechOptions) -> SpeechJob:
        """Return at once, with a job that fills in."""
        self._language(options)  # refused now, not in its turn
        job = SpeechJob(self.info, audio, options)
        job.load_time_s, self._load_time_s = self._load_time_s, None

        def run() -> None:
            try:
                self._owner.call(lambda whisper: whisper.transcribe(job))
            except NbkitError as error:
                job.finish(StopReason.ERROR, error)
            finally:
                self._jobs.discard(job)

        self._jobs.add(job)
        threading.Thread(target=run, name="nbkit-request", daemon=True).start()
        return job

    def close(self) -> None:
        for job in self._jobs.copy():
            job.cancel()
        self._owner.close()


def _check(source: Source, config: ModelConfig) -> None:
    if config.backend not in (None, "transformers") or source.url is not None:
        raise InputError("Transcribing runs on transformers alone. Name a hub id or a folder, and leave out backend.")
    registry.refuse_other_options("transformers speech", _OPTIONS, config)
    if source.variant or (config.quant and not dtype_for(config)):
        raise InputError(f"A speech model has no quant {source.variant or config.quant}. Use dtype instead.")
    settings = read_settings(source.folder / "config.json") if source.model is None else source.model.config.to_dict()
    if (family := settings.get("model_type")) != "whisper":
        raise LoadError(f"nbkit transcribes with Whisper, and this is a {family} model. Try openai/whisper-base.")
