"""The edge of looking inside: texts, layers and tokens are checked here, and the model itself at first use."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np

from nbkit.core import checks, machine
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.decoding.captures import Anatomy, Capture, Chunk, Floats, Reduce
from nbkit.decoding.multimodal import tile_at
from nbkit.engines.engine_runner import EngineRunner
from nbkit.models.client import LLMClient
from nbkit.models.stream import wait_for
from nbkit.models.window import require_completed
from nbkit.results.generation import Generation
from nbkit.results.layered import MEDIA

_PROBE = "The river runs past the old mill"
_PROBE_TOKENS = 8


class Text(NamedTuple):
    """What the model reads."""

    ids: list[int]
    tokens: list[str]
    answer_start: int | None = None
    """For a `Generation`, the position of its first token."""


class _Probe(NamedTuple):
    anatomy: Anatomy
    signatures: Floats


_probes: WeakKeyDictionary[object, _Probe] = WeakKeyDictionary()


def can_inspect(client: LLMClient) -> bool:
    """Whether the engine offers it. The model may still be refused when it is first looked into."""
    return isinstance(runner := client.runner(), EngineRunner) and runner.capabilities.inside


class Inspector:
    """A model that can be looked into.

    Attributes:
        signatures: Each layer's mean stream on a fixed text, by which one model's stream is told from another's.
    """

    def __init__(self, client: LLMClient) -> None:
        if not can_inspect(client):
            raise InputError(
                f"The {client.info.backend} backend cannot look inside a model, or change what it computes. "
                "Load it in this process, with the backend transformers, llama_cpp or mlx."
            )
        self.client, self.runner = client, client.engine_runner()
        if (root := client.root) not in _probes:
            _probes[root] = self._probe() if root is client else _probes[Inspector(cast(LLMClient, root)).client]
        self.anatomy, self.signatures = _probes[root]

    def read(self, text: object, name: str = "The text") -> Text:
        """A text as `score` reads it; or chat messages, token ids or a `Generation`."""
        runner, answer_start = self.runner, None
        if isinstance(text, Generation):
            ids = runner.ids_of(text)
            answer_start = len(ids) - len(text.tokens)
        elif isinstance(text, str):
            if not checks.text(name, text):
                raise InputError(f"{name} is empty. Give the model something to read.")
            ids = runner.plan_scoring(text, None, GenerationConfig()).ids
        elif isinstance(text, (list, tuple)) or hasattr(text, "tolist"):
            if isinstance(text, Collection) and len(text) > 1 and all(isinstance(part, str) for part in text):
                raise InputError(f"{name} is a list of texts, and the model reads one text at a time. Use a loop.")
            ids = runner.encode(self.client.check_prompt(text))
        else:
            checks.refuse(name, "a string, a list of chat messages, a list of token ids or a Generation", text)
        if len(ids) > (limit := runner.max_scored_tokens()):
            raise InputError(f"{name} has {len(ids):,} tokens, and this model takes {limit:,}. Use a part of it.")
        return Text(ids, [MEDIA if tile_at(ids, at) else self.spelt(each) for at, each in enumerate(ids)], answer_start)

    def spelt(self, token: int) -> str:
        return self.runner.piece(token).decode(errors="backslashreplace")

    def one_token(self, name: str, token: object) -> int:
        """The id of a token that is given as its id or its text."""
        if not isinstance(token, str) or not token:
            if not isinstance(token, numbers.Integral):
                checks.refuse(name, "one token, as its text or its id", token)
            return checks.whole(name, token, 0, self.runner.model.vocabulary.size - 1)
        ids = self.runner.encoder.continuation(checks.text(name, token))
        if len(ids) != 1:
            parts = ", ".join(repr(self.spelt(each)) for each in ids[:6]) + ", ..." * (len(ids) > 6)
            raise InputError(
                f"{name} must be one token, and this model reads it as {len(ids)}: {parts}. Use one of them, or "
                "another word. A word within a sentence usually begins with a space."
            )
        return ids[0]

    def layer(self, layer: object) -> int:
        return checks.whole(f"A layer of {self.runner.info.name}", layer, 0, self.anatomy.layers - 1)

    def layers(self, layers: object) -> tuple[int, ...]:
        """In the order given; all of them for `None`."""
        if layers is None:
            return tuple(range(self.anatomy.layers))
        if isinstance(layers, (str, bytes)) or not isinstance(layers, (Iterable, numbers.Integral)):
            checks.refuse("layers", "a layer's number, or a list of them", layers)
        chosen: list[int] = []
        for each in layers if isinstance(layers, Iterable) else [layers]:
            if (layer := self.layer(each)) in chosen:
                raise InputError(f"layers has {layer} twice. Give each layer once.")
            chosen.append(layer)
        if not chosen:
            raise InputError("layers is empty. Name at least one, or leave it out for all.")
        return tuple(chosen)

    def require_attention(self) -> None:
        if not any(self.anatomy.heads):
            raise InputError(f"{self.runner.info.name} has no attention heads. Use lens, or patch by layer.")

    def capture(self, ids: list[int], capture: Capture, reduce: Reduce, first: int = 0) -> None:
        wait_for(job := self.runner.start_capturing(ids, capture, reduce, first))
        require_completed(job)

    def _probe(self) -> _Probe:
        """Refuse a model whose last block does not lead to its own logits, since its blocks were misread."""
        runner, anatomy = self.runner, self.runner.anatomy()
        ids = runner.encoder.tokenize(_PROBE)[: min(_PROBE_TOKENS, runner.max_scored_tokens())]
        signatures, ops = np.zeros((anatomy.layers, anatomy.width), np.float32), runner.model.ops
        rows: list[Floats] = []

        def reduce(chunk: Chunk) -> None:
            rows[:] = [ops.to_numpy(chunk.logits)]
            for layer, stream in enumerate(chunk.layers):
                signatures[layer] += stream[chunk.start == 0 :].sum(axis=0) / len(ids)
                if layer == anatomy.layers - 1:
                    rows.append(ops.to_numpy(chunk.unembed(stream)[-1]))

        self.capture(ids, Capture("stream", tuple(range(anatomy.layers)), len(ids)), reduce)
        own, through_lens = rows
        if not np.isfinite(own.max()):
            raise InputError("The model's logits are NaN or infinite. Load it in float32, or check its weights.")
        # Rounding is far below these shares of the logits' range, and a missed norm or scale is far above.
        tolerance = 1e-3 if runner.info.precision in ("float32", "f32") else 2e-2
        if not np.allclose(through_lens, own, rtol=0, atol=tolerance * np.ptp(own[np.isfinite(own)])):
            raise InputError(
                f"nbkit cannot look inside {runner.info.name} on {runner.info.backend}: its last layer, read through "
                "the lens, does not give the model's own logits, so any picture would be wrong. Try another backend."
            )
        return _Probe(anatomy, signatures)


def require_fit(what: str, shape: tuple[int, ...], bytes_each: int = 4) -> None:
    """Half of what is free is left for the engine's work, and for the user's own on the result."""
    size, free = int(np.prod(shape, dtype=object)) * bytes_each, machine.available_memory()
    if size > free / 2:
        raise InputError(
            f"{what} would take {machine.size_text(size)} ({' × '.join(f'{each:,}' for each in shape)} numbers), and "
            f"the limit is half of the {machine.size_text(free)} that is free. Ask for fewer layers with layers= "
            "(--layers in a cell), or use a shorter text."
        )
