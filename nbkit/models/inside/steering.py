"""Finding a direction in the residual stream, and checking the changes that make a variant."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from nbkit.core import checks, progress
from nbkit.core.errors import InputError
from nbkit.decoding.captures import Capture, Chunk
from nbkit.decoding.context import HeadsOff, Steering, overflow_cure
from nbkit.decoding.jobs import Job
from nbkit.decoding.multimodal import tile_at
from nbkit.models.inside.inspector import Inspector, Text
from nbkit.models.window import job_window, require_completed
from nbkit.results.direction import Direction
from nbkit.results.generation import Generation
from nbkit.views.live import passing_progress

MAX_STRENGTH = 1e6
_SAME_MODEL = 0.5  # the cosine of two signatures: near 1 across engines and quantizations, and near 0 across models


def find_direction(inspector: Inspector, toward: object, away: object, layer: object) -> Direction:
    chosen = inspector.anatomy.layers // 2 if layer is None else inspector.layer(layer)
    sides = _texts(inspector, "toward", toward), _texts(inspector, "away", away)
    means, norms = np.zeros((2, inspector.anatomy.width)), np.zeros(2)
    ended: list[Job] = []
    total = sum(map(len, sides))

    def add(side: int, weight: float, chunk: Chunk) -> None:
        for stream in chunk.layers:
            rows = stream[chunk.start == 0 :].astype(np.float64)
            means[side] += weight * rows.sum(axis=0)
            norms[side] += weight * np.linalg.norm(rows, axis=1).sum()

    def end(job: Job) -> None:
        require_completed(job)
        ended.append(job)

    def report() -> None:
        if len(ended) >= 8:
            progress.report(progress.Progress(f"Reading {total:,} texts", len(ended), total))

    with passing_progress(), job_window(1, report) as window:  # one at a time, so that the sums have one order
        for side, text in window.paced((side, text) for side, texts in enumerate(sides) for text in texts):
            reduce = partial(add, side, 1 / (len(sides[side]) * _counted(text)))
            capture = Capture("stream", (chosen,), len(text.ids))
            window.add(inspector.runner.start_capturing(text.ids, capture, reduce), end)
    if not np.isfinite(means).all():
        cure = overflow_cure(inspector.runner.context)
        raise InputError(f"The model's stream after layer {chosen} is NaN or infinite. {cure}")
    return Direction(
        vector=(means[0] - means[1]).astype(np.float32),
        layer=chosen,
        model=inspector.runner.info,
        stream_norm=float(norms.mean()),
        _signature=inspector.signatures[chosen].copy(),
    )


def _counted(text: Text) -> int:
    """The first position is left out: many models park a huge activation there, whatever the text."""
    return sum(not tile_at(text.ids, at) for at in range(1, len(text.ids)))


def _texts(inspector: Inspector, name: str, texts: Any) -> list[Text]:
    if isinstance(texts, (str, Generation)):
        texts = [texts]
    if isinstance(texts, (bytes, Mapping)) or hasattr(texts, "columns") or not isinstance(texts, Iterable):
        checks.refuse(name, "a list of texts", texts)
    read = [inspector.read(text, f"Text {number} of {name}") for number, text in enumerate(texts, 1)]
    if not read:
        raise InputError(f"{name} has no texts. Give at least one.")
    for number, text in enumerate(read, 1):
        if not _counted(text):
            raise InputError(
                f"Text {number} of {name} is the one token {text.tokens[0]!r}, and a direction leaves out each "
                "text's first position. Use a longer text, such as a sentence with that word."
            )
    return read


def checked_steering(inspector: Inspector, direction: object, strength: object) -> Steering:
    if not isinstance(direction, Direction):
        checks.refuse("direction", "a Direction, from the model's direction()", direction)
    anatomy, here = inspector.anatomy, inspector.runner.info
    fits = len(direction.vector) == anatomy.width
    if direction.model is None:
        if not fits:
            raise InputError(
                f"That direction has {len(direction.vector):,} numbers, and the stream of {here.name} has "
                f"{anatomy.width:,}. Use a vector from this model."
            )
    elif not (fits and direction.layer < anatomy.layers and _same_stream(inspector, direction)):
        raise InputError(
            f"That direction is from another model, {direction.model.source}, and means nothing in the stream of "
            f"{here.source}. Find it again with this model's direction()."
        )
    checked = checks.real("strength", strength, -MAX_STRENGTH, MAX_STRENGTH)
    return Steering(inspector.layer(direction.layer), direction.vector.tobytes(), checked)


def _same_stream(inspector: Inspector, direction: Direction) -> bool:
    theirs, ours = direction._signature, inspector.signatures[direction.layer]  # noqa: SLF001
    return theirs is None or bool(theirs @ ours >= _SAME_MODEL * np.linalg.norm(theirs) * np.linalg.norm(ours))


def checked_heads(inspector: Inspector, heads: object) -> HeadsOff:
    inspector.require_attention()
    wanted, name = "a list of (layer, head) pairs, such as [(9, 6), (9, 9)]", inspector.runner.info.name
    if isinstance(heads, (str, bytes, Mapping)) or not isinstance(heads, Iterable):
        checks.refuse("heads", wanted, heads)
    chosen = set()
    for each in heads:
        pair = each.tolist() if isinstance(each, np.ndarray) else each
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            checks.refuse("heads", wanted, heads)
        if not (count := inspector.anatomy.heads[layer := inspector.layer(pair[0])]):
            others = ", ".join(str(at) for at, has in enumerate(inspector.anatomy.heads) if has)
            raise InputError(f"Layer {layer} of {name} has no attention heads. These layers have: {others}.")
        chosen.add((layer, checks.whole(f"A head in layer {layer} of {name}", pair[1], 0, count - 1)))
    return HeadsOff(frozenset(chosen))
