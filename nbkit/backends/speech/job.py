"""A transcription in flight, and what it may be asked for."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from nbkit.core import checks
from nbkit.core.audio import Audio
from nbkit.core.config import MAX_TOP_LOGPROBS, GenerationConfig, Validated
from nbkit.core.identity import ModelInfo
from nbkit.core.progress import Progress
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob
from nbkit.decoding.transcript import Step
from nbkit.results.generation import Generation
from nbkit.results.profile import ProfilingData
from nbkit.results.views.player import clock

_MOST_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class SpeechOptions(Validated):
    language: str | None = None
    translate: bool = False
    max_tokens: int = 100_000
    top_logprobs: int = GenerationConfig.top_logprobs

    def __post_init__(self) -> None:
        self._check_if_set("language", checks.text)
        self._check("translate", checks.flag)
        self._check("max_tokens", checks.whole, 1)
        self._check("top_logprobs", checks.whole, 0, MAX_TOP_LOGPROBS)


class SpeechJob(GenerationJob):
    """Tokens are held until their phrase ends, since a phrase that a window cuts is heard again in the next."""

    def __init__(self, model: ModelInfo, audio: Audio, options: SpeechOptions) -> None:
        greedy = GenerationConfig(temperature=0, top_k=None, top_p=None)
        super().__init__(model, replace(greedy, max_tokens=options.max_tokens, top_logprobs=options.top_logprobs))
        self.audio, self.options = [audio], options
        self.timed = False
        """The recording takes several windows, so the model marks where its phrases end."""
        self.heard_s = 0.0
        self.doubting = False
        """This window may hold no speech, so nothing is released until all of its words have been weighed."""
        self.skipped_s: list[float] = []
        """The starts of the windows that hold no speech."""
        self._held: list[tuple[Step, float]] = []

    def hold(self, step: Step) -> None:
        with self._lock:
            if not self.done:
                self._held.append((step, self._tick()))

    def held_logprob(self) -> float:
        with self._lock:
            return sum(step.logprob or 0 for step, _ in self._held) / len(self._held) if self._held else -math.inf

    def release(self) -> None:
        with self._lock:
            if self.doubting:
                return
            held, self._held = self._held[: self.config.max_tokens - self.count], []
            for step, time_s in held:
                self._transcript.add(step if self.count else replace(step, piece=step.piece.lstrip(b" ")), time_s)
            self._grew.notify_all()
            if held and self.count == self.config.max_tokens:
                self.finish(StopReason.LENGTH)

    def drop(self) -> None:
        with self._lock:
            self._held.clear()

    def finish(self, reason: StopReason, error: BaseException | None = None) -> None:
        with self._lock:
            self.release()
            super().finish(reason, error)

    def progress(self) -> Progress:
        return Progress(f"Transcribing {clock(self.audio[0].duration_s)}", self.heard_s, self.audio[0].duration_s)

    def result(self) -> Generation:
        generation = super().result()
        notes = list(generation.notes)
        if self.skipped_s:
            starts = ", ".join(map(clock, self.skipped_s[:_MOST_NAMED]))
            where = (
                f" in the windows from {starts}{' and later' * (len(self.skipped_s) > _MOST_NAMED)}"
                if self.timed
                else ""
            )
            notes.append(f"The model hears no speech{where}.")
        if self.stop_reason != StopReason.EOS:
            notes.append("The rest of the recording was not transcribed.")
        return replace(generation, notes=tuple(notes))

    def _profile(self) -> ProfilingData:
        """A real-time factor would flatter a run that ended early, so that one has none."""
        whole = self.stop_reason == StopReason.EOS
        return replace(super()._profile(), audio_duration_s=self.audio[0].duration_s if whole else None)
