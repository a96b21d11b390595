"""The explorer's look inside: the lens and the attention at the position that predicted one token."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from nbkit.core.errors import InputError
from nbkit.core.interrupts import POLL_S
from nbkit.core.tokens import StopReason
from nbkit.decoding.captures import Capture, Floats, Reduce
from nbkit.decoding.jobs import Job
from nbkit.decoding.multimodal import tile_at
from nbkit.models.base import client_of
from nbkit.models.client import LLMClient
from nbkit.models.inside.activations import read_attention
from nbkit.models.inside.inspector import Inspector, can_inspect
from nbkit.models.inside.lens import read_lens
from nbkit.models.llm import LLM
from nbkit.results.generation import Generation
from nbkit.views.labels import token_label
from nbkit.views.markup import visible
from nbkit.widgets.base import described

_MOST_WEIGHTS = 400
_STRONGEST = 5
_LEAST_SCALE = 0.02  # or a head that rests on the first token would seem to look hard at some other

Place = tuple[int, int]
"""A branch, and a token in it."""


class Inside:
    """Answers the page's latest request on a thread of its own, so that the alternatives never wait for it."""

    def __init__(self, llm: LLM, send: Callable[[dict[str, Any]], object]) -> None:
        self._llm, self._send = llm, send
        self._request: dict[str, Any] | None = None
        self._wanted: Place | None = None
        self._job: Job | None = None
        self._reading: tuple[Place, _Reading] | None = None
        self._thread = ThreadPoolExecutor(1, "nbkit-inside")

    def ask(self, request: dict[str, Any], gen: Generation) -> None:
        """The request has a place, a `layer` and a `head`, and the `parts` that the page lacks."""
        place = request["branch"], request["at"]
        self.move_to(place if request["parts"] else None)
        self._request = request
        self._thread.submit(self._answer, request, place, gen)

    def move_to(self, place: Place | None) -> None:
        """Drop the work for any other place."""
        if place != self._wanted:
            self._wanted = self._request = None
            if job := self._job:
                job.cancel()
            self._wanted = place

    def _answer(self, request: dict[str, Any], place: Place, gen: Generation) -> None:
        for part in request["parts"]:
            if request is not self._request:
                return
            try:
                found = self._part(part, request, place, gen)
            except CancelledError:
                return
            except Exception as error:
                found = {"problem": described(error)}
            self._send({"type": "inside", "part": part, "branch": place[0], "at": place[1], **found})
            if "problem" in found:
                return

    def _part(self, part: str, request: dict[str, Any], place: Place, gen: Generation) -> dict[str, Any]:
        if self._reading is None or self._reading[0] != place:
            inspector = _QuietInspector(client_of(self._llm), lambda job: self._wait(job, place))
            self._reading = place, _Reading(inspector, gen, place[1])
        reading = self._reading[1]
        if part == "attention":
            return reading.attention(request["layer"], request["head"])
        return reading.prompt() if part == "prompt" else reading.lens

    def _wait(self, job: Job, place: Place) -> None:
        self._job = job
        while self._wanted == place and not job.wait(POLL_S):
            pass
        job.cancel()
        if job.stop_reason == StopReason.COMPLETED:
            return
        client_of(self._llm).runner()  # it may have been closed
        raise job.error or CancelledError()


def has_room(llm: LLM, gen: Generation) -> bool:
    """Whether the KV cache of a look inside fits beside that of the answer, which it would otherwise push out."""
    client = client_of(llm)
    alone = (loaded_as := client.root.loaded_as) is not None and loaded_as[1].n_seq_max == 1
    fits = 2 * (len(gen.prompt_ids or ()) + len(gen.tokens)) <= client.engine_runner().cache_use()[1]
    return not can_inspect(client) or (fits and not alone)


class _QuietInspector(Inspector):
    """Off the kernel's thread, there is no cell in which to show progress, and no interrupt to stop it."""

    def __init__(self, client: LLMClient, wait: Callable[[Job], None]) -> None:
        self._wait = wait
        super().__init__(client)

    def capture(self, ids: list[int], capture: Capture, reduce: Reduce, first: int = 0) -> None:
        self._wait(self.runner.start_capturing(ids, capture, reduce, first))


class _Reading:
    """What precedes token `at` of an answer, in pieces: a piece is a token, or a stretch of an image or a sound."""

    def __init__(self, inspector: Inspector, gen: Generation, at: int) -> None:
        self._inspector, self._token, self._at = inspector, gen.tokens[at].id, at
        self._text = inspector.read(replace(gen, tokens=gen.tokens[:at]))
        self._layers, self._last = inspector.layers(None), len(self._text.ids) - 1
        media = np.array([tile_at(self._text.ids, index) is not None for index in range(self._last + 1)])
        if media[-1]:
            raise InputError("This token directly follows an image or a sound, which has no lens. Pick a later one.")
        self._starts = np.flatnonzero(~(media & np.roll(media, 1)))
        self._is_media = media[self._starts]
        self._medium = "media" if gen.images and gen.audio else "audio" if gen.audio else "image"

    def prompt(self) -> dict[str, Any]:
        """Each layer's heads, and the prompt's pieces. A character that is split goes with its last token."""
        decode, piece = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode, self._inspector.runner.piece
        pieces = [
            self._label(index) if self._is_media[index] else visible(decode(piece(self._text.ids[start])))
            for index, start in enumerate(self._starts[: len(self._starts) - self._at])
        ]
        return {"heads": self._inspector.anatomy.heads, "pieces": pieces, "media": self._is_media.nonzero()[0].tolist()}

    @cached_property
    def lens(self) -> dict[str, Any]:
        lens = read_lens(self._inspector, self._text, self._layers, self._token, first=self._last)
        shares = _shares(np.exp([lens.top_logprobs[:, 0, 0], lens.logprobs[:, 0]]))
        rows = zip(map(token_label, lens.top_tokens[:, 0, 0]), *shares, lens.ranks[:, 0].tolist(), strict=True)
        return {"token": token_label(lens.targets[0]), "after": token_label(lens.tokens[0]), "rows": list(rows)}

    def attention(self, layer: int | None, head: int | None) -> dict[str, Any]:
        """One head's largest weights by piece, or the mean of a layer's. `scale` is the weight of a full tint."""
        heads = self._inspector.anatomy.heads
        self._inspector.require_attention()
        if layer is None:
            layer = min(itertools.compress(self._layers, heads), key=lambda each: abs(each - len(heads) // 2))
        if not heads[layer]:
            return {"layer": layer, "head": None, "weights": []}
        head = head if head is not None and head < heads[layer] else None
        row = self._weights[layer, : heads[layer]].mean(axis=0) if head is None else self._weights[layer, head]
        largest = np.argsort(-row, kind="stable")[: min(_MOST_WEIGHTS, np.count_nonzero(row))].tolist()
        return {
            "layer": layer,
            "head": head,
            "weights": list(zip(largest, _shares(row[largest]), strict=True)),
            "labels": [self._label(index) for index in largest[:_STRONGEST]],
            "scale": float(row[1:][~self._is_media[1:]].max(initial=_LEAST_SCALE)),
        }

    @cached_property
    def _weights(self) -> Floats:
        """(layers, heads, pieces)"""
        weights = read_attention(self._inspector, self._text, self._layers, first=self._last)
        return np.add.reduceat(weights[:, :, 0], self._starts, axis=-1)

    def _label(self, index: int) -> str:
        start = self._starts[index]
        if self._is_media[index]:
            return f"{self._medium}, {self._starts[index + 1] - start} tokens"
        return token_label(self._text.tokens[start])


def _shares(values: Any) -> Any:
    """As lists, with no more digits than the page has a use for."""
    if np.isnan(values).any():
        raise InputError("The model's numbers are NaN here. Load it in float32, or steer it less strongly.")
    return np.vectorize(lambda value: float(f"{value:.4g}"))(values).tolist()
