"""The parts of a message that holds more than text, each brought to one form."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from nbkit.core import checks, video
from nbkit.core.audio import Audio, open_audio
from nbkit.core.errors import InputError
from nbkit.core.filled import joined
from nbkit.core.images import is_image, open_image
from nbkit.core.media import is_url, name_of

Part: TypeAlias = dict[str, Any]
"""`{"type": kind, kind: value}`, where the kind is "text", "image" (a PIL image) or "audio" (an `Audio`)."""
Content: TypeAlias = str | list[Part]

MAX_MEDIA = 256
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".mpg", ".mpeg", ".ogv")
_KINDS = {"image_url": "image", "input_audio": "audio", "audio_url": "audio", "video_url": "video"}


@dataclass(frozen=True)
class Opened:
    """An image that has been read already, so that many prompts share one copy."""

    image: Any


@dataclass
class PartReader:
    """Reads one prompt. `require` raises if the model cannot take "image" or "audio", before any is opened."""

    require: Callable[[str], None] = lambda _: None
    max_pixels: int | None = None
    _count: int = 0

    def content(self, name: str, given: Iterable[object]) -> Content:
        """Text, if that is all there is."""
        parts = [part for each in given for part in self._parts(name, each)]
        if any(part["type"] != "text" for part in parts):
            checks.text(name, text_of(parts))
            return [part for part in parts if part["type"] != "text" or part["text"]]
        return checks.text(name, text_of(parts))

    def images(self, given: object) -> list[Part]:
        """The `images` argument: one or several, and a video as its frames."""
        sources = given if isinstance(given, (list, tuple)) else [given]
        if hasattr(given, "iloc") or getattr(given, "ndim", 0) == 4:  # a column, or a batch
            sources = list(given)  # type: ignore[call-overload]
        return [part for source in sources for part in self._opened(_kind_of(source), source)]

    def _parts(self, name: str, given: Any) -> list[Part]:
        if isinstance(given, str):
            return [{"type": "text", "text": checks.text(f"{name}'s content", given)}]
        if isinstance(given, Audio):
            return self._opened("audio", given)
        if isinstance(given, Mapping):
            return self._from_dict(name, given)
        if is_image(given) or isinstance(given, (os.PathLike, bytes)) or getattr(given, "ndim", 0) >= 2:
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
            return [{"type": "image", "image": source.image}]
        limit = self.max_pixels
        images = (
            video.open_video(source, max_pixels=limit) if kind == "video" else [open_image(source, max_pixels=limit)]
        )
        return [{"type": "image", "image": image} for image in images]


def is_part(given: Mapping[str, Any]) -> bool:
    return str(given.get("type")) in ("text", "image", "audio", "video", *_KINDS)


def as_parts(content: Content | Mapping[str, Any] | None) -> list[Part]:
    if isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False)
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(content: Content, markers: Mapping[str, str] | None = None) -> str:
    """The content as one string, with the marker of each kind of media in its place, or nothing."""
    marks = markers or {}
    return joined(part["text"] if part["type"] == "text" else marks.get(part["type"], "") for part in as_parts(content))


def _kind_of(source: object) -> str:
    named = isinstance(source, (str, os.PathLike)) and (name_of(source, "") if is_url(source) else str(source))
    return "video" if named and named.lower().endswith(_VIDEO_SUFFIXES) else "image"
