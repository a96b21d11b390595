"""A transcript's timed segments, and the subtitle files that hold them."""

from __future__ import annotations

import html
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from nbkit.core.errors import InputError
from nbkit.core.files import user_path, write_text

_BREAKS = re.compile("[\0-\x20\x7f-\x9f\u2028\u2029]+")
_SRT_MARKUP = re.compile(r"[<{\\]|&(?=#?\w+;)|--(?=>)")
_WORD_JOINER = "\u2060"


@dataclass(frozen=True)
class Segment:
    """A phrase of a transcript, with the times at which it is spoken.

    Attributes:
        start_s: When it begins, in seconds from the start of the recording.
        end_s: When it ends. That is never past the next one's start, or the end of the recording.
        text: Its words, with no space around them.
        offset: Where they start in the transcript's `text`.

    Examples:
        >>> first = transcriber.transcribe("hello.wav", language="en", timestamps=True).segments[0]
        >>> first.start_s < first.end_s, "welcome" in first.text
        (True, True)
    """

    start_s: float
    end_s: float
    text: str
    offset: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.start_s <= self.end_s < math.inf:
            raise InputError(f"A segment cannot run from {self.start_s} s to {self.end_s} s. Give 0 <= start <= end.")


def names_subtitles(path: str | os.PathLike[str]) -> bool:
    return user_path(path).suffix.lower() in (".srt", ".vtt")


def save_subtitles(path: str | os.PathLike[str], segments: Iterable[Segment] | None) -> None:
    """Write SubRip or WebVTT, by the suffix. A cue is one line, so that no text can end it or begin another."""
    if segments is None:
        raise InputError(
            "Subtitles need times, and this result has none. Make it with transcriber.transcribe(audio, "
            "timestamps=True), or end the name in .json or .html."
        )
    lines = [(each, line) for each in segments if (line := _BREAKS.sub(" ", each.text).strip())]
    if user_path(path).suffix.lower() == ".vtt":
        cues = ["WEBVTT", *(f"{_timing(each, '.')}\n{html.escape(line, quote=False)}" for each, line in lines)]
    else:
        cues = [f"{n}\n{_timing(each, ',')}\n{_inert(line)}" for n, (each, line) in enumerate(lines, 1)]
    write_text(path, "".join(f"{cue}\n\n" for cue in cues))


def _inert(line: str) -> str:
    """SubRip has no escapes, so an invisible character breaks up whatever a player would read as markup."""
    return _SRT_MARKUP.sub(rf"\g<0>{_WORD_JOINER}", line)


def _timing(segment: Segment, point: str) -> str:
    start = round(segment.start_s * 1000)
    end = max(round(segment.end_s * 1000), start + 1)  # a cue must last
    return " --> ".join(
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}" for ms in (start, end)
    )
