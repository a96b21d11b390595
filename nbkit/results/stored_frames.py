"""pandas frames and indexes as JSON, with their dtypes. Only this module imports pandas for that."""

from __future__ import annotations

import math
import re
import reprlib
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd

from nbkit.results.allowance import spend
from nbkit.results.stored_arrays import exactly, is_plain_dtype, plain_dtype
from nbkit.results.stored_values import objects_from_json, value_from_json, value_to_json, zone_from_json, zone_to_json

_MASKED = re.compile(r"U?Int(8|16|32|64)|Float(32|64)|boolean|string|str")
_ARROW = re.compile(
    r"(bool|u?int(8|16|32|64)|float|double|(large_)?string|date32\[day\]|timestamp\[\w\w?\])\[pyarrow\]"
)
_PERIOD = re.compile(r"period\[[\w-]{1,12}\]")


def frame_to_json(frame: pd.DataFrame) -> dict[str, Any]:
    """Without its `attrs`, which no view shows, and which may say where the user's table came from."""
    columns = [_column_to_json(cells.array) for _, cells in frame.items()]
    return {"index": index_to_json(frame.index), "columns": index_to_json(frame.columns), "data": columns}


def frame_from_json(data: Any) -> pd.DataFrame:
    index, names = index_from_json(exactly(dict, data)["index"]), index_from_json(data["columns"])
    if len(names) != len(exactly(list, data["data"])):
        raise ValueError("a table has more or fewer names than columns")
    columns = list(map(_column_from_json, data["data"]))
    if any(len(each) != len(index) for each in columns):
        raise ValueError("a table's columns are not as long as its index")
    return pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(len(index))).set_axis(index).set_axis(names, axis=1)


def index_to_json(index: pd.Index[Any]) -> dict[str, Any]:
    if isinstance(index, pd.MultiIndex):
        unnamed = index.set_names([None] * index.nlevels)  # a level's name may be another's number
        levels = [unnamed.get_level_values(at).rename(name) for at, name in enumerate(index.names)]
        return {"levels": list(map(index_to_json, levels))}
    name = {"name": value_to_json(index.name)}
    if isinstance(index, pd.RangeIndex):
        return name | {"range": [index.start, index.stop, index.step]}
    timed = isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) and index.freq is not None
    return name | _column_to_json(index.array) | ({"freq": index.freqstr} if timed else {})  # type: ignore[attr-defined]


def index_from_json(data: Any) -> pd.Index[Any]:
    if "levels" in exactly(dict, data):
        return pd.MultiIndex.from_arrays(list(map(index_from_json, exactly(list, data["levels"]))))
    name = value_from_json(data["name"])
    if "range" in data:
        spend(64 * len(labels := range(*data["range"])))
        return pd.RangeIndex.from_range(labels, name=name)
    cells = _column_from_json(data)
    index: Any = pd.Index(cells.array, dtype=cells.dtype, name=name, tupleize_cols=False)
    if "freq" in data:
        with suppress(ValueError):  # a calendar of holidays is not stored
            index.freq = exactly(str, data["freq"])
    return index  # type: ignore[no-any-return]


def _column_to_json(cells: Any) -> dict[str, Any]:
    dtype = getattr(cells.dtype, "numpy_dtype", None) if isinstance(cells, pd.arrays.NumpyExtensionArray) else None
    dtype = cells.dtype if dtype is None or isinstance(cells.dtype, pd.StringDtype) else dtype
    if isinstance(dtype, pd.CategoricalDtype):
        if not cells.ordered:  # it remembers the values of rows that were filtered out
            cells = cells.remove_unused_categories()
        levels = {"categories": index_to_json(cells.categories), "ordered": bool(cells.ordered)}
        return {"dtype": "category", **levels, "values": cells.codes.tolist()}
    if isinstance(dtype, pd.IntervalDtype):
        ends = {"left": index_to_json(cells.left), "right": index_to_json(cells.right)}
        return {"dtype": "interval", "closed": cells.closed, **ends}
    if isinstance(dtype, pd.DatetimeTZDtype):
        return _column_to_json(cells.tz_convert(None)) | {"zone": zone_to_json(dtype.tz)}
    if isinstance(dtype, pd.PeriodDtype):
        return {"dtype": str(dtype), "values": cells.asi8.tolist()}
    if isinstance(dtype, pd.SparseDtype):
        return _column_to_json(pd.Series(cells.to_dense()).array)
    if is_plain_dtype(dtype) and dtype.kind != "c":
        values = np.asarray(cells).view(np.int64).tolist() if dtype.kind in "mM" else np.asarray(cells).tolist()
        return {"dtype": dtype.name, "values": [each if math.isfinite(each) else str(each) for each in values]}
    values, name = cells.tolist(), str(dtype)
    if typed := _MASKED.fullmatch(name) or _ARROW.fullmatch(name):
        values = [None if missing else each for each, missing in zip(values, cells.isna(), strict=True)]
    return {"dtype": name if typed else "object", "values": value_to_json(values)}


def _column_from_json(data: Any) -> pd.Series[Any]:
    name = exactly(str, exactly(dict, data)["dtype"])
    if name == "interval":
        ends = index_from_json(data["left"]), index_from_json(data["right"])
        return pd.Series(pd.arrays.IntervalArray.from_arrays(*ends, closed=data["closed"]))
    stored = exactly(list, data["values"])
    if name == "category":
        dtype = pd.CategoricalDtype(index_from_json(data["categories"]), exactly(bool, data["ordered"]))
        return pd.Series(pd.Categorical.from_codes(_whole(stored), dtype=dtype))
    if _PERIOD.fullmatch(name):
        return pd.Series(pd.arrays.PeriodArray(_whole(stored), dtype=pd.PeriodDtype(name)))
    if name != "object" and not _MASKED.fullmatch(name) and not _ARROW.fullmatch(name):
        cells = pd.Series(_numbers(stored, plain_dtype(name)))
        return cells.dt.tz_localize("UTC").dt.tz_convert(zone_from_json(data["zone"])) if "zone" in data else cells
    return pd.Series(objects_from_json(stored), dtype=_known_here(name))


def _known_here(name: str) -> Any:
    """pandas 2 has no `str` dtype, and pyarrow may be absent."""
    if name == "str":
        return name if int(pd.__version__.partition(".")[0]) >= 3 else object
    if not _ARROW.fullmatch(name):
        return name
    if not find_spec("pyarrow"):
        return object
    import pyarrow as pa

    return pd.ArrowDtype(pa.type_for_alias(name.removesuffix("[pyarrow]")))


def _whole(stored: list[Any]) -> Any:
    return _numbers(stored, np.dtype(np.int64))


def _numbers(stored: list[Any], dtype: np.dtype[Any]) -> Any:
    allowed = {"b": (bool,), "f": (int, float)}.get(dtype.kind, (int,))
    for each in stored:
        if type(each) not in allowed and not (dtype.kind == "f" and each in ("nan", "inf", "-inf")):
            raise TypeError(f"{reprlib.repr(each)} does not belong in a column of {dtype}")
    if dtype.kind in "mM":
        return np.array(stored, np.int64).view(dtype)
    return np.array(list(map(float, stored)) if dtype.kind == "f" else stored, dtype)
