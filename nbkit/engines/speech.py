"""What an engine implements to transcribe speech."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from nbkit.core.audio import Audio
from nbkit.core.identity import ModelInfo
from nbkit.decoding.detokenizer import Step


class SpeechRequest(NamedTuple):
    audio: Audio
    language: str | None
    """A code from `SpeechEngine.language_code`, or None to detect it."""
    translate: bool
    top_logprobs: int
    timestamps: bool
    """Every phrase needs its times."""


class Transcription(Protocol):
    """Where an engine writes, one window of audio after another.

    Tokens stay pending until their phrase ends, since a phrase that a window cuts is decoded again in the next.
    """

    notes: list[str]
    position_s: float
    """How much of the recording has been transcribed."""
    maybe_silent: bool
    """This window may hold no speech, so even its whole phrases stay pending until it ends."""

    @property
    def done(self) -> bool:
        """It was cancelled or reached its limit, so the engine should return."""

    def begin(self, prompt: str, prompt_ids: list[int], prompt_time_s: float, *, windowed: bool) -> None: ...

    def add_pending(self, step: Step) -> None: ...

    def end_phrase(self, times_s: tuple[float, float] | None = None) -> None:
        """`times_s` are its start and end in the recording, if the model marked them."""

    def end_window(self, start_s: float, *, silent: bool, context_full: bool) -> None:
        """Keeps the window's whole phrases, unless it is `silent`, and drops the rest."""


class SpeechEngine(Protocol):
    info: ModelInfo

    def language_code(self, language: str | None, translate: bool) -> str | None:
        """Refuses what the model cannot do. Any thread may call it."""

    def transcribe(self, request: SpeechRequest, output: Transcription) -> Step | None:
        """Returns the end token of the last window, or None if that one filled the context."""

    def memory_bytes(self) -> int:
        """Called from another thread, while `transcribe` goes on."""
