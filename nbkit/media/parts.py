"""Normalizing the parts of a message: text, images, audio and video."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nbkit.core import checks
from nbkit.core.audio import Audio
from nbkit.core.errors import InputError
from nbkit.core.messages import Content, Part, is_image, text_of
from nbkit.core.tables.reading import column_cells, file_in, is_column
from nbkit.media import video
from nbkit.media.audio import open_audio
from nbkit.media.images import check_size, open_image, pixel_limit
from nbkit.media.reading import is_url, name_of

MAX_MEDIA = 256
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".mpg", ".mpeg", ".ogv")
_KINDS = {"image_url": "image", "input_audio": "audio", "audio_url": "audio", "video_url": "video"}


@dataclass(frozen=True)
class Opened:
    """What `open_image` returned. A prompt takes it wherever it takes an image, and does not open or copy it again."""

    image: Any


@dataclass
class PartReader:
    """Reads one prompt. `require` raises if the model cannot take "image" or "audio", before any is opened."""

    require: Callable[[str], None] = lambda _: None
    max_pixels: int | None = None
    _count: int = 0

    def content(self, name: str, given: Iterable[object]) -> Content:
        """A message's content: a string if it has only text, or else a list of parts."""
        parts = [part for each in given for part in self._parts(name, each)]
        text = checks.text(name, text_of(parts))
        has_media = any(part["type"] != "text" for part in parts)
        return [part for part in parts if part["type"] != "text" or part["text"]] if has_media else text

    def images(self, given: object) -> list[Part]:
        """The `images` argument: one or several, and a video as its frames."""
        sources = given if isinstance(given, (list, tuple)) else [given]
        if hasattr(given, "iloc") or getattr(given, "ndim", 0) == 4:  # a column, or a batch
            sources = list(given)  # type: ignore[call-overload]
        elif is_column(given):
            sources = file_in(column_cells(given))
        return [part for source in sources for part in self._opened(_kind_of(source), source)]

    def _parts(self, name: str, given: Any) -> list[Part]:
        if isinstance(given, str):
            return [{"type": "text", "text": checks.text(f"{name}'s content", given)}]
        if isinstance(given, Audio):
            return self._opened("audio", given)
        if isinstance(given, Mapping):
            return self._from_dict(name, given)
        if is_image(given) or isinstance(given, (Opened, os.PathLike, bytes)) or getattr(given, "ndim", 0) >= 2:
            return self._opened(_kind_of(given), given)
        if not (isinstance(given, (list, tuple)) and given and all(map(is_image, given))):
            checks.refuse(f"{name}'s content", "a string, an image or audio", given)
        return self.images(given)

    def _from_dict(self, name: str, part: Mapping[str, Any]) -> list[Part]:
        """Takes the forms of transformers and of OpenAI."""
        named = str(part.get("type"))
        kind = _KINDS.get(named, named)
        if kind == "text":
            return self._parts(name, checks.text(f"{name}'s content", part.get("text")))
        source = next((part[key] for key in (named, "url", "path") if key in part), None)
        if kind not in ("image", "audio", "video") or source is None:
            checks.refuse(f"A part of {name.lower()}", "like {'type': 'image', 'image': ...}, or text or audio", part)
        if isinstance(source, Mapping) and named in _KINDS:
            source = source["url"] if "url" in source else f"data:;base64,{source.get('data', '')}"
        return self._opened(kind, source, part.get("rate"))

    def _opened(self, kind: str, source: Any, rate: int | None = None) -> list[Part]:
        self.require("audio" if kind == "audio" else "image")
        self._count += video.FRAMES if kind == "video" else 1
        if self._count > MAX_MEDIA:
            raise InputError(f"The limit is {MAX_MEDIA} images and sounds in one prompt. Send fewer.")
        if kind == "audio":
            return [{"type": "audio", "audio": open_audio(source, rate=rate)}]
        if isinstance(source, Opened):
            check_size(source.image.size, pixel_limit(self.max_pixels), "the image")
            return [{"type": "image", "image": source.image}]
        if kind == "video":
            return [{"type": "image", "image": frame} for frame in video.open_video(source, max_pixels=self.max_pixels)]
        return [{"type": "image", "image": open_image(source, max_pixels=self.max_pixels)}]


def is_part(given: Mapping[str, Any]) -> bool:
    return str(given.get("type")) in ("text", "image", "audio", "video", *_KINDS)


def _kind_of(source: object) -> str:
    named = isinstance(source, (str, os.PathLike)) and (name_of(source, "") if is_url(source) else str(source))
    return "video" if named and named.lower().endswith(_VIDEO_SUFFIXES) else "image"
