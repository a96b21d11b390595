"""A text embedding model."""

from __future__ import annotations

import reprlib
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.backends.embedding.engine import Batch, EmbeddingEngine
from nbkit.backends.embedding.opening import open_engine
from nbkit.backends.sources import Source
from nbkit.core import checks, progress
from nbkit.core.config import ModelConfig, build
from nbkit.core.embedding import EmbeddingConfig, Item, checked_items, index_of, unit
from nbkit.core.errors import EngineError, InputError
from nbkit.core.tokens import StopReason
from nbkit.models.base import Model
from nbkit.models.signatures import takes_fields_of
from nbkit.results.embeddings import Embeddings, Neighbours, Provenance
from nbkit.results.profile import ProfilingData
from nbkit.results.views.live import passing_progress

if TYPE_CHECKING:
    import pandas as pd

_QUIET_S = 1.0  # work shorter than this shows no progress
_MOST_NAMED = 8


class Embedder(Model[EmbeddingEngine]):
    """A text embedding model, from `nbkit.load`. Any thread may call it."""

    def __init__(self, engine: EmbeddingEngine, load_time_s: float | None = None) -> None:
        super().__init__(engine)
        self.dim = engine.dim
        self.prefixes = dict(engine.prefixes)
        """The prefixes that the model's files name, such as one for a "query"."""
        self.last: Embeddings | None = None
        """The latest result. After an interrupt or an error, it holds the texts that were done."""
        self._load_time_s = load_time_s

    @takes_fields_of(EmbeddingConfig)
    def embed(self, texts: Any, *, config: EmbeddingConfig | None = None, **options: Any) -> Embeddings:
        """A float32 array with one row for each text, or each list of token ids. Keywords override `config`.

        A text past the model's limit gets the mean of its windows, weighted by their tokens. `truncate=True` cuts it.
        """
        items, config = checked_items(texts), build(EmbeddingConfig, config, options)
        return _warned(self._embed(items, config, self._keep, index_of(texts)))

    def nearest(self, query: Any, among: Any, *, k: int = 5, prefix: str | None = None) -> Neighbours:
        """The `k` texts most like `query`, `among` some texts or what `embed` returned.

        `prefix` goes before the query. By default it is the model's own for queries, if it names one.
        """
        k, (items, config) = checks.whole("k", k, 1), self._query(query, prefix)
        if isinstance(among, np.ndarray) and among.dtype.kind == "f" and not hasattr(among, "texts"):
            raise InputError("These vectors have no texts. Pass the texts, or the whole of what embed returned.")
        if not isinstance(among, Embeddings):
            among = self._embed(
                checked_items(among), self._for_documents(EmbeddingConfig()), self._keep, index_of(among)
            )
        return Embeddings.nearest(among, self._embed(items, replace(config, truncate=among.config.truncate)), k=k)

    def tokenize(self, text: str) -> list[int]:
        """The ids that `embed` would read, with the special tokens. They are not cut, and get no prefix."""
        return self._open_runner().tokenize(checks.text("The text", text))

    def _keep(self, embeddings: Embeddings) -> None:
        self.last = embeddings

    def _for_documents(self, config: EmbeddingConfig) -> EmbeddingConfig:
        own = self.prefixes.get("document") or self.prefixes.get("passage")
        return replace(config, prefix=own) if config.prefix is None else config

    def _query(self, query: object, prefix: str | None) -> tuple[list[Item], EmbeddingConfig]:
        if len(items := checked_items(query)) != 1:
            checks.refuse("The query", "one text", query)
        own = self.prefixes.get("query") if isinstance(items[0], str) else None
        return items, EmbeddingConfig(prefix=own if prefix is None else prefix)

    def _embed(
        self,
        items: list[Item],
        config: EmbeddingConfig,
        keep: Callable[[Embeddings], None] = lambda _: None,
        index: pd.Index | None = None,
    ) -> Embeddings:
        """`keep` is given the result, or what there is of it before an interrupt or an error is raised."""
        engine, started = self._open_runner(), time.perf_counter()
        if config.prefix and not all(isinstance(item, str) for item in items):
            raise InputError("prefix goes before a text, and token ids are used as they are. Leave prefix out.")
        # Texts of like length share a batch, so little is padded. The longest, which need most memory, go first.
        order = sorted(range(len(items)), key=lambda row: -len(items[row]))
        batches: list[Batch] = []
        reason = StopReason.ERROR
        try:
            with passing_progress():
                for first in range(0, len(order), config.batch_size):
                    if time.perf_counter() - started > _QUIET_S:
                        progress.report(progress.Progress(f"Embedding {len(items):,} texts", first, len(items)))
                    rows = order[first : first + config.batch_size]
                    batches.append(self._checked(engine.embed([items[row] for row in rows], config), config))
            reason = StopReason.COMPLETED
        except KeyboardInterrupt:
            reason = StopReason.USER
            raise
        finally:
            profile = self._profile(batches, time.perf_counter() - started, reason)
            keep(result := self._result(engine, items, index, order, batches, config, profile))
        return result

    def _checked(self, batch: Batch, config: EmbeddingConfig) -> Batch:
        if not np.isfinite(batch.vectors).all():
            raise EngineError("The model gave numbers that are not finite. Load it in float32, or check its weights.")
        return replace(batch, vectors=unit(batch.vectors)) if config.normalize else batch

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

    def _result(
        self,
        engine: EmbeddingEngine,
        items: list[Item],
        index: pd.Index | None,
        order: list[int],
        batches: list[Batch],
        config: EmbeddingConfig,
        profile: ProfilingData,
    ) -> Embeddings:
        flags = [cut for batch in batches for cut in batch.truncated]
        back = np.argsort(order[: len(flags)])
        vectors = np.concatenate([np.empty((0, self.dim), np.float32), *(batch.vectors for batch in batches)])
        rows = [order[place] for place in back]
        done = (items[row] for row in rows)
        texts = tuple(item if isinstance(item, str) else reprlib.repr(list(item)) for item in done)
        truncated = tuple(flags[place] for place in back)
        notes = [*self._cut_note(truncated), *engine.notes]
        if len(texts) < len(items):
            notes.append(f"Only {len(texts):,} of {len(items):,} texts were embedded, the longest first.")
        labels = None if index is None else index[rows]
        provenance = Provenance(texts, truncated, self.info, config, profile, tuple(notes), labels)
        return Embeddings._of(vectors[back].astype(np.float32, copy=False), provenance)

    def _cut_note(self, truncated: Sequence[bool | None]) -> list[str]:
        if not (rows := [str(row) for row, cut in enumerate(truncated) if cut]):
            return []
        rest = f" and {len(rows) - _MOST_NAMED:,} more" if len(rows) > _MOST_NAMED else ""
        which = f"Text {rows[0]} was" if len(rows) == 1 else f"Texts {', '.join(rows[:_MOST_NAMED])}{rest} were"
        limit = f" of {self.info.n_ctx:,} tokens" if self.info.n_ctx else ""
        return [f"{which} truncated at the model's limit{limit}. What lies past it is ignored."]


def open_embedder(source: Source, config: ModelConfig) -> Embedder:
    started = time.perf_counter()
    engine = open_engine(source, config)
    return Embedder(engine, None if source.url else time.perf_counter() - started)


def _warned(embeddings: Embeddings) -> Embeddings:
    """An array is seldom looked at, so its note alone would go unseen."""
    if any(embeddings.truncated):
        warnings.warn(embeddings.notes[0], stacklevel=3)
    return embeddings
