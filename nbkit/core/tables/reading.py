"""A column of any library as Python values, so that a cell reads the same whichever kind of table it is in."""

from __future__ import annotations

import datetime as dt
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.core.messages import is_from

if TYPE_CHECKING:
    import pandas as pd

_CLASS_LABEL = "ClassLabel"


@dataclass(frozen=True, eq=False)
class Stored:
    """A dataset's cell that holds files, such as images or sounds. It stays on disk until it is `read`."""

    column: Any
    position: int
    feature: Any

    @property
    def kind(self) -> str:
        """The name of the feature, or of a list's items, such as `Image`."""
        feature = self.feature
        while (item := _item(feature)) is not None:
            feature = item
        return type(feature).__name__

    def read(self) -> Any:
        """Each file as `{"bytes", "path"}`."""
        return _by_feature(self.feature, self.column[self.position].as_py())

    def __repr__(self) -> str:
        return f"<{self.kind}>"


def file_in(cell: Any) -> Any:
    """The bytes or the path that a dataset's cell holds, or a list of them. Any other cell is as it is."""
    value = cell.read() if isinstance(cell, Stored) else cell
    if isinstance(value, list):
        return list(map(file_in, value))
    return value["bytes"] or value["path"] if is_stored_file(value) else value


def is_stored_file(value: object) -> bool:
    """How Hugging Face datasets keep a picture in a table."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def series(cells: list[Any]) -> pd.Series[Any]:
    """With pandas' own dtype only where that changes no value: a gap must not turn integers into floats."""
    import pandas as pd

    kinds, times = set(map(type, cells)), ({dt.datetime}, {dt.timedelta}, {pd.Timestamp})
    if kinds - {type(None)} == {int, float} and all(abs(cell) < 2**53 for cell in cells if type(cell) is int):
        return pd.Series(cells, dtype=float)  # as any table with types would hold them
    column = pd.Series(np.fromiter(cells, object, len(cells)), dtype=object)
    if kinds in ({str}, {int}, {float}, {bool}) or kinds - {type(None)} in times:
        with suppress(ValueError, OverflowError):  # half a character, or a time out of range
            return column.infer_objects()
    return column


def is_column(given: object) -> bool:
    """Whether it is a column of Polars, Arrow or a dataset."""
    in_arrow = is_from(given, "pyarrow", "Array", "ChunkedArray")
    return in_arrow or is_from(given, "polars", "Series") or is_from(given, "datasets", "Column")


def column_cells(given: Any) -> list[Any] | None:
    """The cells of such a column, and `None` for anything else."""
    if not is_column(given):
        return None
    if is_from(given, "datasets", "Column"):
        return [_by_feature(given.features, cell, decoded=True) for cell in given]
    import narwhals as nw

    if is_from(given, "pyarrow", "Array"):
        import pyarrow as pa

        given = pa.chunked_array([given])
    return typed_cells(nw.from_native(given, series_only=True))


def typed_cells(column: Any) -> list[Any]:
    """Of a narwhals Series. A float32 keeps its own digits: 0.1, and not 0.10000000149011612."""
    import narwhals as nw
    import pandas as pd

    if column.dtype == nw.Datetime and column.dtype.time_unit == "ns":  # which Python's datetime would drop
        zone, counts = column.dtype.time_zone, column.dt.timestamp("ns").to_list()
        return [None if count is None else pd.Timestamp(count, tz=zone) for count in counts]
    cells: list[Any] = column.to_list()
    return list(map(narrow, cells)) if (narrow := _narrowing(column.dtype)) else cells


def dataset_series(column: Any, feature: Any) -> pd.Series[Any]:
    """An Arrow column of a dataset. A `ClassLabel` gives its names, and -1, which means no label, is missing."""
    import pandas as pd

    inner = list(_leaves(feature))
    if any(map(_is_file, inner)):
        valid = column.is_valid().to_pylist()  # taking a cell from the column would copy its bytes
        return series([Stored(column, at, feature) if given else None for at, given in enumerate(valid)])
    cells = column_cells(column) or []
    if any(type(each).__name__ in (_CLASS_LABEL, "Json") for each in inner):
        cells = [_by_feature(feature, cell) for cell in cells]
    if type(feature).__name__ == _CLASS_LABEL:
        return pd.Series(pd.Categorical(cells, pd.Index(feature.names, name=_CLASS_LABEL)))
    return series(cells)


def class_names(column: pd.Series[Any]) -> list[str] | None:
    """The names in the order of their numbers, if the column was a `ClassLabel`."""
    names = getattr(column.dtype, "categories", None)
    return list(names) if names is not None and names.name == _CLASS_LABEL else None


def _narrowing(dtype: Any) -> Callable[[Any], Any] | None:
    """`None` if the type has no float32 in it."""
    import narwhals as nw

    if dtype == nw.Float32:
        return lambda value: value and float(str(np.float32(value)))
    if isinstance(dtype, (nw.List, nw.Array)) and (item := _narrowing(dtype.inner)):
        return lambda values: values and list(map(item, values))
    if isinstance(dtype, nw.Struct):
        fields = {field.name: narrow for field in dtype.fields if (narrow := _narrowing(field.dtype))}
        if fields:
            return lambda value: value and value | {name: narrow(value[name]) for name, narrow in fields.items()}
    return None


def _leaves(feature: Any) -> Iterator[Any]:
    if isinstance(feature, Mapping):
        for each in feature.values():
            yield from _leaves(each)
    elif (item := _item(feature)) is not None:
        yield from _leaves(item)
    else:
        yield feature


def _item(feature: Any) -> Any:
    """The feature of a list's items. Before datasets 4, a list's feature may be a Python list."""
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)


def _is_file(feature: Any) -> bool:
    return hasattr(feature, "embed_storage")


def _by_feature(feature: Any, value: Any, *, decoded: bool = False) -> Any:
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        return {key: _by_feature(feature[key], each, decoded=decoded) for key, each in value.items()}
    if isinstance(value, list) and (item := _item(feature)) is not None:
        return [_by_feature(item, each, decoded=decoded) for each in value]
    if (kind := type(feature).__name__) == _CLASS_LABEL and value is not None:
        return feature.names[value] if 0 <= value < len(feature.names) else None
    return json.loads(value) if kind == "Json" and isinstance(value, str) and not decoded else value
