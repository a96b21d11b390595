"""A sound inside an output: the browser's own player, over a small embedded MP3."""

from __future__ import annotations

import base64
import io
from functools import lru_cache

from nbkit.core.audio import RATE, Audio
from nbkit.views.markup import QUIET, styled

PLAYED_S = 120


def player(audio: Audio) -> str:
    """Only the start of a long sound is embedded, and a caption says so."""
    whole_s = audio.duration_s
    caption = f"the first {clock(PLAYED_S)} of {clock(whole_s)}" if whole_s > PLAYED_S else f"{whole_s:.1f} s of audio"
    element = (
        f"<audio controls src='{_data_url(Audio(audio.samples[: PLAYED_S * RATE]).wav())}' "
        "style='height:32px;width:360px;max-width:100%;vertical-align:middle'></audio>"
    )
    label = f"<span style='{QUIET};display:inline-block;margin-left:10px'>{caption}</span>"
    return f"<div style='margin-bottom:8px'>{styled(element, inline=True)}{label}</div>"


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


@lru_cache(maxsize=4)
def _data_url(wav: bytes) -> str:
    import soundfile

    # A libsndfile older than 1.1 has no MP3.
    kind, mime = ("MP3", "mpeg") if "MP3" in soundfile.available_formats() else ("OGG", "ogg")
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", RATE, 1, format=kind) as writer:
        for block in soundfile.blocks(io.BytesIO(wav), RATE, dtype="float32"):
            writer.write(block)
    return f"data:audio/{mime};base64,{base64.b64encode(file.getvalue()).decode()}"
