"""A white square to draw on, which neither reads the notebook's colours and fonts nor changes them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import Any

from PIL.Image import Image, frombuffer

from nbkit.simit.specs import one_of

SIDE = 512
COLOURS = {
    "red": "#d62728",
    "blue": "#1f63d0",
    "green": "#2ca02c",
    "yellow": "#f5d000",
    "orange": "#ff7f0e",
    "purple": "#8e44ad",
    "pink": "#f78fc0",
    "brown": "#8c564b",
    "gray": "#8a8a8a",
    "black": "#000000",
    "white": "#ffffff",
}
COLOUR = one_of(*COLOURS)
PALE = "#dbe9f8"
_DPI = 100


def blank(*, low: float = 0, high: float = 1) -> Any:
    """Axes that fill a new figure and show nothing, from `low` to `high` both ways."""
    axes = _figure().add_axes((0, 0, 1, 1), xlim=(low, high), ylim=(low, high))
    axes.set_axis_off()
    return axes


def framed(box: tuple[float, float, float, float]) -> Any:
    """Axes with ticks, in this part of a new figure."""
    axes = _figure().add_axes(box, facecolor="white")
    axes.tick_params(colors="black", labelsize=12)
    axes.grid(visible=False)
    for spine in axes.spines.values():
        spine.set(color="black", linewidth=1, visible=True)
    return axes


def write(axes: Any, x: float, y: float, text: str, size: float, **style: Any) -> Any:
    return axes.text(x, y, text, fontsize=size, **{"ha": "center", "va": "center", **style})


def wrapped(text: str, width: int) -> str:
    """A word or a number is cut only if it is far too long to shrink."""
    words = (part for word in text.split() for part in textwrap.wrap(word, 2 * width, break_on_hyphens=False))
    return "\n".join(textwrap.wrap(" ".join(words), width, break_long_words=False, break_on_hyphens=False))


def shrink(texts: Iterable[Any], width: float, height: float) -> None:
    """Scale texts down together, until each fits in this share of the picture."""
    boxes = {text: _plain(text).get_window_extent() for text in texts}
    over = max([1, *(max(box.width / width, box.height / height) / SIDE for box in boxes.values())])
    for text in boxes:
        text.set_fontsize(text.get_fontsize() / over)


def picture(axes: Any) -> Image:
    from matplotlib.text import Text

    for text in axes.figure.findobj(Text):
        _plain(text)
    axes.figure.canvas.draw()
    return frombuffer("RGBA", (SIDE, SIDE), axes.figure.canvas.buffer_rgba()).convert("RGB")


def _figure() -> Any:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(figsize=(SIDE / _DPI, SIDE / _DPI), dpi=_DPI, facecolor="white")
    figure.set_layout_engine("none")
    FigureCanvasAgg(figure)
    return figure


def _plain(text: Any) -> Any:
    """A model's text is never typeset. A character that would come out as an empty box is a fault in the spec."""
    from matplotlib.font_manager import findfont, get_font

    text.set(parse_math=False, usetex=False, color="black", fontfamily="DejaVu Sans")
    font = get_font(findfont(text.get_fontproperties()))
    if missing := [char for char in text.get_text() if char != "\n" and not font.get_char_index(ord(char))]:
        raise ValueError(f"the font has no {missing[0]!a}; use Latin, Greek or Cyrillic letters")
    return text
