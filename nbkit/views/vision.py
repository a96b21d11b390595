"""A vision result: the picture with what was found drawn on it, and a list beside it."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from nbkit.results.display import view_of
from nbkit.results.vision import CVResult, CVResults
from nbkit.views import markup
from nbkit.views.annotations import annotated, colours, one_line, share_text
from nbkit.views.markup import BLUE, MONO, QUIET, RULE, View, attribute, block, counted, escape
from nbkit.views.pictures import LEFT_OUT, data_url, fitted
from nbkit.views.report_parts import footer_line, report, time_fact

_MARKED_SIDE, _PLAIN_SIDE = 500, 240  # CSS pixels
_MOST_ROWS = 20
_MOST_SELECTABLE, _MOST_SELECTABLE_HTML = 1000, 250_000
_MOST_TEXT = 20_000
_LONGEST_NAME = 48
_MOST_CELLS, _CELLS_A_ROW, _CELL_PX = 1024, 32, 9
_NEGATIVE, _POSITIVE = "59,142,208", "245,115,20"
_NOUNS = {"classify": "label", "detect": "object", "segment": "segment", "ocr": "line", "embed-image": "embedding"}


@view_of(CVResults, "annotated")
def annotated_image(results: CVResults) -> Any:
    return annotated(results.image, results, results.image.size, captions=True)


@view_of(CVResults)
def vision_view(results: CVResults, hints: Sequence[str] = ()) -> View:
    remarks = [*hints, *results.notes]
    parts = [part for part in (_text(results), _listing(results), _embedding(results)) if part]
    found = counted(len(results), _NOUNS.get(results.task, "result"))
    line = footer_line(results.model, ["{} × {}".format(*results.image.size), found, time_fact(results.profile)])
    # Inline blocks wrap in a narrow window, and unlike flex they survive in an untrusted notebook.
    column = "<div style='display:inline-block;vertical-align:top;margin:0 {}px 6px 0;max-width:{}'>{}</div>"
    beside = "".join(part.html for part in parts)
    # Long lines of text go under the picture, where they need not wrap.
    width = "100%" if results.text else f"{870 - _shown_size(results)[0]}px"
    body = column.format(18, "100%", markup.styled(_picture(results)) + LEFT_OUT) + column.format(0, width, beside)
    return report([markup.notes(remarks), body], [*remarks, *(part.text for part in parts)], line)


@view_of(CVResult)
def one_view(result: CVResult) -> View:
    """Apart from its image, only its fields can be shown."""
    known = {name: value for name, value in vars(result).items() if value is not None}
    shown = {
        name: f"array of shape {each.shape}" if hasattr(each, "shape") else str(each) for name, each in known.items()
    }
    return View(markup.card(markup.table([name, markup.escape(each)] for name, each in shown.items())), repr(result))


def _is_placed(result: CVResult) -> bool:
    return result.bbox is not None or result.mask is not None


def _shown_size(results: CVResults) -> tuple[int, int]:
    """A small image is enlarged, so that its labels can be read."""
    width, height = results.image.size
    side = _MARKED_SIDE if any(map(_is_placed, results)) else _PLAIN_SIDE
    return fitted((width * side, height * side), side)


def _picture(results: CVResults) -> str:
    width, height = _shown_size(results)
    sharp = (width * 3 // 2, height * 3 // 2)
    drawn = annotated(results.image, results, sharp, captions=False)
    alt = attribute(f"The image that {results.model.name} was given")
    spans = [_selectable(result, results.image.size) for result in results[:_MOST_SELECTABLE]]
    ends = accumulate(map(len, spans))
    lines = "".join(span for span, end in zip(spans, ends, strict=True) if end <= _MOST_SELECTABLE_HTML)
    return block(
        f"<img src='{data_url(drawn, max(sharp))}' alt={alt} width='{width}' height='{height}' "
        f"style='display:block;margin:0;width:100%;height:auto;border-radius:4px;outline:1px solid {RULE}'>{lines}",
        f"{MONO};position:relative;overflow:hidden;width:{width}px;max-width:100%;container-type:inline-size",
    )


def _selectable(result: CVResult, whole: tuple[int, int]) -> str:
    """Transparent text over its own box, stretched to fill it, so that the picture can be selected and searched."""
    if not result.text or result.bbox is None:
        return ""
    text = one_line(result.text, 400) or " "
    # In hundredths of the picture's width, so that they shrink with it.
    x, y, width, height = (100 * value / whole[0] for value in vars(result.bbox).values())
    tall = whole[0] / whole[1]
    ems = sum(1 if unicodedata.east_asian_width(character) in "WF" else 0.6 for character in text)
    size = min(0.8 * height, width / ems)
    place = f"position:absolute;left:{x:.1f}%;top:{y * tall:.1f}%;width:{width:.1f}%;height:{height * tall:.1f}%"
    spacing = (width - size * ems) / len(text)
    letters = f"font-size:{size:.2f}cqw;line-height:{height:.1f}cqw;letter-spacing:{spacing:.3f}cqw"
    title = text if result.confidence is None else f"{text}\n{share_text(result.confidence)}"
    style = f"{place};{letters};white-space:pre;overflow:hidden;color:transparent"
    return f"<span title={attribute(title)} style='{style}'>{escape(text)}\n</span>"


def _text(results: CVResults) -> View | None:
    if not (text := results.text):
        return None
    if len(text) > _MOST_TEXT:
        text = f"{text[:_MOST_TEXT]}… (the rest is in .text)"
    return View(block(escape(text), f"{MONO};font-size:13px;line-height:1.55;margin-bottom:8px"), text)


def _listing(results: CVResults) -> View | None:
    """Each result's name and confidence. It is also the legend of the picture's colours."""
    listed = [at for at, r in enumerate(results) if r.label is not None or r.confidence is not None or _is_placed(r)]
    if not listed:
        return None
    palette = colours(results)
    rows = [_row(at, results[at], palette[at]) for at in listed[:_MOST_ROWS]]
    rest = [f"and {len(listed) - len(rows):,} more, which to_frame() lists"] if len(listed) > len(rows) else []
    html = markup.table(cells for cells, _ in rows) + markup.notes(rest)
    if results.task == "ocr":
        html = markup.fold("Confidence of each line", html)
    return View(html, "\n".join([markup.aligned([words for _, words in rows]), *rest]))


def _row(index: int, result: CVResult, colour: str) -> tuple[list[str], list[str]]:
    """The cells in HTML and in plain text. A bar is the confidence, or else the share of the image."""
    whole = result.label or result.text or ""
    name, placed = one_line(whole, _LONGEST_NAME), _is_placed(result)
    area = None if result.mask is None else float(result.mask.mean())
    share = area if result.confidence is None else result.confidence
    figure = "" if share is None else share_text(share) + (" of the image" if result.confidence is None else "")
    where = "" if result.bbox is None else "x {:.0f}, y {:.0f}, {:.0f} × {:.0f}".format(*vars(result.bbox).values())
    swatch = f"<span style='display:inline-block;width:10px;height:10px;border-radius:2px;background-color:{colour}'>"
    key = f"<span style='white-space:pre'>{swatch}</span>  <span style='opacity:.6'>{index}</span></span>"
    title = attribute(f"{one_line(whole, 400)}\n{where}".strip())
    cells = [
        *([key] if placed else []),
        f"<span title={title} style='overflow-wrap:anywhere'>{escape(name)}</span>",
        "" if share is None else markup.bar(share, colour if placed else BLUE, width="90px" if placed else "220px"),
        f"<span style='white-space:pre'>{escape(figure)}</span>",
    ]
    return cells, [name, figure, where]


def _embedding(results: CVResults) -> View | None:
    """The first vector, as a grid with a cell for each value."""
    vector = next((result.embedding for result in results if result.embedding is not None), None)
    if vector is None:
        return None
    shown = vector[:_MOST_CELLS]
    reach = float(np.percentile(abs(shown), 98)) or 1.0
    grid = "\n".join(_cells(shown[at : at + _CELLS_A_ROW] / reach) for at in range(0, len(shown), _CELLS_A_ROW))
    summary = f"{counted(len(vector), 'dimension')}, length {np.linalg.norm(vector):.3g}"
    summary += f"; the first {len(shown):,} are shown" if len(shown) < len(vector) else ""
    legend = f"{-reach:.2g} {_cells(np.linspace(-1, 1, 9))} {reach:.2g}"
    drawn = block(grid, "font-size:0;line-height:0;margin-bottom:6px") + block(legend, QUIET)
    values = np.array2string(vector, precision=3, threshold=8)
    return View(markup.styled(drawn) + markup.unstyled(values) + block(summary, QUIET), f"{summary}\n{values}")


def _cells(values: Any) -> str:
    box = f"display:inline-block;width:{_CELL_PX}px;height:{_CELL_PX}px"
    return "".join(
        f"<i style='{box};background-color:rgba({_POSITIVE if value > 0 else _NEGATIVE},{min(abs(value), 1):.2f})'></i>"
        for value in values
    )
