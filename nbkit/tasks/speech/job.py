"""A transcription in flight, and what it may be asked for."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbkit.core.audio import Audio
from nbkit.core.config import MAX_TOP_LOGPROBS, GenerationConfig
from nbkit.core.identity import ModelInfo
from nbkit.core.options import Options, derive, option
from nbkit.core.progress import Progress
from nbkit.core.tokens import StopReason
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.jobs import GenerationJob
from nbkit.results.generation import Generation
from nbkit.results.profile import ProfilingData
from nbkit.results.subtitles import Segment
from nbkit.tasks.speech.timing import fitted
from nbkit.views.audio import clock

_MAX_LISTED = 5


@dataclass(frozen=True, kw_only=True)
class SpeechOptions(Options):
    language: str | None = option(None, "The spoken language, as a name or a code. Without it, it is detected.")
    translate: bool = option(False, "Write in English, whatever the spoken language.")
    timestamps: bool = option(False, "Also give `segments`: each phrase, with its start and end.")
    max_tokens: int = option(100_000, "Stop after this many tokens.", bounds=(1,))
    top_logprobs: int = option(
        GenerationConfig.top_logprobs, "Keep this many alternatives to each token.", bounds=(0, MAX_TOP_LOGPROBS)
    )


class SpeechJob(GenerationJob):
    """Implements `engines.speech.Transcription`, which explains its methods."""

    def __init__(self, model: ModelInfo, audio: Audio, options: SpeechOptions) -> None:
        greedy = GenerationConfig(temperature=0, top_k=None, top_p=None)
        super().__init__(model, derive(greedy, max_tokens=options.max_tokens, top_logprobs=options.top_logprobs))
        self.audio = [audio]
        self.position_s = 0.0
        self.segments: list[Segment] | None = [] if options.timestamps else None
        """The segments so far. The list only grows."""
        self.maybe_silent = self._windowed = False
        self._silent_windows_s: list[float] = []
        self._open_phrase: list[tuple[Step, float]] = []
        self._whole_phrases: list[tuple[list[tuple[Step, float]], tuple[float, float] | None]] = []

    def begin(self, prompt: str, prompt_ids: list[int], prompt_time_s: float, *, windowed: bool) -> None:
        self.prompt, self.prompt_ids, self.prompt_time_s, self._windowed = prompt, prompt_ids, prompt_time_s, windowed

    def add_pending(self, step: Step) -> None:
        with self._lock:
            if not self.done:
                self._open_phrase.append((step, self._tick()))

    def end_phrase(self, times_s: tuple[float, float] | None = None) -> None:
        """Where segments are wanted, a phrase that was interrupted has no times, and is dropped."""
        with self._lock:
            if self._open_phrase and (times_s or self.segments is None):
                self._whole_phrases.append((self._open_phrase, times_s))
            self._open_phrase = []
            if self.maybe_silent or self.done:
                return
            phrases, self._whole_phrases = self._whole_phrases, []
            for steps, times in phrases:
                self._keep(steps[: self.config.max_tokens - self.count], times)
            self._grew.notify_all()
            if phrases and self.count == self.config.max_tokens:
                self.finish(StopReason.LENGTH)

    def _keep(self, steps: list[tuple[Step, float]], times_s: tuple[float, float] | None) -> None:
        first = len(self.tokens)
        for step, time_s in steps:
            self._detokenizer.add(step if self.count else replace(step, piece=step.piece.lstrip(b" ")), time_s)
        text = "".join(token.text for token in self.tokens[first:]).lstrip()
        if self.segments is not None and times_s and text:
            offset = self._detokenizer.length - len(text)
            self.segments.append(Segment(*fitted(self.audio[0], *times_s), text.rstrip(), offset))

    def end_window(self, start_s: float, *, silent: bool, context_full: bool) -> None:
        with self._lock:
            if self.done:
                return
            self.maybe_silent, self._open_phrase = False, []
            if silent:
                self._whole_phrases = []
                self._silent_windows_s.append(start_s)
            self.end_phrase()
            if context_full and not self.done:
                self.notes.append(f"From {clock(start_s)} it wrote until its context was full.")

    def finish(self, reason: StopReason, error: BaseException | None = None) -> None:
        with self._lock:
            self.end_phrase()
            super().finish(reason, error)

    def progress(self) -> Progress:
        return Progress(f"Transcribing {clock(self.audio[0].duration_s)}", self.position_s, self.audio[0].duration_s)

    def result(self) -> Generation:
        generation = super().result()
        notes = list(generation.notes)
        if silent := self._silent_windows_s:
            starts = ", ".join(map(clock, silent[:_MAX_LISTED])) + " and later" * (len(silent) > _MAX_LISTED)
            where = f" in the windows from {starts}" if self._windowed or generation.tokens else ""
            notes.append(f"The model hears no speech{where}.")
        if self.stop_reason != StopReason.EOS:
            notes.append("The rest of the recording was not transcribed.")
        segments = None if self.segments is None else list(self.segments)
        return replace(generation, notes=tuple(notes), segments=segments)

    def _profile(self) -> ProfilingData:
        """A real-time factor would flatter a run that ended early, so that one has none."""
        whole = self.stop_reason == StopReason.EOS
        return replace(super()._profile(), audio_duration_s=self.audio[0].duration_s if whole else None)
