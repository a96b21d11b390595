"""Things and how they relate: Venn diagrams, graphs and flow diagrams."""

from __future__ import annotations

from typing import Any

from PIL.Image import Image

from nbkit.simit.drawing.canvas import COLOURS, PALE, blank, picture, shrink, wrapped, write
from nbkit.simit.skill import Skill
from nbkit.simit.specs import record, several, words

_MOST_NODES = 8
_BEHIND_LABEL = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}


def _venn(spec: dict[str, Any]) -> Image:
    """The circles are all alike, and each region lists the items that are in just those sets."""
    from matplotlib_venn import venn2, venn3

    sets, axes = spec["sets"], blank()
    axes.set_position((0.0, 0.05, 1.0, 0.9) if len(sets) == 2 else (0.08, 0.08, 0.84, 0.84))
    colours = [COLOURS[name] for name in ("blue", "orange", "green")][: len(sets)]
    names, regions = [wrapped(each["name"], 10) for each in sets], 2 ** len(sets) - 1
    diagram = (venn2 if len(sets) == 2 else venn3)((1,) * regions, names, set_colors=colours, alpha=0.35, ax=axes)
    members: dict[str, list[str]] = {f"{region + 1:0{len(sets)}b}": [] for region in range(regions)}
    for item in dict.fromkeys(item for each in sets for item in each["items"]):
        members["".join(str(int(item in each["items"])) for each in sets)].append(wrapped(item, 12))
    for region, items in members.items():
        diagram.get_label_by_id(region).set(text="\n".join(items), fontsize=16)
    for label in diagram.set_labels:
        label.set(fontsize=17, weight="bold", **({"ha": "center"} if len(sets) == 3 else {}))
    shrink(diagram.subset_labels, *((0.25, 0.42) if len(sets) == 2 else (0.16, 0.17)))
    shrink(diagram.set_labels, 0.3, 0.1)
    return picture(axes)


def _graph(spec: dict[str, Any]) -> Image:
    import networkx as nx

    graph = _linked(nx.DiGraph() if spec["directed"] else nx.Graph(), spec["edges"])
    if len(graph) > _MOST_NODES:
        raise ValueError(f"there are {len(graph)} nodes, and {_MOST_NODES} fit; use the same names in several edges")
    places = nx.circular_layout(graph, scale=0.37, center=(0.5, 0.5))
    return _network(graph, places, "circle,pad=0.35", min(0.15, 1.3 / len(graph)), 0.12)


def _flow(spec: dict[str, Any]) -> Image:
    """From the top down, a row for each step. Steps that lead back to each other go in the order they came."""
    import networkx as nx

    graph, forward = _linked(nx.DiGraph(), spec["arrows"]), nx.DiGraph()
    forward.add_nodes_from(graph)
    for start, end in graph.edges:
        if not nx.has_path(forward, end, start):
            forward.add_edge(start, end)
    rows = list(nx.topological_generations(forward))
    places = {
        node: ((index + 0.5) / len(row), 1 - (down + 0.5) / len(rows))
        for down, row in enumerate(rows)
        for index, node in enumerate(row)
    }
    level = {node: down for down, row in enumerate(rows) for node in row}
    for start, end, edge in graph.edges(data=True):
        edge["bend"] = 0.5 * (level[end] != level[start] + 1)
    return _network(graph, places, "round,pad=0.4", min(0.4, 0.7 / max(map(len, rows))), 0.36 / len(rows))


def _linked(graph: Any, edges: list[dict[str, str]]) -> Any:
    for edge in edges:
        if edge["from"] == edge["to"]:
            raise ValueError(f"{edge['from']} is joined to itself; from and to must differ")
        graph.add_edge(edge["from"], edge["to"], label=edge["label"])
    return graph


def _network(graph: Any, places: Any, box: str, width: float, height: float) -> Image:
    """networkx's own drawing goes through pyplot, so it only gives the layout."""
    from matplotlib.patches import FancyArrowPatch

    axes, style = blank(), {"boxstyle": box, "facecolor": PALE, "edgecolor": "black", "linewidth": 1.5}
    nodes = {node: write(axes, x, y, wrapped(node, 14) or " ", 20, bbox=style) for node, (x, y) in places.items()}
    shrink(nodes.values(), width, height)
    for text in nodes.values():
        text.update_bbox_position_size(axes.figure.canvas.get_renderer())
    directed = graph.is_directed()
    for start, end, edge in graph.edges(data=True):
        bend = edge.get("bend", 0.2 * (directed and graph.has_edge(end, start)))
        ends = {"patchA": nodes[start].get_bbox_patch(), "patchB": nodes[end].get_bbox_patch()}
        looks: dict[str, Any] = {"arrowstyle": "-|>" if directed else "-", "connectionstyle": f"arc3,rad={bend}"}
        (x0, y0), (x1, y1) = places[start], places[end]
        axes.add_patch(FancyArrowPatch((x0, y0), (x1, y1), mutation_scale=20, color="black", lw=1.8, **ends, **looks))
        if label := wrapped(edge["label"], 10):
            x, y = (x0 + x1 + bend * (y1 - y0)) / 2, (y0 + y1 - bend * (x1 - x0)) / 2
            if abs(x1 - x0) < 0.01 and not bend:  # a short upright arrow would be hidden
                write(axes, x + 0.025, y, label, 14, ha="left")
            else:
                write(axes, x, y, label, 14, bbox=_BEHIND_LABEL)
    return picture(axes)


def _edges(name_length: int) -> Any:
    ends = {"from": words(name_length), "to": words(name_length)}
    return several(record(**ends, label=words(10, fewest=0)), 1, 8)


def _links(*links: tuple[str, str, str]) -> list[dict[str, str]]:
    return [{"from": start, "to": end, "label": label} for start, end, label in links]


VENN = Skill(
    name="venn",
    description="a Venn diagram of two or three sets",
    schema=record(sets=several(record(name=words(16), items=several(words(12), 1, 5)), 2, 3)),
    draw=_venn,
    examples={
        "The image shows a Venn diagram of what swims and what flies, with duck in both.": {
            "sets": [{"name": "Swims", "items": ["duck", "cod"]}, {"name": "Flies", "items": ["duck", "owl"]}]
        },
        "The picture shows two overlapping circles, Even and Prime, which share 2.": {
            "sets": [{"name": "Even", "items": ["2", "4"]}, {"name": "Prime", "items": ["2", "3", "5"]}]
        },
    },
)
GRAPH = Skill(
    name="graph",
    description="a network of nodes joined by edges",
    schema=record(directed={"type": "boolean"}, edges=_edges(8)),
    draw=_graph,
    examples={
        "The image shows a graph with the nodes X, Y and Z, and the weights 4 and 7.": {
            "directed": False,
            "edges": _links(("X", "Y", "4"), ("Y", "Z", "7")),
        },
        "The picture shows a network with arrows from Hub to Oslo, Rome and Bern.": {
            "directed": True,
            "edges": _links(("Hub", "Oslo", ""), ("Hub", "Rome", ""), ("Hub", "Bern", "")),
        },
    },
)
FLOW = Skill(
    name="flow",
    description="a flow diagram of steps joined by arrows",
    schema=record(arrows=_edges(24)),
    draw=_flow,
    examples={
        "The image shows a flow diagram with the steps Plan, Build and Test.": {
            "arrows": _links(("Plan", "Build", ""), ("Build", "Test", ""))
        },
        "The picture shows a flowchart: if it rains, wait, and if not, go out.": {
            "arrows": _links(("Rain?", "Wait", "yes"), ("Rain?", "Go out", "no"))
        },
    },
)
