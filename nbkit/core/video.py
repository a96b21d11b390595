"""A video as evenly sampled frames."""

from __future__ import annotations

import io
import os
from typing import TYPE_CHECKING, Any

from nbkit.core import checks, images, media
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.files import user_path

if TYPE_CHECKING:
    from PIL.Image import Image

FRAMES = 8
MAX_FRAMES = 256
# Not playlists, which make FFmpeg open other files and addresses.
_CONTAINERS = "mov,mp4,matroska,webm,avi,gif,mpeg,mpegts,ogg,flv"


def open_video(source: Any, *, frames: int = FRAMES, max_pixels: int | None = None) -> list[Image]:
    """The upright frame at the middle of each of `frames` equal stretches; all of them, if the video has fewer."""
    count = checks.whole("frames", frames, 1, MAX_FRAMES)
    if not media.is_encoded(source):
        checks.refuse("A video", "a path, a URL or bytes", source)
    try:
        import av
    except ImportError:
        raise NbkitError("Video needs PyAV. Run: %pip install av") from None
    name = media.name_of(source, "video")
    file = str(user_path(source).absolute()) if is_file(source) else io.BytesIO(media.read_media(source, "video"))
    try:
        with av.open(file, mode="r", options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.video:
                raise InputError(f"There are no pictures in {name}. Pass a video.")
            stream = container.streams.video[0]
            images.check_size((stream.width, stream.height), max_pixels or images.MAX_PIXELS, name)
            sampled = _sampled(container, stream, count)
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"Cannot decode {name} ({error.strerror}). Pass a whole MP4, WebM or AVI file.") from None
    if not sampled:
        raise InputError(f"No frame of {name} can be decoded. Save it again.")
    return sampled


def is_file(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike)) and os.path.isfile(user_path(source))  # noqa: PTH113


def _sampled(container: Any, stream: Any, count: int) -> list[Image]:
    times = sorted(packet.pts for packet in container.demux(stream) if packet.pts is not None and not packet.is_discard)
    wanted = sorted({times[(2 * index + 1) * len(times) // (2 * count)] for index in range(count)} if times else ())
    frames = []
    for time in wanted:
        container.seek(time, stream=stream)
        frame = next((frame for frame in container.decode(stream) if frame.pts is None or frame.pts >= time), None)
        if frame is not None:
            frames.append(frame.to_image().rotate(frame.rotation, expand=True))
    return frames
