"""Vectors of texts, and the texts nearest to a query."""

from __future__ import annotations

import numbers
import reprlib
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nbkit.core import checks
from nbkit.core.embedding import EmbeddingConfig, unit
from nbkit.core.errors import InputError
from nbkit.core.identity import ModelInfo
from nbkit.results.profile import ProfilingData

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure


@dataclass(frozen=True)
class Provenance:
    texts: tuple[str, ...]
    truncated: tuple[bool | None, ...]
    model: ModelInfo
    config: EmbeddingConfig
    profile: ProfilingData
    notes: tuple[str, ...]
    index: pd.Index | None = field(default=None, compare=False)
    """The texts' labels, if they came with any."""


class Embeddings(np.ndarray[Any, np.dtype[np.float32]]):
    """A float32 array with a row for each text, which also knows those texts. What is computed from it does not.

    It is read-only, so that no row can leave its text.
    """

    _provenance: Provenance | None = None

    @classmethod
    def _of(cls, vectors: NDArray[np.float32], provenance: Provenance | None) -> Embeddings:
        if provenance is not None:  # over bytes, neither it nor any view of it can be made writable again
            vectors = np.frombuffer(vectors.tobytes(), vectors.dtype).reshape(vectors.shape)
        embeddings = vectors.view(cls)
        embeddings._provenance = provenance
        return embeddings

    @property
    def texts(self) -> tuple[str, ...]:
        return self._known().texts

    @property
    def index(self) -> pd.Index:
        """The labels of the Series that was embedded, or else the rows' numbers."""
        import pandas as pd

        known = self._known()
        return pd.RangeIndex(len(self)) if known.index is None else known.index.copy()

    @property
    def truncated(self) -> tuple[bool | None, ...]:
        """For each text, whether it was cut at `model.n_ctx` tokens. `None` where a server does not say."""
        return self._known().truncated

    @property
    def model(self) -> ModelInfo:
        return self._known().model

    @property
    def config(self) -> EmbeddingConfig:
        return self._known().config

    @property
    def profile(self) -> ProfilingData:
        return self._known().profile

    @property
    def notes(self) -> tuple[str, ...]:
        return self._known().notes

    def similarity(self) -> NDArray[np.float32]:
        """The cosine of every pair of rows."""
        rows = unit(np.asarray(self))
        return np.asarray(np.clip(rows @ rows.T, -1, 1))

    def nearest(self, query: Any, *, k: int = 5) -> Neighbours:
        """The `k` texts with the highest cosine to `query`: a vector, or the number of a row, which is left out."""
        k, texts, rows = checks.whole("k", k, 1), self.texts, np.asarray(self)
        own, label, about = None, "a vector", self._known()
        if isinstance(query, numbers.Integral):
            own = checks.whole("The row", query, -len(rows), len(rows) - 1) % len(rows)
            query, label = rows[own], texts[own]
        elif isinstance(query, Embeddings) and query._provenance and len(query) == 1:
            label, about = query.texts[0], replace(about, profile=query.profile)
            if query.truncated[0]:
                about = replace(about, notes=(*about.notes, "The query was truncated at the model's limit."))
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        cosines = np.clip(rows @ unit(self._vector(query)) / np.maximum(lengths, 1e-12), -1, 1)
        best = [int(row) for row in np.argsort(-cosines, kind="stable")[: k + 1] if row != own][:k]
        return Neighbours(
            query=label,
            indices=tuple(best if about.index is None else about.index[best].tolist()),
            _positions=tuple(best),
            _index_names=() if about.index is None else tuple(about.index.names),
            texts=tuple(texts[row] for row in best),
            similarities=tuple(cosines[best].tolist()),
            model=about.model,
            profile=about.profile,
            notes=about.notes,
        )

    def heatmap(self) -> Figure:
        """A plotly figure of the cosine of every pair of texts."""
        from nbkit.results.views.chart import Chart
        from nbkit.results.views.similarity import similarity_bundle

        return Chart.of(similarity_bundle(self))

    def map(self) -> Figure:
        """A plotly figure of the texts on their first two principal components, with each text on hover."""
        from nbkit.results.views.chart import Chart
        from nbkit.results.views.text_map import map_bundle

        return Chart.of(map_bundle(self))

    def to_frame(self) -> pd.DataFrame:
        """One row a text, under `index`: `text`, `truncated` and `embedding`."""
        import pandas as pd

        truncated = pd.array(list(self.truncated), dtype="boolean")
        columns = {"text": self.texts, "truncated": truncated, "embedding": list(np.array(self))}
        return pd.DataFrame(columns, index=self.index)

    def _known(self) -> Provenance:
        if self._provenance is None:
            raise _DerivedError("This array was made from another, so it has no texts. Use what embed returned.")
        if self.ndim != 2 or len(self) != len(self._provenance.texts):
            raise _DerivedError("This array was reshaped in place, so its rows are not its texts'. Embed them again.")
        return self._provenance

    def _vector(self, query: Any) -> NDArray[np.float32]:
        if isinstance(query, str):
            raise InputError("A text needs the model to embed it. Use embedder.nearest(query, embeddings).")
        vector = np.asarray(query)
        if vector.dtype.kind not in "fiu" or vector.shape not in (self.shape[1:], (1, *self.shape[1:])):
            checks.refuse("The query", f"a row's number, or a vector of {self.shape[1]} numbers from this model", query)
        return vector.astype(np.float32).ravel()

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._provenance is not None:
            raise InputError("Embeddings are read-only, so that each row stays with its text. Change a copy() of them.")
        super().__setitem__(key, value)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return self if array is self else np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Embeddings._of, (np.asarray(self), self._provenance)

    def __deepcopy__(self, memo: Any) -> Embeddings:
        return Embeddings._of(np.array(self), self._provenance)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbkit.results.views.similarity import embeddings_view

        return embeddings_view(self)._repr_mimebundle_() if self._provenance else {}


class _DerivedError(InputError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Neighbours:
    """The texts nearest to `query`, the nearest first. `similarities` are their cosines.

    `indices` are their labels in the Series that they came from, or else their rows.
    """

    query: str
    indices: tuple[Any, ...]
    texts: tuple[str, ...]
    similarities: tuple[float, ...]
    model: ModelInfo
    profile: ProfilingData
    notes: tuple[str, ...] = ()
    _positions: tuple[int, ...] = field(default=(), compare=False)
    _index_names: tuple[Any, ...] = field(default=(), compare=False)

    @property
    def positions(self) -> tuple[int, ...]:
        """Their rows among the vectors."""
        return self._positions or self.indices

    def to_frame(self) -> pd.DataFrame:
        """`text` and `similarity`, under `indices`."""
        import pandas as pd

        labels, names = list(self.indices), self._index_names or (None,)
        index = pd.MultiIndex.from_tuples(labels, names=names) if names[1:] else pd.Index(labels, name=names[0])
        return pd.DataFrame({"text": self.texts, "similarity": self.similarities}, index=index)

    def plot(self) -> Figure:
        from nbkit.results.views.chart import Chart

        return Chart.of(self._repr_mimebundle_())

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"Neighbours({reprlib.repr(self.query)}, indices={reprlib.repr(list(self.indices))})"

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbkit.results.views.neighbours import neighbours_bundle

        return neighbours_bundle(self)
