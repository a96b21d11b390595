"""Sound specs for each skill that nbkit ships."""


def group(count, color, shape, position="center", size="large"):
    return {"count": count, "size": size, "color": color, "shape": shape, "position": position}


def chart(kind, title="Fruit sold", **values):
    return {"kind": kind, "title": title, "data": [{"label": key, "value": value} for key, value in values.items()]}


def edges(*links):
    return [{"from": start, "to": end, "label": label} for start, end, label in links]


def figure(kind, sides, **points):
    named = [{"label": label, "x": x, "y": y} for label, (x, y) in points.items()]
    return {"figure": kind, "points": named, "side_labels": sides}


def sets(**items):
    return {"sets": [{"name": name, "items": members} for name, members in items.items()]}


def vector(label, x, y, color):
    return {"label": label, "x": x, "y": y, "color": color}


def circuit(source, series=(), parallel=()):
    """Each part is its kind, and after a colon its label."""

    def part(text):
        kind, _, label = text.partition(":")
        return {"kind": kind, "label": label}

    return {"source": part(source), "series": list(map(part, series)), "parallel": list(map(part, parallel))}


SPECS = {
    "shapes": [
        {"shapes": [group(5, "red", "star")]},
        {"shapes": [group(3, "blue", "circle", "left"), group(1, "green", "square", "top right", "small")]},
    ],
    "table": [{"columns": ["City", "Rain (mm)", "Price"], "rows": [["Lisbon", "77", "$3"], ["Porto", "125", "$4"]]}],
    "chart": [
        chart("bar", Apples=12, Pears=7, Plums=19),
        chart("line", Jan=-2.5, Feb=1, Mar=6, Apr=4),
        chart("pie", Apples=12, Pears=7, Plums=19),
    ],
    "venn": [
        sets(Swims=["duck", "cod", "seal"], Flies=["duck", "owl"]),
        sets(Even=["2", "4", "6"], Prime=["2", "3", "5"], Small=["1", "2", "3", "4"]),
    ],
    "graph": [
        {"directed": False, "edges": edges(("A", "B", "3"), ("B", "C", "5"), ("C", "A", ""), ("C", "D", "1"))},
        {
            "directed": True,
            "edges": edges(("Lisbon", "Porto", "out"), ("Porto", "Lisbon", "back"), ("Porto", "Faro", "")),
        },
    ],
    "flow": [
        {
            "arrows": edges(
                ("Start", "Is it raining?", ""),
                ("Is it raining?", "Wait", "yes"),
                ("Is it raining?", "Go out", "no"),
                ("Wait", "Is it raining?", ""),
                ("Go out", "End", ""),
            )
        }
    ],
    "vectors": [{"vectors": [vector("a", 3, 4, "red"), vector("b", -2, 1, "blue")]}],
    "geometry": [
        figure("polygon", ["4", "5", "3"], A=(0, 0), B=(4, 0), C=(0, 3)),
        figure("circle", ["r = 5"], O=(0, 0), P=(3, 4)),
    ],
    "text": [{"lines": ["OPEN", "9 to 5, $3 or $4"]}],
    "formula": [{"lines": [r"x = \frac{-b \pm \sqrt{b^2 - 4ac}}{2a}", "a = 1"]}],
    "molecule": [{"name": "paracetamol", "smiles": "CC(=O)Nc1ccc(O)cc1"}],
    "circuit": [circuit("battery:9 V", ["switch", "resistor:R1"], ["bulb:L1", "capacitor:10 µF"])],
}
