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
from nbkit.results.codec import from_json, require_shape, stored_by, to_json
from nbkit.results.display import draw
from nbkit.results.profile import ProfilingData
from nbkit.results.redaction import shareable
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure


@dataclass(frozen=True)
class Provenance:
    """What `Embeddings` know about their rows, and about the run that made them."""

    texts: tuple[str, ...]
    truncated: tuple[bool | None, ...]
    model: ModelInfo
    config: EmbeddingConfig
    profile: ProfilingData
    notes: tuple[str, ...]
    index: pd.Index | None = field(default=None, compare=False)
    """The texts' labels, if they came with any."""


class Embeddings(Result, np.ndarray[Any, np.dtype[np.float32]], format="embeddings"):
    """A float32 NumPy array of shape (texts, dimensions) that also knows its texts. `Embedder.embed` returns it.

    It is read-only, so that each row stays with its text. An array made from it, by slicing, copying or arithmetic,
    has no texts.

    Examples:
        >>> vectors = embedder.embed(["a cat", "a kitten", "tax law"])
        >>> vectors.shape, vectors.texts[2]
        ((3, 384), 'tax law')
    """

    _provenance: Provenance | None = None

    @classmethod
    def _of(cls, vectors: NDArray[np.float32], provenance: Provenance | None) -> Embeddings:
        """Pickles call this by name."""
        if provenance is not None:  # an array backed by bytes cannot be made writable, nor can its views
            vectors = np.frombuffer(vectors.tobytes(), vectors.dtype).reshape(vectors.shape)
        embeddings = vectors.view(cls)
        embeddings._provenance = provenance  # noqa: SLF001
        return embeddings

    @property
    def texts(self) -> tuple[str, ...]:
        """The text of each row.

        Examples:
            >>> vectors = embedder.embed(["a cat", "a kitten", "tax law"])
            >>> vectors.texts
            ('a cat', 'a kitten', 'tax law')
        """
        return self._known().texts

    @property
    def index(self) -> pd.Index:
        """The pandas index of the Series that was embedded, or else the row numbers.

        Examples:
            >>> vectors = embedder.embed(pd.Series({"x": "a cat", "y": "a kitten", "z": "tax law"}))
            >>> list(vectors.index)
            ['x', 'y', 'z']
        """
        import pandas as pd

        known = self._known()
        return pd.RangeIndex(len(self)) if known.index is None else known.index.copy()

    @property
    def truncated(self) -> tuple[bool | None, ...]:
        """For each text, whether it was cut at `model.n_ctx` tokens. `None` where a server does not say.

        Examples:
            >>> vectors = embedder.embed(["a cat", "a kitten", "tax law"])
            >>> vectors.truncated
            (False, False, False)
        """
        return self._known().truncated

    @property
    def model(self) -> ModelInfo:
        """The `ModelInfo` of the model that made the vectors.

        Examples:
            >>> vectors = embedder.embed(["a cat", "a kitten", "tax law"])
            >>> vectors.model == embedder.info
            True
        """
        return self._known().model

    @property
    def config(self) -> EmbeddingConfig:
        """The options that the texts were embedded with.

        Examples:
            >>> embedder.embed(["a cat"], normalize=False).config.normalize
            False
        """
        return self._known().config

    @property
    def profile(self) -> ProfilingData:
        """The time, tokens and memory that embedding took.

        Examples:
            >>> vectors = embedder.embed(["a cat", "a kitten", "tax law"])
            >>> vectors.profile.prompt_tokens
            12
        """
        return self._known().profile

    @property
    def notes(self) -> tuple[str, ...]:
        """Remarks that are shown with the result, such as that texts were truncated.

        Examples:
            >>> vectors = embedder.embed(["a cat", "a kitten", "tax law"])
            >>> vectors.notes
            ()
        """
        return self._known().notes

    def similarity(self) -> NDArray[np.float32]:
        """The cosine of every pair of rows, as a float32 array of shape (texts, texts).

        Examples:
            >>> vectors = embedder.embed(["a cat", "a kitten", "tax law"])
            >>> cosines = vectors.similarity()
            >>> cosines.shape, bool(cosines[0, 1] > cosines[0, 2])
            ((3, 3), True)
        """
        rows = unit(np.asarray(self))
        return np.asarray(np.clip(rows @ rows.T, -1, 1))

    def nearest(self, query: Any, *, k: int = 5) -> Neighbours:
        """The texts with the highest cosine to a row or a vector. To search by text, use `Embedder.nearest`.

        Args:
            query: A row number, which is then left out of the result, or a vector from the same model.
            k: The most texts to return.

        Examples:
            >>> vectors = embedder.embed(["a cat", "a kitten", "tax law"])
            >>> vectors.nearest(0, k=1).texts
            ('a kitten',)
        """
        k, texts, rows = checks.whole("k", k, 1), self.texts, np.asarray(self)
        own, label, about = None, "a vector", self._known()
        if isinstance(query, numbers.Integral):
            own = checks.whole("The row", query, -len(rows), len(rows) - 1) % len(rows)
            query, label = rows[own], texts[own]
        elif isinstance(query, Embeddings) and hasattr(query, "texts") and len(query) == 1:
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
        """A plotly figure of the cosine of every pair among the first 200 texts.

        Examples:
            >>> vectors = embedder.embed(["a cat", "a kitten", "tax law"])
            >>> np.shape(vectors.heatmap().data[0].z)
            (3, 3)
        """
        return draw(self, "heatmap")

    def map(self) -> Figure:
        """A plotly figure of up to 5,000 evenly spaced texts on their first two principal components.

        Examples:
            >>> vectors = embedder.embed(["a cat", "a kitten", "tax law"])
            >>> vectors.map().data[0].hovertext[2]
            '<b>2</b>  tax law'
        """
        return draw(self, "map")

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each text, on `index`.

        Returns:
            The columns `text`, `truncated` and `embedding`, an array of shape (dimensions,).

        Examples:
            >>> vectors = embedder.embed(pd.Series({"x": "a cat", "y": "a kitten", "z": "tax law"}))
            >>> vectors.to_frame().loc["y", "embedding"].shape
            (384,)
        """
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
        return super()._repr_mimebundle_() if self._provenance else {}

    def _display_(self) -> Any:
        return super()._display_() if self._provenance else np.asarray(self)


def embeddings_of(vectors: NDArray[np.float32], provenance: Provenance | None) -> Embeddings:
    """Attach their texts to `vectors`, of shape (texts, dimensions)."""
    return Embeddings._of(vectors, provenance)  # noqa: SLF001


@dataclass(frozen=True, kw_only=True)
class _Stored(Provenance):
    vectors: NDArray[np.float32]

    def _check(self) -> None:
        require_shape("vectors", self.vectors, len(self.texts), self.vectors.shape[-1])
        require_shape("truncated", self.truncated, len(self.texts))
        require_shape("index", self.texts if self.index is None else self.index, len(self.texts))


def _to_json(embeddings: Embeddings) -> Any:
    return to_json(_Stored(**vars(embeddings._known()), vectors=np.asarray(embeddings)), _Stored)  # noqa: SLF001


def _from_json(data: object) -> Embeddings:
    fields = dict(vars(from_json(data, _Stored)))
    return embeddings_of(fields.pop("vectors"), Provenance(**fields))


@shareable.register
def _shareable(embeddings: Embeddings) -> Embeddings:
    known = embeddings._known()  # noqa: SLF001
    return embeddings if (public := shareable(known)) is known else embeddings_of(np.asarray(embeddings), public)


stored_by(Embeddings, _to_json, _from_json)


class _DerivedError(InputError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Neighbours(Result, format="neighbours"):
    """The texts nearest to a query, nearest first. `Embeddings.nearest` and `Embedder.nearest` return it.

    Attributes:
        query: The text that was searched for, or "a vector".
        indices: Each text's label in the Series that was embedded, or else its row number.
        texts: The texts.
        similarities: The cosine of each text to the query.
        model: The `ModelInfo` of the model that ran.
        profile: The times of embedding the query, or else the texts.
        notes: Remarks that are shown with the result.

    Examples:
        >>> vectors = embedder.embed(pd.Series({"x": "a cat", "y": "a kitten", "z": "tax law"}))
        >>> found = vectors.nearest(0, k=2)
        >>> found.indices, found.texts
        (('y', 'z'), ('a kitten', 'tax law'))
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
        """Each text's row number among the vectors, whatever its label.

        Examples:
            >>> vectors = embedder.embed(pd.Series({"x": "a cat", "y": "a kitten", "z": "tax law"}))
            >>> vectors.nearest(0, k=2).positions
            (1, 2)
        """
        return self._positions or self.indices

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with the columns `text` and `similarity`, indexed by `indices`.

        Examples:
            >>> vectors = embedder.embed(pd.Series({"x": "a cat", "y": "a kitten", "z": "tax law"}))
            >>> vectors.nearest(0, k=1).to_frame()["text"].to_dict()
            {'y': 'a kitten'}
        """
        import pandas as pd

        labels, names = list(self.indices), self._index_names or (None,)
        index = pd.MultiIndex.from_tuples(labels, names=names) if names[1:] else pd.Index(labels, name=names[0])
        return pd.DataFrame({"text": self.texts, "similarity": self.similarities}, index=index)

    def plot(self) -> Figure:
        """A plotly figure with a bar for each of the first 50 texts.

        Examples:
            >>> vectors = embedder.embed(["a cat", "a kitten", "tax law"])
            >>> vectors.nearest(0, k=2).plot().data[1].hovertext
            ('a kitten', 'tax law')
        """
        return draw(self, "plot")

    def __len__(self) -> int:
        return len(self.indices)

    def _check(self) -> None:
        for name in ("texts", "similarities", "positions"):
            require_shape(name, getattr(self, name), len(self))
        for label in self.indices if len(self._index_names) > 1 else ():
            require_shape("a label", label, len(self._index_names))

    def __repr__(self) -> str:
        return f"Neighbours({reprlib.repr(self.query)}, indices={reprlib.repr(list(self.indices))})"
