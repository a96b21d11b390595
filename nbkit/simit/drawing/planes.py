"""Things on a plane: scenes of shapes, vectors and geometry."""

from __future__ import annotations

import math
from itertools import combinations
from typing import Any

import numpy as np
from PIL.Image import Image

from nbkit.simit.drawing.canvas import COLOUR, COLOURS, PALE, blank, framed, picture, write
from nbkit.simit.skill import Skill
from nbkit.simit.specs import one_of, record, several, whole, words

_PLACES = ("center", "left", "right", "top", "bottom", "top left", "top right", "bottom left", "bottom right")
_SIZES = {"small": 0.5, "medium": 0.75, "large": 1.0}
_CORNERS = {"triangle": 3, "square": 4, "diamond": 4, "pentagon": 5, "hexagon": 6, "star": 10, "circle": 120}


def _shapes(spec: dict[str, Any]) -> Image:
    """Each place is a cell of a grid, as large as the others allow. What is in it is packed, so nothing overlaps."""
    from matplotlib.patches import Polygon

    places: dict[tuple[int, int], list[dict[str, Any]]] = {}
    for index, group in enumerate(spec["shapes"]):
        if group in spec["shapes"][:index]:  # a small model repeats a group until the list is full
            continue
        place = group["position"]
        cell = (("right" in place) - ("left" in place), ("top" in place) - ("bottom" in place))
        places.setdefault(cell, []).extend([group] * group["count"])
    axes, middle = blank(low=-1.55, high=1.55), list(places) == [(0, 0)]
    crowded = any(max(abs(x0 - x1), abs(y0 - y1)) == 1 for (x0, y0), (x1, y1) in combinations(places, 2))
    span, reach = (2.4, 0.0) if middle else (1.0, 1.0) if crowded or (0, 0) in places else (1.4, 0.8)
    most_across = max(math.ceil(math.sqrt(len(groups))) for groups in places.values())
    step = span / most_across  # the same in every cell, so that sizes can be compared
    for (x, y), groups in places.items():
        across = math.ceil(math.sqrt(len(groups)))
        down = math.ceil(len(groups) / across)
        for index, group in enumerate(groups):
            row, column = divmod(index, across)
            in_row = min(across, len(groups) - row * across)
            centre = (x * reach + (column - (in_row - 1) / 2) * step, y * reach - (row - (down - 1) / 2) * step)
            outline = _outline(group["shape"]) * 0.45 * step * _SIZES[group["size"]] + centre
            axes.add_patch(Polygon(outline, facecolor=COLOURS[group["color"]], edgecolor="black", linewidth=1.2))
    return picture(axes)


def _outline(shape: str) -> Any:
    corners = np.arange(_CORNERS[shape])
    angles = corners * math.tau / len(corners) + (math.pi / 4 if shape == "square" else 0)
    radii = np.where(corners % 2, 0.42, 1) if shape == "star" else 1
    return np.column_stack([radii * np.sin(angles), radii * np.cos(angles)])


def _vectors(spec: dict[str, Any]) -> Image:
    reach = max(abs(vector[axis]) for vector in spec["vectors"] for axis in "xy")
    reach += 1 + reach // 4  # room for a label
    axes, ticks = framed((0.1, 0.08, 0.86, 0.86)), range(-reach, reach + 1)
    labels = [str(tick) if reach < 8 or tick % 2 == 0 else "" for tick in ticks]
    axes.set_xticks(ticks, labels)
    axes.set_yticks(ticks, labels)
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), axisbelow=True)
    axes.grid(visible=True, color="#dddddd", linewidth=0.8)
    axes.axhline(0, color="black", linewidth=1)
    axes.axvline(0, color="black", linewidth=1)
    for vector in spec["vectors"]:
        tip = np.array([vector["x"], vector["y"]])
        if not tip.any():
            raise ValueError(f"the vector {vector['label']} has no length")
        colour = COLOURS[vector["color"]]
        arrow = {"width": reach / 60, "head_width": reach / 16, "length_includes_head": True, "linewidth": 0.6}
        axes.arrow(0, 0, *tip, facecolor=colour, edgecolor="black", zorder=3, **arrow)
        x, y = tip * (1 + 0.11 * reach / np.hypot(*tip))
        write(axes, x, y, vector["label"], 17)
    return picture(axes)


def _geometry(spec: dict[str, Any]) -> Image:
    from matplotlib.patches import Circle, Polygon

    points = np.array([[point["x"], point["y"]] for point in spec["points"]], dtype=float)
    if len(np.unique(points, axis=0)) < len(points):
        raise ValueError("two of the points are in the same place")
    circle, radius = spec["figure"] == "circle", math.dist(*points[:2])
    if spec["figure"] == "polygon" and np.linalg.matrix_rank(points - points[0]) < 2:
        raise ValueError("a polygon needs three points that are not on one line")
    extent = np.vstack([points, points[0] - radius, points[0] + radius]) if circle else points
    points = (points - (extent.min(axis=0) + extent.max(axis=0)) / 2) / np.ptp(extent, axis=0).max()
    axes = blank(low=-0.72, high=0.72)
    style: dict[str, Any] = {"facecolor": PALE, "edgecolor": "black", "linewidth": 2}
    path = points[:2] if circle else points
    if circle:
        axes.add_patch(Circle(points[0], math.dist(*path), **style))
    elif spec["figure"] == "polygon":
        axes.add_patch(Polygon(points, **style))
        path = np.vstack([points, points[:1]])
    axes.plot(*path.T, color="black", linewidth=2)
    axes.plot(*points.T, "o", color="black", markersize=6)
    if len(spec["side_labels"]) >= len(path):
        raise ValueError(f"there are more side_labels than the {len(path) - 1} sides")
    for point, named in zip(points, spec["points"], strict=True):
        away = point - points.mean(axis=0)
        x, y = point + 0.08 * (away / np.hypot(*away) if away.any() else np.array([0, 1]))
        write(axes, x, y, named["label"], 19)
    for start, end, label in zip(path, path[1:], spec["side_labels"], strict=False):
        x, y = (start + end) / 2
        write(axes, x, y, label, 16, bbox={"facecolor": "white", "edgecolor": "none", "pad": 2})
    return picture(axes)


def _figure(figure: str, side_labels: list[str], **points: tuple[int, int]) -> dict[str, Any]:
    named = [{"label": label, "x": x, "y": y} for label, (x, y) in points.items()]
    return {"figure": figure, "points": named, "side_labels": side_labels}


# In the order of a description's words, and with what it may leave out last.
_GROUP = record(
    count=whole(1, 9), color=COLOUR, shape=one_of(*_CORNERS), size=one_of(*_SIZES), position=one_of(*_PLACES)
)
_SCENES = {
    "The image shows three purple triangles.": [(3, "purple", "triangle", "large", "center")],
    "The picture shows one small orange circle on the left of six black stars.": [
        (1, "orange", "circle", "small", "left"),
        (6, "black", "star", "large", "right"),
    ],
    "The picture shows two pink stars.": [(2, "pink", "star", "large", "center")],
    "The image shows eight gray squares.": [(8, "gray", "square", "large", "center")],
}
SHAPES = Skill(
    name="shapes",
    description="colored shapes to count, compare or locate",
    schema=record(shapes=several(_GROUP, 1, 5)),
    draw=_shapes,
    examples={
        scene: {"shapes": [dict(zip(_GROUP["properties"], group, strict=True)) for group in groups]}
        for scene, groups in _SCENES.items()
    },
)
VECTORS = Skill(
    name="vectors",
    description="arrows from the origin of a coordinate grid",
    schema=record(vectors=several(record(label=words(4), x=whole(-9, 9), y=whole(-9, 9), color=COLOUR), 1, 4)),
    draw=_vectors,
    examples={
        "The image shows one brown arrow that points up and to the right.": {
            "vectors": [{"label": "a", "x": 3, "y": 4, "color": "brown"}]
        },
        "The picture shows two vectors on a grid: a long pink p to the left, and a short gray q that points down.": {
            "vectors": [
                {"label": "p", "x": -7, "y": 1, "color": "pink"},
                {"label": "q", "x": 1, "y": -3, "color": "gray"},
            ]
        },
    },
)
GEOMETRY = Skill(
    name="geometry",
    description="a polygon, a line or a circle with labeled points and sides",
    schema=record(
        figure=one_of("polygon", "line", "circle"),
        points={
            **several(record(label=words(3), x=whole(-20, 20), y=whole(-20, 20)), 2, 8),
            "description": "in order; for a circle, its center and then a point on it",
        },
        side_labels=several(words(8, fewest=0), 0, 8),
    ),
    draw=_geometry,
    examples={
        "The image shows a triangle XYZ with sides of length 4, 5 and 3.": _figure(
            "polygon", ["4", "5", "3"], X=(0, 0), Y=(4, 0), Z=(0, 3)
        ),
        "The picture shows a circle with a radius of 6.": _figure("circle", ["6"], O=(0, 0), T=(6, 0)),
        "The image shows a rectangle that is 7 wide and 2 high.": _figure(
            "polygon", ["7", "2"], A=(0, 0), B=(7, 0), C=(7, 2), D=(0, 2)
        ),
    },
)
