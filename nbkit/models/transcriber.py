"""A speech recognition model."""

from __future__ import annotations

from typing import Any

from nbkit.backends.sources import Source
from nbkit.backends.speech.job import SpeechJob, SpeechOptions
from nbkit.backends.speech.runner import SpeechRunner
from nbkit.core.audio import open_audio
from nbkit.core.config import ModelConfig, build
from nbkit.models.base import Model
from nbkit.models.signatures import takes_fields_of
from nbkit.models.stream import Stream
from nbkit.results.generation import Generation
from nbkit.results.views.live import FRAME_S, LiveOutput, in_kernel
from nbkit.results.views.markup import View
from nbkit.results.views.scales import SCALES
from nbkit.results.views.streaming import StreamingView, progress_view

_QUIET_S = 1.0  # work shorter than this shows nothing


class Transcriber(Model[SpeechRunner]):
    """A Whisper model, from `nbkit.load`. Any thread may call it."""

    last: Generation | None = None
    """What `transcribe` made last. After an interrupt or an error, it is the text so far."""

    @takes_fields_of(SpeechOptions)
    def transcribe(self, audio: Any, *, rate: int | None = None, **options: Any) -> Generation:
        """The words of a recording, which is anything that `nbkit.open_audio` takes.

        `language` is a name or a code, and is detected if left out. `translate` gives English.
        """
        output, job = LiveOutput(), self._start(audio, rate, options)
        try:
            _watch(job, output)
        except BaseException:
            job.cancel()
            self.last = job.result()
            output.finish(self.last.heatmap() if self.last.tokens and in_kernel() else None)
            raise
        self.last = generation = job.result()
        output.finish(None)
        return generation

    @takes_fields_of(SpeechOptions)
    def stream(self, audio: Any, *, rate: int | None = None, **options: Any) -> Stream:
        """Like `transcribe`, token by token. Leaving the loop cancels."""
        return Stream(self._start(audio, rate, options), self)

    def _start(self, audio: Any, rate: int | None, options: dict[str, Any]) -> SpeechJob:
        runner, asked = self._open_runner(), build(SpeechOptions, None, options)
        return runner.start(open_audio(audio, rate=rate), asked)


def open_transcriber(source: Source, config: ModelConfig) -> Transcriber:
    return Transcriber(SpeechRunner(source, config))


def _watch(job: SpeechJob, output: LiveOutput) -> None:
    text = StreamingView(job.model, SCALES["probability"])
    while not job.wait(FRAME_S):
        if job.elapsed() > _QUIET_S:
            views = [progress_view(job.progress()), *([text.of(job.tokens)] if job.tokens else [])]
            output.update(View("".join(view.html for view in views), "\n".join(view.text for view in views)))
    if job.error is not None:
        raise job.error
