"""`%transcribe`."""

from __future__ import annotations

from nbkit.core.errors import InputError
from nbkit.core.files import user_path
from nbkit.magics.arguments import Command, Flag
from nbkit.magics.cell import Cell
from nbkit.magics.flags import PROFILE_FLAGS, flags_of, output_flag
from nbkit.magics.infer import required_media
from nbkit.media.audio import open_audio
from nbkit.models.base import client_of
from nbkit.models.loading import default_model
from nbkit.models.transcriber import Transcriber, follow
from nbkit.results.generation import Generation
from nbkit.results.subtitles import names_subtitles
from nbkit.tasks.speech.job import SpeechOptions
from nbkit.views.generation import generation_view

TRANSCRIBE = Command(
    "%transcribe",
    "[MODEL] AUDIO [options]",
    [
        output_flag("Generation"),
        *flags_of(SpeechOptions),
        Flag("--rate N", "The samples a second of a bare array.", int),
        Flag("--save FILE", "Write it to a `.json` or `.html` file, or with `--timestamps` to `.srt` or `.vtt`."),
        *PROFILE_FLAGS,
    ],
    most_positionals=2,
)


def transcribe(cell: Cell) -> None:
    """Write down the words of a recording, as they come.

    AUDIO is a variable, a path or a URL. Without MODEL, the current Whisper model is used, or else the default one.
    The result is also in _transcript.
    """
    names, path, rate, profile = cell.names, cell.take("save"), cell.take("rate"), cell.setting("profile")
    # What is wrong with the line is refused before any download.
    usage = "%transcribe needs a recording, after the model if there is one: %transcribe [MODEL] talk.wav"
    given, asked = required_media(cell, names.pop() if names else None, usage), SpeechOptions(**cell.options)
    if path is not None:
        _check_path(path, asked)
    audio = open_audio(given, rate=rate)
    model = cell.models.pick(Transcriber, names, default_model("transcribe"), cell.output, cell.hints)

    def keep(transcript: Generation) -> None:
        model.last = transcript
        cell.keep("_transcript", transcript)
        cell.show(generation_view(transcript, hints=cell.hints), profile and transcript.profile)

    with cell.replacing("_transcript"):
        transcript = follow(client_of(model).runner().start(audio, asked), cell.output, keep)
    if path is not None:
        transcript.save(path)


def _check_path(path: str, asked: SpeechOptions) -> None:
    if names_subtitles(path):
        if not asked.timestamps:
            raise InputError("Subtitles need times. Add --timestamps.")
    elif user_path(path).suffix.lower() not in (".json", ".html"):
        raise InputError(f"--save cannot write {path[:300]}. End the name in .srt, .vtt, .json or .html.")
