"""A speech recognition model."""

from __future__ import annotations

from collections.abc import Callable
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
from nbkit.views.transcript import latest_segments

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
            With `timestamps=True`, it has `segments`, and `save` writes `.srt` and `.vtt` files.

        Examples:
            >>> gen = transcriber.transcribe("hello.wav", language="English")
            >>> "welcome" in gen.text
            True
        """
        output = LiveOutput()

        def keep(transcript: Generation) -> None:
            self.last = transcript
            cut_short = transcript.stop_reason in (StopReason.USER, StopReason.ERROR)
            output.finish(transcript.heatmap() if cut_short and transcript.tokens and in_kernel() else None)

        return follow(self._start(audio, rate, options), output, keep)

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


def follow(job: SpeechJob, output: LiveOutput, keep: Callable[[Generation], None]) -> Generation:
    """Show a job until it ends. However it ends, `keep` gets the result, and must finish the output."""
    scale = SCALES["probability"]
    text = StreamingView(job.model, scale)

    def show() -> None:
        if job.elapsed() > _QUIET_S and not job.done and output.due:
            views = [progress_view(state := job.progress())]
            if job.segments:
                views.append(latest_segments(job.model, job.segments, job.tokens, scale))
            elif job.tokens:
                views.append(text.of(job.tokens))
            output.update(View("".join(view.html for view in views), "\n".join(view.text for view in views)), state)

    with keeping(lambda _: job.result(), keep) as kept, job_window(tick=show) as window:
        window.add(job)
        window.drain()
        if job.error is not None:
            raise job.error
    return kept.result
