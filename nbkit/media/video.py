"""A video as evenly sampled frames."""

from __future__ import annotations

import io
import mmap
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbkit.core import checks, machine
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.files import user_path
from nbkit.media import colours, images, reading, truncation

if TYPE_CHECKING:
    from PIL.Image import Image

FRAMES = 8
MAX_FRAMES = 256
# Not playlists, which make FFmpeg open other files and addresses.
_CONTAINERS = "mov,mp4,matroska,webm,avi,gif,mpeg,mpegts,ogg,flv"
# Seeking is exact only in these, and only these state their length reliably.
_INDEXED = ("mov", "matroska")


def open_video(source: Any, *, frames: int = FRAMES, max_pixels: int | None = None) -> list[Image]:
    """Load evenly spaced frames of a video, as upright sRGB pictures. It needs PyAV.

    Args:
        source: A path, a URL, bytes or an open file.
        frames: The video is divided into this many equal parts, up to 256, and the middle frame of each is taken.
            A video with fewer frames gives them all.
        max_pixels: Refuse a larger frame. The default is 100 million.

    Examples:
        >>> greys = [nbkit.open_image(np.full((16, 16), shade / 10)) for shade in range(10)]
        >>> greys[0].save("fade.gif", save_all=True, append_images=greys[1:], duration=100)
        >>> [frame.getpixel((0, 0)) for frame in nbkit.open_video("fade.gif", frames=2)]
        [(51, 51, 51), (178, 178, 178)]
    """
    count, limit = checks.whole("frames", frames, 1, MAX_FRAMES), images.pixel_limit(max_pixels)
    if not reading.is_encoded(source):
        checks.refuse("A video", "a path, a URL or bytes", source)
    try:
        import av
    except ImportError:
        raise NbkitError("Video needs PyAV. Run: %pip install av") from None
    name = reading.name_of(source, "video")
    on_disk = isinstance(source, (str, os.PathLike)) and os.path.isfile(user_path(source))  # noqa: PTH113
    data = None if on_disk else reading.read_media(source, "video")

    def open_container() -> Any:
        file = str(user_path(source).absolute()) if data is None else io.BytesIO(data)
        return av.open(file, mode="r", options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore")

    try:
        if data is not None:
            truncation.require_whole(data, name)
        elif user_path(source).stat().st_size:
            with user_path(source).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                truncation.require_whole(mapped, name)
        sampled = _sampled(open_container, count, limit, name)
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"Cannot decode {name} ({error.strerror}). Pass a whole MP4, WebM or AVI file.") from None
    if not sampled:
        raise InputError(f"No frame of {name} can be decoded. Save it again.")
    return sampled


def _sampled(open_container: Callable[[], Any], count: int, limit: int, name: str) -> list[Image]:
    with open_container() as container:
        stream = next((stream for stream in container.streams.video if stream.codec_context), None)
        if stream is None:
            raise InputError(f"There are no pictures in {name} that can be decoded. Pass a video.")
        images.check_size((stream.width, stream.height), limit, name)
        times, length_s = _timeline(container, stream)
        _require_memory(min(count, len(times)), stream, name)
        index, aspect = stream.index, stream.sample_aspect_ratio or 1
        if container.format.name.startswith(_INDEXED):
            stated_s = (container.duration or 0) / 1e6
            if length_s < 0.95 * stated_s - 1:
                raise InputError(
                    f"Only {length_s:.0f} s of {stated_s:.0f} s are in {name}: it is cut short. Copy it again."
                )
            if found := _by_seeking(container, stream, [times[at] for at in _evenly_spaced(len(times), count)]):
                return [_upright(frame, aspect, limit, name) for frame in found]
    found, total = _in_order(open_container, index, _evenly_spaced(len(times), count))
    if total != len(times):  # a packet is not always a frame
        found, _ = _in_order(open_container, index, _evenly_spaced(total, count))
    return [_upright(frame, aspect, limit, name) for frame in found]


def _timeline(container: Any, stream: Any) -> tuple[list[int], float]:
    """The time of each frame, and the second at which the last of any stream ends. Nothing is decoded."""
    times, length_s = [], 0.0
    for packet in container.demux():
        if packet.size and not packet.is_discard:
            length_s = max(length_s, float(((packet.pts or 0) + (packet.duration or 0)) * (packet.time_base or 0)))
            if packet.stream.index == stream.index:
                times.append(packet.pts or 0)
    return sorted(times), length_s


def _evenly_spaced(total: int, count: int) -> list[int]:
    return sorted({(2 * index + 1) * total // (2 * count) for index in range(count)}) if total else []


def _by_seeking(container: Any, stream: Any, times: list[int]) -> list[Any] | None:
    frames = []
    for time in times:
        container.seek(time, stream=stream)
        frame = next((frame for frame in container.decode(stream) if frame.pts is None or frame.pts >= time), None)
        if frame is None or frame.pts != time:
            return None
        frames.append(frame)
    return frames


def _in_order(open_container: Callable[[], Any], index: int, indices: list[int]) -> tuple[list[Any], int]:
    """Decode the whole stream. Returns the frames at these indices, and how many there are in all."""
    frames, total = [], 0
    with open_container() as container:
        for total, frame in enumerate(container.decode(container.streams[index]), 1):
            if total - 1 in indices:
                frames.append(frame)
    return frames, total


def _upright(frame: Any, aspect: Any, limit: int, name: str) -> Image:
    width = round(frame.width * aspect)
    images.check_size((width, frame.height), limit, name)
    image: Image = frame.to_image(width=width, height=frame.height)
    image = colours.to_srgb(image, colours.video_profile(getattr(frame, "color_primaries", None)))
    return image.rotate(frame.rotation, expand=True)


def _require_memory(count: int, stream: Any, name: str) -> None:
    needed = 7 * count * stream.width * stream.height  # bytes a pixel, as decoded and as a picture
    if needed > (free := machine.available_memory()):
        raise InputError(
            f"{count} frames of {name} need {machine.size_text(needed)}, and {machine.size_text(free)} is free. "
            "Ask for fewer frames."
        )
