"""An overview of attention: a small map of every head, and the heads of well-known kinds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from nbkit.media.images import encoded
from nbkit.results.attention import Attention, attending, head_scores, heads_present
from nbkit.results.display import view_of
from nbkit.results.layered import MEDIA, Layers, Positions
from nbkit.results.patching import largest
from nbkit.views import grids, markup, selection
from nbkit.views.markup import BLUE, QUIET, View, block
from nbkit.views.report_parts import quiet

FIRST_TOKEN = "#888888"
"""Many heads rest on the first token, so the weight on it is grey, and the rest stands out."""
_MOST_SQUARES, _MOST_A_SIDE = 700_000, 48  # in all the maps, and along one
_MOST_READ = 40_000_000  # weights; beyond that, the maps are of a sample of the tokens
_MOST_HOVERED, _MOST_SCORED = 1100, 512
_MAP_PX, _AXIS_PX, _PAGE_PX = 66, 36, 900
_FEW_HEADS = 10
_LEVELS = 16
_KINDS = {
    "previous": "the previous token",
    "induction": "what followed an earlier copy (induction)",
    "own": "their own token",
}
_NOTABLE = 0.25


@view_of(Attention)
def attention_view(attention: Attention, *, layers: Layers = None, positions: Positions = None) -> View:
    rows, spans = selection.rows_of(attention, layers), selection.spans_of(attention, positions)
    sources = [span.start for span in spans if attention.tokens[span.start] != MEDIA]
    present = heads_present(attention)
    if not sources or not present[rows].any():
        reason = "These layers have no attention, or its weights are NaN."
        reason = reason if sources else "There are no weights from an image or a sound."
        return grids.figure(attention, "Attention", [grids.sentence(reason)], [])
    targets = selection.merged(attention, range(spans[-1].stop))
    scored = selection.spread(choosing := attending(attention, sources), _MOST_SCORED)
    scores = head_scores(attention, scored)
    heads = len(rows) * present.shape[1]

    def draw(squares: int) -> View:
        side = max(2, min(_MOST_A_SIDE, math.isqrt(squares // heads), 1600 // present.shape[1] - 2))
        read = selection.spread(sources, max(side, _MOST_READ // (heads * spans[-1].stop)))
        maps = [_maps(attention.weights[row], read, targets, side) for row in rows]
        about = "Each map is one head. Its rows are the tokens shown, and its columns all that they can look at."
        if len(targets) > side:
            about += " Neighbouring tokens share a square, which adds up its columns and averages its rows."
        if len(read) < len(sources) or len(scored) < len(choosing):
            about += " The maps or scores are of evenly spaced tokens; .to_frame() scores all."
        about += " For one head over the text, use .head(layer, head)."
        parts: list[grids.Part] = [
            _kinds(attention, rows, scores),
            grids.with_plain_form(_sheet(attention, rows, maps, scores), _in_place_of_maps(attention, rows, scores)),
            _legend(),
        ]
        return grids.figure(attention, "Attention", parts, [about, selection.left_out(attention, rows, spans)])

    return selection.within_size(draw, _MOST_SQUARES)


def _maps(weights: NDArray[np.float32], sources: list[int], targets: list[range], side: int) -> NDArray[np.uint8]:
    """One layer's heads as indices into the palette, of shape (heads, at most `side`, at most `side`)."""
    # The first token shares its column with no other.
    starts = [0, *(targets[1 + index].start for index in _bins(len(targets) - 1, side - 1))]
    columns = np.add.reduceat(weights[:, sources, : targets[-1].stop], starts, axis=2)
    ends = [*(tops := _bins(len(sources), side))[1:], len(sources)]
    pooled = np.add.reduceat(columns, tops, axis=1) / np.subtract(ends, tops)[:, None]
    levels = 1 + np.rint((_LEVELS - 1) * np.sqrt(np.clip(np.nan_to_num(pooled), 0, 1)))
    levels[..., 0] += _LEVELS
    ahead = np.array(starts) > np.array([sources[end - 1] for end in ends])[:, None]
    return np.where(np.isnan(pooled) | (ahead & (pooled == 0)), 0, levels).astype(np.uint8)


def _bins(count: int, most: int) -> range:
    """Where each of at most `most` stretches starts. They are equally long, since unequal sums would make stripes."""
    return range(0, count, math.ceil(count / most) or 1)


def _colour(level: float, *, first: bool) -> str:
    """`level` is from 0 to 1. Even no weight has a faint colour, which no value has not."""
    return f"{FIRST_TOKEN if first else BLUE}{round(14 + level * (140 if first else 241)):02x}"


def _strip(maps: NDArray[np.uint8]) -> str:
    """A layer's maps side by side, as the URL of a picture with about two pixels to the page's one."""
    from PIL import Image

    side = min(2 * _MAP_PX, max(1800 // len(maps), *maps.shape[1:]))
    down, across = (np.arange(side) * count // side for count in maps.shape[1:])
    gap = max(1, side // 24)
    padded = np.pad(maps[:, down][:, :, across], ((0, 0), (gap, gap), (gap, gap)))
    image = Image.fromarray(np.hstack(list(padded)))
    colours = [_colour(level / (_LEVELS - 1), first=first) for first in (False, True) for level in range(_LEVELS)]
    image.putpalette(bytes(4) + bytes.fromhex("".join(colours).replace("#", "")), "RGBA")
    return f"data:image/png;base64,{encoded(image)}"


def _sheet(
    attention: Attention, rows: list[int], maps: Sequence[NDArray[np.uint8]], scores: dict[str, NDArray[np.float64]]
) -> str:
    count = attention.weights.shape[1]
    share = f"width:{math.floor(1e5 / count) / 1e3}%"
    small = f"{QUIET};font-size:11px"

    def hover(row: int, head: int) -> str:
        known = [f"{name} {each[row, head]:.0%}" for name, each in scores.items() if not np.isnan(each[row, head])]
        title = markup.attribute(", ".join([f"head {attention.layers[row]}.{head}", *known]))
        return f"<span title={title} style='float:left;height:100%;{share}'></span>"

    def line(name: object, body: str) -> str:
        label = f"display:table-cell;width:{_AXIS_PX - 5}px;padding-right:5px;vertical-align:middle;text-align:right"
        cells = f"<div style='{label};{small};line-height:1'>{name}</div><div style='display:table-cell'>{body}</div>"
        return f"<div style='display:table-row'>{cells}</div>"

    def layer(row: int, each: NDArray[np.uint8]) -> str:
        if not each.any():
            return block("no attention weights", f"{small};margin:2px 0;{grids.ABSENT}")
        alt = f"the heads of layer {attention.layers[row]}"
        picture = f"<img src='{_strip(each)}' alt='{alt}' style='display:block;margin:0;width:100%'>"
        hovered = [head for head in range(count) if each[head].any() and len(rows) * count <= _MOST_HOVERED]
        over = "".join(hover(row, head) for head in hovered)
        cover = f"<div style='position:absolute;top:0;width:100%;height:100%'>{over}</div>"
        return f"<div style='position:relative'>{picture}{cover}</div>"

    step = 1 if count <= 16 else 2 if count <= 32 else 4
    tick = f"<span style='display:inline-block;text-align:center;{share}'>{{}}</span>".format
    ticks = block("".join(tick("" if head % step else head) for head in range(count)), f"{small};white-space:nowrap")
    top = line("", block("head", f"{small};text-align:center")) + line("layer", ticks)
    lines = [line(attention.layers[row], layer(row, each)) for row, each in zip(rows, maps, strict=True)]
    # A deep model with few heads is drawn in two halves, side by side where there is room.
    halved = count <= _FEW_HEADS and len(rows) > 16
    halves = [lines[: (len(rows) + 1) // 2], lines[(len(rows) + 1) // 2 :]] if halved else [lines]
    width = min(_AXIS_PX + _MAP_PX * count, _PAGE_PX // len(halves))
    box = f"<div style='display:inline-block;vertical-align:top;width:{width}px;max-width:100%'>{{}}</div>".format
    table = "<div style='display:table;table-layout:fixed;width:100%'>{}</div>".format
    return "".join(box(table(top + "".join(half))) for half in halves)


def _in_place_of_maps(attention: Attention, rows: list[int], scores: dict[str, NDArray[np.float64]]) -> str:
    columns = [
        [str(head), *("–" if math.isnan(share) else f"{100 * share:.0f}" for share in shares)]
        for head, shares in enumerate(scores["first"][rows].T.tolist())
    ]
    table = grids.banded(["layer / head", *(str(attention.layers[row]) for row in rows)], columns)
    return f"The maps need a notebook. Here is each head’s weight on the first token, in percent:\n{table}"


def weight_ramps(style: Callable[[float, bool], str]) -> list[str]:
    """For a legend. `style` takes a weight, and whether it is on the first token."""
    return [
        grids.ramp(name, [(f"{weight:.0%}", style(weight, first)) for weight in (0, 0.05, 0.25, 0.5, 1)])
        for name, first in (("weight", False), ("on the first token", True))
    ]


def _legend() -> str:
    return grids.legend(*weight_ramps(lambda weight, first: f"background:{_colour(math.sqrt(weight), first=first)}"))


def _kinds(attention: Attention, rows: list[int], scores: dict[str, NDArray[np.float64]]) -> View:
    lines = []
    for name, kind in _KINDS.items():
        values = scores[name][rows]
        cells = [cell for cell in largest(values, 5) if values[cell] >= _NOTABLE]
        if heads := [(f"{attention.layers[rows[row]]}.{head}", f"({values[row, head]:.0%})") for row, head in cells]:
            lines.append((f"Heads that look at {kind}:", heads))
    first = scores["first"][rows]
    resting = (
        "" if np.isnan(first).all() else f"On average, {np.nanmean(first):.0%} of the weight is on the first token."
    )
    html = [f"{kind} " + ", ".join(f"<b>{head}</b>\xa0{quiet(mean)}" for head, mean in heads) for kind, heads in lines]
    text = [f"{kind} " + ", ".join(map(" ".join, heads)) for kind, heads in lines]
    return View("".join(block(each, markup.SMALL) for each in [resting, *html]), "\n".join([resting, *text]).strip())
