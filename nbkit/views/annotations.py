"""Drawing masks, boxes and labels on a picture."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.results.vision import CVResult
from nbkit.views.markup import visible

if TYPE_CHECKING:
    from PIL.Image import Image

# Okabe and Ito's colours, which stay apart with any colour vision. Black text is readable on all but one.
_DARK_BLUE = "#0072b2"
_PALETTE = ("#56b4e9", "#e69f00", "#009e73", "#f0e442", "#cc79a7", _DARK_BLUE, "#d55e00")
_FONTS = ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf")
_MASK_OPACITY = 0.45
_MOST_TAGS = 60
_LONGEST_TAG = 32
Corners = tuple[float, float, float, float]


def colours(results: Sequence[CVResult]) -> list[str]:
    """One for each result. Results with the same label share it."""
    order = {label: index for index, label in enumerate(dict.fromkeys(result.label for result in results))}
    return [_PALETTE[order[result.label] % len(_PALETTE)] for result in results]


def one_line(text: str, most: int) -> str:
    """On one line, and cut at `most` characters."""
    line = " ".join(visible(text[: 4 * most]).split())
    return line if len(line) <= most else line[: most - 1] + "…"


def share_text(share: float, digits: int = 1) -> str:
    """A percentage that is never rounded to all or nothing."""
    step = 10.0**-digits
    if 0 < 100 * share < step:
        return f"<{step:.{digits}f}%"
    return f">{100 - step:.{digits}f}%" if 100 - step / 2 <= 100 * share < 100 else f"{share:.{digits}%}"


def annotated(image: Image, results: Sequence[CVResult], size: tuple[int, int], *, captions: bool) -> Image:
    """The image at `size`. With `captions`, labels that have no box or mask are written on it too."""
    from PIL import ImageDraw
    from PIL.Image import Resampling

    canvas = image.resize(size, Resampling.LANCZOS, reducing_gap=3)
    coloured = list(zip(results, colours(results), strict=True))
    line = max(1, round(max(size) / 270))
    for result, colour in reversed(coloured):
        if result.mask is not None:
            _tint(canvas, result.mask, colour)
    draw, font = ImageDraw.Draw(canvas), _font(max(10, round(max(size) / 48)))
    tags: list[tuple[Corners, str, str]] = []
    for index, (result, colour) in enumerate(coloured):
        box = _scaled(result.bbox.corners, image.size, size) if result.bbox else None
        if box and result.mask is None:
            draw.rectangle(box, outline=colour, width=line if result.text is None else max(1, line - 1))
        wanted = result.label is not None and (captions or box or result.mask is not None)
        if wanted and len(tags) < _MOST_TAGS and (text := _tag_text(result, index, font)):
            tag = (font.getlength(text) + font.size * 0.6, font.size * 1.35)
            place = _free_place(_anchor(result, box, tag, size), tag, size, [taken for taken, _, _ in tags])
            tags.append((place, text, colour))
    for place, text, colour in reversed(tags):
        draw.rounded_rectangle(place, font.size / 6, fill=colour)
        centre = (place[0] + place[2]) / 2, (place[1] + place[3]) / 2
        draw.text(centre, text, "white" if colour == _DARK_BLUE else "black", font, anchor="mm")
    return canvas


def _tint(canvas: Image, mask: Any, colour: str) -> None:
    """A translucent fill with a solid edge, which separates touching masks of one colour."""
    from PIL import ImageChops, ImageFilter
    from PIL.Image import Resampling, fromarray

    area = fromarray(mask).resize(canvas.size, Resampling.NEAREST).convert("L")
    edge = area.filter(ImageFilter.FIND_EDGES)
    wash = area.point(lambda value: round(value * _MASK_OPACITY))
    canvas.paste(colour, mask=ImageChops.lighter(wash, edge))


def _scaled(corners: Corners, old: tuple[int, int], new: tuple[int, int]) -> Corners:
    left, top, right, bottom = (
        min(max(value * new[axis % 2] / old[axis % 2], 0), new[axis % 2] - 1) for axis, value in enumerate(corners)
    )
    return left, top, right, bottom


def _anchor(result: CVResult, box: Corners | None, tag: tuple[float, float], size: tuple[int, int]) -> Any:
    """The preferred top left corner of a tag: on its mask, above its box, or in the picture's corner."""
    if result.mask is not None and result.mask.any():
        height, width = result.mask.shape
        row = _middle_of_longest_run(result.mask.sum(axis=1) >= result.mask.sum(axis=1).max() / 2)
        column = _middle_of_longest_run(result.mask[row])
        return column * size[0] / width - tag[0] / 2, row * size[1] / height - tag[1] / 2
    return (box[0], box[1] - tag[1]) if box else (0, 0)


def _middle_of_longest_run(flags: Any) -> int:
    starts, ends = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).T
    longest = np.argmax(ends - starts)
    return int(starts[longest] + ends[longest] - 1) // 2


def _free_place(anchor: Any, tag: tuple[float, float], size: tuple[int, int], taken: list[Corners]) -> Corners:
    """Inside the picture, and moved down past earlier tags while there is room."""
    left, top = (max(0, min(anchor[axis], size[axis] - tag[axis])) for axis in (0, 1))
    for other in sorted(taken, key=lambda other: other[1]):
        meets = left < other[2] and other[0] < left + tag[0] and top < other[3] and other[1] < top + tag[1]
        if meets and other[3] + 1 + tag[1] <= size[1]:
            top = other[3] + 1
    return left, top, left + tag[0], top + tag[1]


def _tag_text(result: CVResult, index: int, font: Any) -> str:
    """A name that the font cannot write is replaced by the result's index."""
    name = one_line(result.label or "", _LONGEST_TAG)
    missing = bytes(font.getmask("\uffff"))
    if any(bytes(font.getmask(character)) == missing for character in set(name) if not character.isascii()):
        name = f"#{index}"
    sure = "" if result.confidence is None else share_text(result.confidence, 0)
    return f"{name} {sure}".strip()


@lru_cache(maxsize=4)
def _font(size: int) -> Any:
    from PIL import ImageFont

    for name in _FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
