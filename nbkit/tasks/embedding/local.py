"""What the in-process libraries share: prefixes, windows, batches of bounded size, and the recipe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from nbkit.core.embedding import EmbeddingConfig, Item
from nbkit.core.errors import InputError
from nbkit.core.peak_memory import PeakMemory
from nbkit.engines.embedding.encoder import Encoder
from nbkit.engines.embedding.engine import Batch
from nbkit.engines.embedding.splitting import Splitter, Window, embed_windows
from nbkit.processes.owner import Owner
from nbkit.tasks.embedding.layers import read_layers

_PASS_TOKENS = 8192  # padding included; it bounds the memory of one pass, whatever batch_size is


class LocalEngine:
    """An `EmbeddingEngine` over an `Encoder`, which `load` makes on the model's own thread."""

    def __init__(self, load: Callable[[], Encoder]) -> None:
        def load_and_describe() -> Encoder:
            with ExitStack() as on_error:
                encoder = on_error.enter_context(closing(load()))
                self._describe(encoder)
                on_error.pop_all()
            return encoder

        self._owner = Owner(load_and_describe)

    def embed(self, items: Sequence[Item], config: EmbeddingConfig) -> Batch:
        """Each forward pass is a call of its own, so that an interrupt does not leave a long text running."""
        texts = self._owner.call(partial(self._windows, items, config))
        step = max(1, _PASS_TOKENS // max(len(window.item) for windows in texts for window in windows))
        return embed_windows(texts, lambda rows: self._owner.call(partial(self._forward, rows)), step, config.normalize)

    def tokenize(self, text: str) -> list[int]:
        return self._owner.call(lambda encoder: _ids(encoder, [text])[0])

    def close(self) -> None:
        self._owner.close()

    def _describe(self, encoder: Encoder) -> None:
        self.info, recipe = encoder.info, encoder.recipe
        self.prefixes, self._layers = recipe.prefixes, read_layers(recipe)
        used = "the last token's vector" if recipe.modes[0] == "lasttoken" else "the mean of its tokens' vectors"
        self.notes: Sequence[str] = () if recipe.stated else (f"This model states no pooling, so a text gets {used}.",)
        self._splitter = Splitter(self.info.n_ctx or 0, lambda text, special: encoder.tokenize([text], special)[0])
        (trial,) = self._windows(["a"], EmbeddingConfig(prefix="", truncate=True), encoder)
        self.dim: int = self._forward(trial, encoder).vectors.shape[1]

    def _windows(self, items: Sequence[Item], config: EmbeddingConfig, encoder: Encoder) -> list[list[Window]]:
        recipe = encoder.recipe
        prefix = recipe.default_prefix if config.prefix is None else config.prefix
        prefix = prefix.lower() if recipe.lower_case else prefix
        encoded = iter(_ids(encoder, [prefix + item for item in items if isinstance(item, str)]))
        whole = [(next(encoded), prefix) if isinstance(item, str) else (item, "") for item in items]
        _check([ids for ids, _ in whole], encoder.vocabulary_size)
        return [self._splitter.windows(ids, own, config.truncate, recipe.pools_prefix) for ids, own in whole]

    def _forward(self, windows: Sequence[Window], encoder: Encoder) -> Batch:
        texts: list[Any] = [window.item for window in windows]
        starts, lengths = np.array([(window.unpooled, len(window.item)) for window in windows]).T
        places = np.arange(lengths.max())
        with PeakMemory(encoder.memory_bytes) as peak:
            vectors = encoder.pooled(texts, (starts[:, None] <= places) & (places < lengths[:, None]))
        for layer in self._layers:
            vectors = layer(vectors)
        return Batch(vectors, [False] * len(texts), int(lengths.sum()), peak.bytes)


def _ids(encoder: Encoder, texts: list[str]) -> list[list[int]]:
    texts = [text.lower() for text in texts] if encoder.recipe.lower_case else texts
    return encoder.tokenize(texts, True) if texts else []


def _check(texts: Sequence[Sequence[int]], size: int) -> None:
    if not all(texts):
        raise InputError("A text is empty, and this model has no token to stand for that. Leave it out.")
    if (highest := max(map(max, texts))) >= size:
        raise InputError(f"There is no token id {highest}: this model's end at {size - 1}. Use its own tokenize.")
