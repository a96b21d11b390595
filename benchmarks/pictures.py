"""Generated pictures of nine kinds, each with a question and its answer, and a true and a false description."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from random import Random
from typing import Any, NamedTuple

from nbkit.simit import skills

_NUMBERS = ["zero", "one", "two", "three", "four", "five"]
_COLOURS = ["red", "blue", "green", "yellow", "purple", "orange"]
_NAMES = ["Anna", "Ben", "Carla", "David", "Emma", "Felix", "Grace", "Hugo", "Iris", "Jonas"]
_FRUIT = ["apple", "pear", "plum", "mango", "lemon", "cherry", "grape", "melon", "peach", "lime"]
_STEPS = ["Wash", "Cut", "Mix", "Bake", "Cool", "Pack", "Weigh", "Label", "Ship", "Store"]
_SHOPS = ["BAKERY", "LIBRARY", "MUSEUM", "PHARMACY", "GARAGE", "MARKET", "CINEMA", "GALLERY"]


class Scene(NamedTuple):
    """`shown` describes the picture. `altered` is the same sentence with one fact changed."""

    spec: dict[str, Any]
    questions: list[tuple[str, int | str]]
    shown: str
    altered: str


class Question(NamedTuple):
    kind: str
    image: Any
    text: str
    answer: str
    true_description: str
    false_description: str


def question(split: str, number: int) -> Question:
    """The kinds take turns, as do each kind's questions. Each `split` has its own random pictures."""
    turn, place = divmod(number, len(KINDS))
    kind = list(KINDS)[place]
    scene = KINDS[kind](Random(f"{split}/{number}"))
    text, answer = scene.questions[turn % len(scene.questions)]
    text += " Answer with a number." if isinstance(answer, int) else " Answer with one word."
    descriptions = (f"The image shows {words}." for words in (scene.shown, scene.altered))
    return Question(kind, skills()[kind].draw(scene.spec), text, str(answer), *descriptions)


def _shapes(random: Random) -> Scene:
    colours, shapes = random.sample(_COLOURS, 3), random.sample(["circle", "square", "triangle", "star"], 2)
    counts, sides = [random.randint(2, 5) for _ in shapes], random.sample(["left", "right"], 2)
    groups = [
        {"count": count, "color": colour, "shape": shape, "size": "large", "position": side}
        for count, colour, shape, side in zip(counts, colours, shapes, sides, strict=False)
    ]
    questions: list[tuple[str, int | str]] = [
        (f"How many {shapes[0]}s are there?", counts[0]),
        (f"Are the {shapes[0]}s on the left or the right?", sides[0]),
        ("How many shapes are there in total?", sum(counts)),
    ]
    words = f"{_NUMBERS[counts[0]]} {{}} {shapes[0]}s and {_NUMBERS[counts[1]]} {colours[1]} {shapes[1]}s"
    return Scene({"shapes": groups}, questions, words.format(colours[0]), words.format(colours[2]))


def _table(random: Random) -> Scene:
    names = random.sample(_NAMES, random.randint(3, 5))
    ages, scores = random.sample(range(20, 60), len(names)), random.sample(range(60, 100), len(names))
    rows, at = [list(map(str, row)) for row in zip(names, ages, scores, strict=True)], random.randrange(len(names))
    questions: list[tuple[str, int | str]] = [
        (f"What is {names[at]}'s score?", scores[at]),
        ("Who is the oldest?", names[ages.index(max(ages))]),
        ("How many people are in the table?", len(names)),
    ]
    words = f"a table of names, ages and scores, in which {names[at]} is {{}} years old"
    spec = {"columns": ["Name", "Age", "Score"], "rows": rows}
    return Scene(spec, questions, words.format(ages[at]), words.format(random.randint(10, 19)))


def _chart(random: Random) -> Scene:
    labels, kind = random.sample(_FRUIT, random.randint(3, 5)), random.choice(["bar", "line", "pie"])
    values = random.sample(range(2, 30), len(labels))
    least, most = labels[values.index(min(values))], labels[values.index(max(values))]
    data = [{"label": label, "value": value} for label, value in zip(labels, values, strict=True)]
    questions: list[tuple[str, int | str]] = [
        (f"What is the value for {labels[1]}?", values[1]),
        ("Which fruit sold the least?", least),
        (f"What is the sum of {labels[0]} and {labels[2]}?", values[0] + values[2]),
    ]
    words = f"a {kind} chart of fruit sold, in which {{}} has the highest value"
    return Scene({"kind": kind, "title": "Fruit sold", "data": data}, questions, *map(words.format, (most, least)))


def _venn(random: Random) -> Scene:
    names, (both, *rest) = random.sample(_NAMES, 2), random.sample(_FRUIT, 7)
    own = [rest[: random.randint(1, 3)], rest[3 : 3 + random.randint(1, 3)]]
    sets = [{"name": name, "items": [both, *items]} for name, items in zip(names, own, strict=True)]
    side = random.randrange(2)
    questions: list[tuple[str, int | str]] = [
        ("Which fruit is in both sets?", both),
        (f"Whose set has {own[side][0]}?", names[side]),
        ("How many fruits are there in total?", 1 + sum(map(len, own))),
    ]
    words = f"a Venn diagram of {names[0]} and {names[1]}, with {{}} in both sets"
    return Scene({"sets": sets}, questions, words.format(both), words.format(own[side][0]))


def _graph(random: Random) -> Scene:
    """A tree, so the last node has one neighbour."""
    *nodes, absent = random.sample("BCDEFGHK", random.randint(4, 7))
    weights = random.sample(range(1, 10), len(nodes) - 1)
    links = [(random.choice(nodes[: at + 1]), nodes[at + 1], weight) for at, weight in enumerate(weights)]
    edges = [{"from": start, "to": end, "label": str(weight)} for start, end, weight in links]
    start, end, weight = links[-1]
    questions: list[tuple[str, int | str]] = [
        ("How many nodes are there?", len(nodes)),
        (f"What is the weight of the edge between {start} and {end}?", weight),
        (f"Which node is joined to {end}?", start),
    ]
    words = f"a graph with the nodes {', '.join(nodes[:-1])} and {{}}"
    return Scene({"directed": False, "edges": edges}, questions, words.format(end), words.format(absent))


def _flow(random: Random) -> Scene:
    steps = random.sample(_STEPS, random.randint(3, 5))
    arrows = [{"from": start, "to": end, "label": ""} for start, end in pairwise(steps)]
    at = random.randrange(len(arrows))
    questions: list[tuple[str, int | str]] = [
        (f"Which step comes right after {steps[at]}?", steps[at + 1]),
        ("How many steps are there?", len(steps)),
        (f"Which step comes right before {steps[at + 1]}?", steps[at]),
    ]
    words = "a flow diagram that starts with {} and ends with {}"
    return Scene({"arrows": arrows}, questions, words.format(steps[0], steps[-1]), words.format(steps[-1], steps[0]))


def _vectors(random: Random) -> Scene:
    *colours, absent = random.sample(_COLOURS, random.randint(3, 5))
    ways, lengths = random.sample([(1, 1), (1, -1), (-1, 1), (-1, -1)], 4), random.sample([2, 4, 6, 8], len(colours))
    vectors = [
        {"label": label, "x": x * length, "y": y * random.randint(length - 1, length), "color": colour}
        for label, (x, y), length, colour in zip("uvwz", ways, lengths, colours, strict=False)
    ]
    questions: list[tuple[str, int | str]] = [
        ("How many arrows are there?", len(vectors)),
        ("What color is the longest arrow?", colours[lengths.index(max(lengths))]),
        (f"Does the {colours[0]} arrow point up or down?", "up" if ways[0][1] > 0 else "down"),
    ]
    words = f"{_NUMBERS[len(vectors)]} arrows on a grid, one of which is {{}}"
    return Scene({"vectors": vectors}, questions, words.format(colours[0]), words.format(absent))


def _geometry(random: Random) -> Scene:
    width, height = random.sample(range(4, 13), 2)
    triangle, letters = random.random() < 0.5, random.choice(["ABCD", "PQRS", "KLMN", "EFGH"])
    corners = [(0, 0), (width, 0), (width, height), (0, height)][: 4 - triangle]
    points = [{"label": label, "x": x, "y": y} for label, (x, y) in zip(letters, corners, strict=False)]
    spec = {"figure": "polygon", "points": points, "side_labels": [str(width), str(height)]}
    questions: list[tuple[str, int | str]] = [
        (f"How long is side {letters[:2]}?", width),
        ("How many corners does the figure have?", len(corners)),
        (f"How long is side {letters[1:3]}?", height),
    ]
    words, names = f"a {{}} with sides of length {width} and {height}", ["rectangle", "triangle"]
    return Scene(spec, questions, words.format(names[triangle]), words.format(names[not triangle]))


def _text(random: Random) -> Scene:
    (shop, other), opens, closes = random.sample(_SHOPS, 2), random.randint(6, 11), random.randint(1, 5)
    room = random.randint(12, 99)
    lines = [shop, f"Open {opens} am to {closes} pm", f"Room {room}"]
    questions: list[tuple[str, int | str]] = [
        ("Which room is it?", room),
        ("At what hour does it close?", closes),
        ("How many letters are in the first word?", len(shop)),
    ]
    words = "a sign that says {}, with its opening hours"
    return Scene({"lines": lines}, questions, words.format(shop), words.format(other))


KINDS: dict[str, Callable[[Random], Scene]] = {
    make.__name__.lstrip("_"): make
    for make in (_shapes, _table, _chart, _venn, _graph, _flow, _vectors, _geometry, _text)
}
