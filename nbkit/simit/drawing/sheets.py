"""Words and numbers on a page: tables, charts and text cards."""

from __future__ import annotations

from typing import Any

from PIL.Image import Image

from nbkit.simit.drawing.canvas import COLOURS, PALE, blank, framed, picture, shrink, wrapped, write
from nbkit.simit.skill import Skill
from nbkit.simit.specs import one_of, record, several, words


def _table(spec: dict[str, Any]) -> Image:
    from matplotlib.patches import Rectangle

    rows, across = [spec["columns"], *spec["rows"]], len(spec["columns"])
    if any(len(row) != across for row in rows):
        raise ValueError(f"each row must have {across} cells, one for each column")
    axes, width, height, texts = blank(), 0.94 / across, min(0.15, 0.94 / len(rows)), []
    for down, row in enumerate(rows):
        for index, cell in enumerate(row):
            x, y = 0.03 + index * width, 0.5 + (len(rows) / 2 - down - 1) * height
            fill, weight = ("white", "normal") if down else (PALE, "bold")
            axes.add_patch(Rectangle((x, y), width, height, facecolor=fill, edgecolor="black", linewidth=1))
            texts.append(write(axes, x + width / 2, y + height / 2, wrapped(cell, 12), 20, weight=weight))
    shrink(texts, width * 0.9, height * 0.9)
    return picture(axes)


def _chart(spec: dict[str, Any]) -> Image:
    labels = [wrapped(point["label"], 10) for point in spec["data"]]
    values = [point["value"] for point in spec["data"]]
    axes = _pie(labels, values) if spec["kind"] == "pie" else _series(labels, values, spec["kind"])
    shrink([axes.figure.text(0.5, 0.95, wrapped(spec["title"], 40), fontsize=18, ha="center", va="center")], 0.94, 0.09)
    return picture(axes)


def _pie(labels: list[str], values: list[float]) -> Any:
    if min(values) <= 0:
        raise ValueError("every value in a pie chart must be above 0")
    axes, colours, names = blank(), list(COLOURS.values()), []
    axes.pie(values, colors=colours, startangle=90, counterclock=False, wedgeprops={"edgecolor": "white"})
    for index, (label, value) in enumerate(zip(labels, values, strict=True)):  # a key: thin slices have no room
        y = ((len(values) - 1) / 2 - index) * 0.38
        axes.plot(1.22, y, "s", color=colours[index], markersize=14)
        names.append(write(axes, 1.35, y, wrapped(f"{label}: {value:g}", 14), 16, ha="left"))
    axes.set(xlim=(-1.1, 2.5), ylim=(-1.7, 1.9))
    shrink(names, 0.3, 0.095)
    return axes


def _series(labels: list[str], values: list[float], kind: str) -> Any:
    axes, places = framed((0.17, 0.14, 0.79, 0.74)), range(len(values))
    if kind == "bar":
        axes.bar(places, values, color=COLOURS["blue"], linewidth=0)
    else:
        axes.plot(places, values, "o-", color=COLOURS["blue"], linewidth=2.5, markersize=8)
    axes.set_xticks(places, labels, fontsize=15)
    axes.margins(x=0.1, y=0.14)
    low, high = axes.get_ylim()
    ticks = [tick for tick in axes.get_yticks() if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick:.7g}" for tick in ticks])
    numbers = [
        write(axes, place, value + (high - low) * (-0.05 if value < 0 else 0.05), f"{value:g}", 15)
        for place, value in enumerate(values)
    ]
    shrink(axes.get_xticklabels(), 0.7 / len(values), 0.11)
    shrink(numbers, 0.7 / len(values), 0.1)
    return axes


def _text(spec: dict[str, Any]) -> Image:
    from matplotlib.patches import FancyBboxPatch

    if not (text := "\n".join(wrapped(line, 20) for line in spec["lines"]).strip()):
        raise ValueError("the lines are blank")
    axes = blank()
    axes.add_patch(FancyBboxPatch((0.08, 0.08), 0.84, 0.84, "round,pad=0.03", fc="#fffbe9", ec="black", linewidth=2))
    shrink([write(axes, 0.5, 0.5, text, 48, linespacing=1.4)], 0.8, 0.8)
    return picture(axes)


def _chart_spec(kind: str, title: str, **values: float) -> dict[str, Any]:
    return {"kind": kind, "title": title, "data": [{"label": key, "value": value} for key, value in values.items()]}


TABLE = Skill(
    name="table",
    description="a table with rows and columns",
    schema=record(columns=several(words(20), 1, 5), rows=several(several(words(20, fewest=0), 1, 5), 1, 7)),
    draw=_table,
    examples={
        "The image shows a table of cities and their rainfall.": {
            "columns": ["City", "Rainfall"],
            "rows": [["Lisbon", "77"], ["Oslo", "64"], ["Cairo", "2"]],
        },
        "The picture shows a price list with sizes, in which tea costs $3.": {
            "columns": ["Drink", "Size", "Price"],
            "rows": [["Tea", "Small", "$3"], ["Coffee", "Large", "$4"]],
        },
    },
)
CHART = Skill(
    name="chart",
    description="a bar, line or pie chart",
    schema=record(
        kind=one_of("bar", "line", "pie"),
        title=words(40, fewest=0),
        data=several(record(label=words(16), value={"type": "number", "minimum": -99999, "maximum": 99999}), 2, 8),
    ),
    draw=_chart,
    examples={
        "The image shows a bar chart of pets, with 9 dogs and 4 cats.": _chart_spec("bar", "Pets", dogs=9, cats=4),
        "The picture shows a pie chart of trips, in which bus has the largest share.": _chart_spec(
            "pie", "Trips", bus=55, car=30, bike=15
        ),
    },
)
TEXT = Skill(
    name="text",
    description="a sign, label or card with words on it",
    schema=record(lines=several(words(40), 1, 5)),
    draw=_text,
    examples={
        "The image shows a sign that says NO PARKING.": {"lines": ["NO PARKING"]},
        "The picture shows a ticket to Rome, for seat 14.": {"lines": ["Ticket to Rome", "Seat 14"]},
    },
)
