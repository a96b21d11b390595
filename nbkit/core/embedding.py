"""What one call of `embed` may ask for, and what it may be given."""

from __future__ import annotations

import numbers
import reprlib
import sys
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.options import Options, option
from nbkit.core.tables.reading import column_cells

if TYPE_CHECKING:
    import pandas as pd

Item: TypeAlias = str | tuple[int, ...]
"""A text, or its token ids."""
_NOT_LISTS = (bytes, bytearray, Mapping, Set)


@dataclass(frozen=True, kw_only=True)
class EmbeddingConfig(Options):
    """Everything `Embedder.embed` takes besides the texts.

    Examples:
        >>> config = nbkit.EmbeddingConfig(batch_size=8, truncate=True)
        >>> len(embedder.embed(["a cat", "a dog"], config=config))
        2
    """

    batch_size: int = option(32, "Texts at a time.", bounds=(1, 8192))
    normalize: bool = option(True, "Scale each vector to length 1.")
    truncate: bool = option(False, "Cut a long text at the model's limit, in place of averaging its windows.")
    prefix: str | None = option(None, 'Put this before each text, such as `"passage: "`. By default, the model\'s own.')


def checked_items(given: object) -> list[Item]:
    """One text, or one list of token ids, counts as a list of one."""
    if (columns := columns_of(given)) is not None:
        raise InputError(f"A table is not a list of texts. Pass one of its columns: {reprlib.repr(columns)}.")
    is_column = (cells := column_cells(given)) is not None or index_of(given) is not None
    given = cells if cells is not None else given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str):
        return [checks.text("The text", given)]
    if isinstance(given, _NOT_LISTS) or not isinstance(given, Iterable):
        checks.refuse("texts", "a text, a list of texts or a list of lists of token ids", given)
    items = list(given)
    if items and not is_column and all(isinstance(item, numbers.Integral) for item in items):
        items = [items]
    return [_checked_item(f"Text {index}", item) for index, item in enumerate(items)]


def columns_of(given: object) -> list[object] | None:
    """A table's column names, and None for anything else."""
    if index_of(given) is not None:  # a Series has its labels as attributes
        return None
    names = getattr(given, "column_names" if hasattr(type(given), "column_names") else "columns", None)
    return list(names) if isinstance(names, Iterable) else None


def index_of(given: object) -> pd.Index | None:
    """The labels of a pandas Series."""
    pandas = sys.modules.get("pandas")
    return given.index.copy(deep=True) if pandas and isinstance(given, pandas.Series) else None


def unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rows of length 1. A row of zeros stays so."""
    scaled: NDArray[np.float32] = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled


def _checked_item(name: str, item: object) -> Item:
    item = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(item, str):
        return checks.text(name, item)
    if not isinstance(item, (list, tuple)) or not item:
        checks.refuse(name, "a string or a list of token ids", item)
    return tuple(checks.whole(f"A token id of {name.lower()}", token, 0) for token in item)
