"""A speech recognition model."""

from __future__ import annotations

from typing import Any

from nbkit.core.options import build
from nbkit.core.tokens import StopReason
from nbkit.media.audio import open_audio
from nbkit.models.base import Client, Model
from nbkit.models.partial import keeping
from nbkit.models.signatures import takes_fields_of
from nbkit.models.stream import Stream
from nbkit.models.window import job_window
from nbkit.results.generation import Generation
from nbkit.tasks.speech.job import SpeechJob, SpeechOptions
from nbkit.tasks.speech.runner import SpeechRunner
from nbkit.views.live import LiveOutput, in_kernel
from nbkit.views.markup import View
from nbkit.views.scales import SCALES
from nbkit.views.streaming import StreamingView, progress_view

_QUIET_S = 1.0  # work shorter than this shows nothing


class Transcriber(Model[Client[SpeechRunner]]):
    """A Whisper model, from `nbkit.load(task="transcribe")`. Any thread may call it.

    Attributes:
        last: The latest result of `transcribe`. After an interrupt or an error, it holds the text so far.

    Examples:
        >>> gen = transcriber.transcribe("hello.wav", language="en", max_tokens=3)
        >>> len(gen.tokens), transcriber.last is gen
        (3, True)
    """

    last: Generation | None = None

    @takes_fields_of(SpeechOptions)
    def transcribe(self, audio: Any, *, rate: int | None = None, **options: Any) -> Generation:
        """Write down the words of a recording of any length. A notebook shows them as they come.

        Args:
            audio: Anything that `nbkit.open_audio` takes: a path, a URL, bytes or an array.
            rate: The samples a second of a bare array.

        Returns:
            The text, with each token's probability. `profile.real_time_factor` is the time taken per second of audio.

        Examples:
            >>> gen = transcriber.transcribe("hello.wav", language="English")
            >>> "welcome" in gen.text
            True
        """
        output, job = LiveOutput(), self._start(audio, rate, options)
        text = StreamingView(job.model, SCALES["probability"])

        def show() -> None:
            if job.elapsed() > _QUIET_S and not job.done:
                views = [progress_view(job.progress()), *([text.of(job.tokens)] if job.tokens else [])]
                output.update(View("".join(view.html for view in views), "\n".join(view.text for view in views)))

        def result(reason: StopReason) -> Generation:
            stays = reason is not StopReason.COMPLETED and job.tokens and in_kernel()
            output.finish(job.result().heatmap() if stays else None)
            return job.result()

        with keeping(result, lambda last: setattr(self, "last", last)) as kept, job_window(tick=show) as window:
            window.add(job)
            window.drain()
            if job.error is not None:
                raise job.error
        return kept.result

    @takes_fields_of(SpeechOptions)
    def stream(self, audio: Any, *, rate: int | None = None, **options: Any) -> Stream:
        """Like `transcribe`, but yields each token as it arrives. Leaving the loop cancels the rest.

        Args:
            audio: Anything that `nbkit.open_audio` takes: a path, a URL, bytes or an array.
            rate: The samples a second of a bare array.

        Examples:
            >>> any(token.text == " welcome" for token in transcriber.stream("hello.wav", language="en"))
            True
        """
        return Stream(self._start(audio, rate, options), self)

    def _start(self, audio: Any, rate: int | None, options: dict[str, Any]) -> SpeechJob:
        runner, asked = self._client.runner(), build(SpeechOptions, None, options)
        return runner.start(open_audio(audio, rate=rate), asked)
