"""Pictures inside an output. They are embedded, small, and carry no metadata."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbkit.media.images import encoded
from nbkit.views.markup import RULE, attribute, notes, styled, unstyled

if TYPE_CHECKING:
    from PIL.Image import Image

_FEW_COLOURS = 2048
_MOST_SHOWN = 12
LEFT_OUT = unstyled("<i>[A sanitized export holds no pictures.]</i>")


def fitted(size: tuple[int, int], side: int) -> tuple[int, int]:
    """`size`, scaled down if need be to fit in a square."""
    scale = min(1.0, side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def shrunk(image: Image, side: int) -> Image:
    """A copy that fits in a square, without its metadata."""
    from PIL.Image import Resampling

    small = image.resize(fitted(image.size, side), Resampling.LANCZOS, reducing_gap=3)
    small.info = {}
    return small


def data_url(image: Image, side: int) -> str:
    """An RGB image at no more than `side` pixels: a drawing as PNG, and a photograph as JPEG."""
    small = shrunk(image, side)
    if small.getcolors(_FEW_COLOURS):
        return f"data:image/png;base64,{encoded(small)}"
    return f"data:image/jpeg;base64,{encoded(small, 'JPEG', quality=82)}"


def gallery(images: Sequence[Image]) -> str:
    """Thumbnails, smaller the more there are."""
    side = 180 if len(images) == 1 else 116 if len(images) <= 4 else 76
    shown = [thumbnail(image, side, f"image {number}") for number, image in enumerate(images[:_MOST_SHOWN], 1)]
    rest = notes([f"and {len(images) - _MOST_SHOWN} more"]) if len(images) > _MOST_SHOWN else ""
    style = "flex:none;max-width:244px;display:flex;flex-wrap:wrap;gap:4px;align-items:flex-start"
    return f"<div style='{style}'>{''.join(shown)}{rest}</div>" if images else ""


def beside(pictures: str, body: str) -> str:
    """A gallery, with `body` to its right; or under it, on a narrow page."""
    if not pictures:
        return body
    row = "display:flex;flex-wrap:wrap;gap:8px 14px;align-items:flex-start"
    return f"<div style='{row}'>{pictures}<div style='flex:1 1 260px;min-width:0'>{body}</div></div>"


def thumbnail(image: Image, side: int, alt: str = "image") -> str:
    """An `<img>` of at most `side` CSS pixels, at 1.5× resolution for high-density screens."""
    width, height = fitted(image.size, side)
    element = (
        f"<img src='{data_url(image, side * 3 // 2)}' alt={attribute(alt)} width='{width}' height='{height}' "
        f"style='margin:0;border:1px solid {RULE};border-radius:4px;vertical-align:top'>"
    )
    return styled(element, inline=True) + unstyled("[image] ", inline=True)
