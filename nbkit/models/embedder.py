"""A text embedding model."""

from __future__ import annotations

import reprlib
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.core import checks, progress
from nbkit.core.embedding import EmbeddingConfig, Item, checked_items, index_of, unit
from nbkit.core.errors import EngineError, InputError
from nbkit.core.options import build
from nbkit.core.tokens import StopReason
from nbkit.engines.embedding.engine import Batch, EmbeddingEngine
from nbkit.models.base import Client, Model
from nbkit.models.partial import keeping
from nbkit.models.signatures import takes_fields_of
from nbkit.results.embeddings import Embeddings, Neighbours, Provenance, embeddings_of
from nbkit.results.profile import ProfilingData
from nbkit.views.live import passing_progress

if TYPE_CHECKING:
    import pandas as pd

_QUIET_S = 1.0  # work shorter than this shows no progress
_MOST_NAMED = 8
_NOT_FINITE = "The model gave numbers that are not finite. Load it in float32, or check its weights."


class EmbedderClient(Client[EmbeddingEngine]):
    """Runs checked texts through the engine in batches, and puts the result together."""

    def __init__(self, engine: EmbeddingEngine, load_time_s: float | None) -> None:
        super().__init__(engine)
        self._load_time_s = load_time_s

    def embed(
        self,
        items: list[Item],
        config: EmbeddingConfig,
        store: Callable[[Embeddings], object] = lambda _: None,
        index: pd.Index | None = None,
    ) -> Embeddings:
        """`store` gets the result, or the texts that were done before an interrupt or an error."""
        engine, started = self.runner(), time.perf_counter()
        if config.prefix and not all(isinstance(item, str) for item in items):
            raise InputError("prefix goes before a text, and token ids are used as they are. Leave prefix out.")
        # Texts of similar length share a batch, so little is padded. The longest, which need most memory, go first.
        order = sorted(range(len(items)), key=lambda row: -len(items[row]))
        batches: list[Batch] = []

        def result(reason: StopReason) -> Embeddings:
            profile = self._profile(batches, time.perf_counter() - started, reason)
            flags = [cut for batch in batches for cut in batch.truncated]
            unsort = np.argsort(order[: len(flags)])
            vectors = np.concatenate([np.empty((0, engine.dim), np.float32), *(batch.vectors for batch in batches)])
            rows, truncated = [order[at] for at in unsort], tuple(flags[at] for at in unsort)
            done = (items[row] for row in rows)
            texts = tuple(item if isinstance(item, str) else reprlib.repr(list(item)) for item in done)
            notes = [*_truncation_note(truncated, self.info.n_ctx), *engine.notes]
            if len(texts) < len(items):
                notes.append(f"Only {len(texts):,} of {len(items):,} texts were embedded, the longest first.")
            labels = None if index is None else index[rows]
            provenance = Provenance(texts, truncated, self.info, config, profile, tuple(notes), labels)
            return embeddings_of(vectors[unsort].astype(np.float32, copy=False), provenance)

        with keeping(result, store) as kept, passing_progress():
            for first in range(0, len(order), config.batch_size):
                if time.perf_counter() - started > _QUIET_S:
                    progress.report(progress.Progress(f"Embedding {len(items):,} texts", first, len(items)))
                batch = engine.embed([items[row] for row in order[first : first + config.batch_size]], config)
                if not np.isfinite(batch.vectors).all():
                    raise EngineError(_NOT_FINITE)
                batches.append(replace(batch, vectors=unit(batch.vectors)) if config.normalize else batch)
        return kept.result

    def _profile(self, batches: list[Batch], seconds: float, reason: StopReason) -> ProfilingData:
        load_time_s, self._load_time_s = self._load_time_s, None
        counts = [batch.tokens for batch in batches if batch.tokens is not None]
        return ProfilingData(
            load_time_s=load_time_s,
            prompt_time_s=seconds,
            total_time_s=seconds,
            prompt_tokens=sum(counts) if len(counts) == len(batches) else None,
            generated_tokens=0,
            peak_memory_bytes=max((batch.peak_memory_bytes or 0 for batch in batches), default=0) or None,
            stop_reason=reason,
        )


class Embedder(Model[EmbedderClient]):
    """A text embedding model, from `nbkit.load(task="embed")`. Any thread may call it.

    Attributes:
        dim: The length of each vector.
        prefixes: The prefixes that the model's files name, such as one for a `"query"`.
        last: The latest `Embeddings`. After an interrupt or an error, it holds the texts that were done.

    Examples:
        >>> embedder.dim
        384
        >>> vectors = embedder.embed(["A cat sleeps.", "A kitten naps.", "Rates rose."])
        >>> vectors.nearest(0, k=1).texts[0]
        'A kitten naps.'
    """

    def __init__(self, engine: EmbeddingEngine, load_time_s: float | None = None) -> None:
        super().__init__(EmbedderClient(engine, load_time_s))
        self.dim = engine.dim
        self.prefixes = dict(engine.prefixes)
        self.last: Embeddings | None = None

    @takes_fields_of(EmbeddingConfig)
    def embed(self, texts: Any, *, config: EmbeddingConfig | None = None, **options: Any) -> Embeddings:
        """Turn texts into vectors.

        A text past the model's limit gets the mean of its windows, weighted by their tokens. `truncate=True` cuts it.

        Args:
            texts: One text, or a list, array or column of them. A list of token ids may stand in for any text.
            config: Options to start from. Keywords override it.

        Returns:
            A read-only float32 array of shape (texts, `dim`), which also knows its texts.

        Examples:
            >>> vectors = embedder.embed(["A cat sleeps.", "A kitten naps.", "Rates rose."])
            >>> vectors.shape
            (3, 384)
            >>> bool(vectors[0] @ vectors[1] > vectors[0] @ vectors[2])
            True
        """
        items, config = checked_items(texts), build(EmbeddingConfig, config, options)
        embeddings = self._client.embed(items, config, self._store, index_of(texts))
        if any(embeddings.truncated):  # an array is seldom displayed, so its note alone would go unseen
            warnings.warn(embeddings.notes[0], stacklevel=2)
        return embeddings

    def nearest(self, query: Any, among: Any, *, k: int = 5, prefix: str | None = None) -> Neighbours:
        """Find the texts most like a query, by cosine similarity.

        Args:
            query: One text, or its token ids.
            among: The texts to search, or what `embed` returned for them.
            k: How many to return.
            prefix: Text to put before the query. By default it is the model's own for queries, if it names one.

        Returns:
            The nearest texts, best first, with their positions and similarities.

        Examples:
            >>> embedder.nearest("groceries", ["Renew the passport", "Buy milk and eggs"], k=1).texts[0]
            'Buy milk and eggs'
        """
        k, client = checks.whole("k", k, 1), self._client
        if len(items := checked_items(query)) != 1:
            checks.refuse("The query", "one text", query)
        own = self.prefixes.get("query") if isinstance(items[0], str) else None
        config = EmbeddingConfig(prefix=own if prefix is None else prefix)
        if isinstance(among, np.ndarray) and among.dtype.kind == "f" and not hasattr(among, "texts"):
            raise InputError("These vectors have no texts. Pass the texts, or the whole of what embed returned.")
        if not isinstance(among, Embeddings):
            documents = for_documents(self, EmbeddingConfig())
            among = client.embed(checked_items(among), documents, self._store, index_of(among))
        return Embeddings.nearest(among, client.embed(items, replace(config, truncate=among.config.truncate)), k=k)

    def tokenize(self, text: str) -> list[int]:
        """The token ids that `embed` would read, with the special tokens. They are not cut, and get no prefix.

        Args:
            text: The text to split.

        Examples:
            >>> embedder.tokenize("hello world")
            [101, 7592, 2088, 102]
        """
        return self._client.runner().tokenize(checks.text("The text", text))

    def _store(self, embeddings: Embeddings) -> None:
        self.last = embeddings


def for_documents(embedder: Embedder, config: EmbeddingConfig) -> EmbeddingConfig:
    """The config with the model's own prefix for documents, unless it has a prefix."""
    own = embedder.prefixes.get("document") or embedder.prefixes.get("passage")
    return replace(config, prefix=own) if config.prefix is None else config


def _truncation_note(truncated: Sequence[bool | None], n_ctx: int | None) -> list[str]:
    if not (rows := [str(row) for row, cut in enumerate(truncated) if cut]):
        return []
    rest = f" and {len(rows) - _MOST_NAMED:,} more" if len(rows) > _MOST_NAMED else ""
    which = f"Text {rows[0]} was" if len(rows) == 1 else f"Texts {', '.join(rows[:_MOST_NAMED])}{rest} were"
    limit = f" of {n_ctx:,} tokens" if n_ctx else ""
    return [f"{which} truncated at the model's limit{limit}. What lies past it is ignored."]
