"""Pictures inside an output. They are embedded, small, and carry no metadata."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbkit.core.images import encoded
from nbkit.results.views.markup import RULE, attribute

if TYPE_CHECKING:
    from PIL.Image import Image

_FEW_COLOURS = 2048


def fitted(size: tuple[int, int], side: int) -> tuple[int, int]:
    """`size`, scaled down if need be to fit in a square."""
    scale = min(1.0, side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def data_url(image: Image, side: int) -> str:
    """An RGB image at no more than `side` pixels: a drawing as PNG, and a photograph as JPEG."""
    from PIL.Image import Resampling

    small = image.resize(fitted(image.size, side), Resampling.LANCZOS, reducing_gap=3)
    if small.getcolors(_FEW_COLOURS):
        return f"data:image/png;base64,{encoded(small)}"
    return f"data:image/jpeg;base64,{encoded(small, 'JPEG', quality=82)}"


def thumbnail(image: Image, side: int, alt: str = "image") -> str:
    """An `<img>` of at most `side` CSS pixels, with half as many again for sharp screens."""
    width, height = fitted(image.size, side)
    return (
        f"<img src='{data_url(image, side * 3 // 2)}' alt={attribute(alt)} width='{width}' height='{height}' "
        f"style='margin:0;border:1px solid {RULE};border-radius:4px;vertical-align:top'>"
    )
