"""Circuit diagrams, in schemdraw's symbols: a source, parts in series with it, and one group in parallel."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

from PIL.Image import Image

from nbkit.simit.drawing.canvas import blank, picture, shrink, wrapped, write
from nbkit.simit.drawing.isolated import Isolated
from nbkit.simit.skill import Skill
from nbkit.simit.specs import one_of, record, several, words

# Each kind's class in `schemdraw.elements`, and its options.
_SOURCES = {"battery": ("Battery", {"reverse": True}), "AC source": ("SourceSin", {})}
_PARTS = {
    "resistor": ("Resistor", {}),
    "capacitor": ("Capacitor", {}),
    "inductor": ("Inductor2", {}),
    "bulb": ("Lamp2", {}),
    "switch": ("Switch", {}),
    "closed switch": ("Switch", {"nc": True}),
    "diode": ("Diode", {}),
    "LED": ("LED", {}),
    "fuse": ("Fuse", {}),
    "motor": ("Motor", {}),
    "ammeter": ("MeterA", {}),
    "voltmeter": ("MeterV", {}),
}
# In schemdraw's units, in which a resistor is 1 long.
_STEP, _HEIGHT, _LABEL_GAP, _LABEL_WIDTH = 2.5, 4.0, 0.15, 1.3


class _Branch(NamedTuple):
    """It runs the way the current does. Without a part it is a wire."""

    start: tuple[float, float]
    end: tuple[float, float]
    part: dict[str, str] | None = None


def _branches(spec: dict[str, Any]) -> tuple[list[_Branch], list[tuple[float, float]]]:
    """The branches and their junctions. The source is on the left, and the parallel parts are rungs on the right."""
    series, rungs = list(spec["series"]), list(spec["parallel"])
    if not series and not rungs:
        raise ValueError("the source is joined to nothing; put a part in series or in parallel")
    if not rungs and len(series) > 1:  # the right side would be bare
        rungs = [series.pop(len(series) // 2)]
    half = (len(series) + 1) // 2
    first = max(half * _STEP, _STEP if len(rungs) > 1 else _HEIGHT)
    branches = [_Branch((0, 0), (0, _HEIGHT), spec["source"])]
    for parts, start, end, y in ((series[:half], 0.0, first, _HEIGHT), (series[half:], first, 0.0, 0.0)):
        row = parts or [None]
        stops = [(start + (end - start) * index / len(row), y) for index in range(len(row) + 1)]
        branches += [_Branch(*ends, part) for ends, part in zip(pairwise(stops), row, strict=True)]
    places = [first + index * _STEP for index in range(len(rungs) or 1)]
    branches += [_Branch((x, _HEIGHT), (x, 0), part) for x, part in zip(places, rungs or [None], strict=True)]
    branches += [_Branch((left, y), (right, y)) for left, right in pairwise(places) for y in (0, _HEIGHT)]
    return branches, [(x, y) for x in places[:-1] for y in (0, _HEIGHT)]


def _circuit(spec: dict[str, Any]) -> Image:
    import schemdraw

    branches, junctions = _branches(spec)
    width = max(branch.end[0] for branch in branches)
    side = width + 2 * (_LABEL_WIDTH + 1)
    axes = blank()
    axes.set(xlim=((width - side) / 2, (width + side) / 2), ylim=((_HEIGHT - side) / 2, (_HEIGHT + side) / 2))
    drawing, labels = schemdraw.Drawing(canvas=axes, fontsize=200 / side), []
    for branch in branches:
        name, options = (_SOURCES | _PARTS)[branch.part["kind"]] if branch.part else ("Line", {})
        element = getattr(schemdraw.elements, name)(**options).endpoints(branch.start, branch.end)
        drawing.add(element)
        if branch.part:
            box = element.get_bbox(transform=True, includetext=False)
            labels.append(_label(axes, branch, box, wrapped(branch.part["label"], 6)))
    for junction in junctions:
        drawing.add(schemdraw.elements.Dot(radius=0.1).at(junction))
    drawing.draw(show=False)
    shrink(labels, _LABEL_WIDTH / side, 0.2)
    return picture(axes)


def _label(axes: Any, branch: _Branch, box: Any, text: str) -> Any:
    """Next to the symbol's box, on the side away from the loop. schemdraw's own labels would be typeset."""
    (x0, y0), (x1, y1) = branch.start, branch.end
    if y0 == y1:
        y, align = (box.ymax + _LABEL_GAP, "bottom") if y0 else (box.ymin - _LABEL_GAP, "top")
        return write(axes, (x0 + x1) / 2, y, text, 20, va=align)
    x, align = (box.xmax + _LABEL_GAP, "left") if x0 else (box.xmin - _LABEL_GAP, "right")
    return write(axes, x, _HEIGHT / 2, text, 20, ha=align)


def _labelled(*kinds: str) -> Any:
    return record(kind=one_of(*kinds), label=words(10, fewest=0))


def _example(source: tuple[str, str], series: list[tuple[str, str]], parallel: list[tuple[str, str]]) -> dict[str, Any]:
    first, *parts = ({"kind": kind, "label": label} for kind, label in (source, *series, *parallel))
    return {"source": first, "series": parts[: len(series)], "parallel": parts[len(series) :]}


def circuit_skill() -> Skill:
    return Skill(
        name="circuit",
        description="an electric circuit diagram",
        schema=record(
            source=_labelled(*_SOURCES),
            series=several(_labelled(*_PARTS), 0, 4),
            parallel=several(_labelled(*_PARTS), 0, 4),
        ),
        draw=Isolated(_circuit, ("schemdraw",)),
        examples={
            "The image shows a 9 V battery with a switch and a bulb in series.": _example(
                ("battery", "9 V"), [("switch", ""), ("bulb", "")], []
            ),
            "The picture shows a 6 V battery with resistors of 2 Ω and 5 Ω in parallel.": _example(
                ("battery", "6 V"), [], [("resistor", "2 Ω"), ("resistor", "5 Ω")]
            ),
            "The image shows an AC source and a capacitor C1.": _example(("AC source", ""), [("capacitor", "C1")], []),
        },
    )
