"""One face for every kind of table: its columns as pandas has them, and a frame of answers in its own kind."""

from __future__ import annotations

import os
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.core.errors import InputError
from nbkit.core.messages import is_from
from nbkit.core.tables import reading, writing

if TYPE_CHECKING:
    import pandas as pd

_KINDS = "a pandas DataFrame, a Polars frame, an Arrow table, a Hugging Face Dataset or a list of dicts"
_REORDERS = re.compile(r"^\s*(?:\w+ )*(?:JOIN:|(?:AGGREGATE|UNIQUE)\[maintain_order: false)", re.MULTILINE)


class Table(ABC):
    """`names` are its headers as text. A column is read only when it is asked for, and the table is never changed."""

    caveat: str | None = None
    """What a user must know to line up a result with the table."""

    def __init__(self, headers: Sequence[Any], length: int) -> None:
        self._headers, self._length = list(headers), length
        self.names = [str(header) for header in self._headers]

    def __len__(self) -> int:
        return self._length

    @property
    def index(self) -> pd.Index[Any]:
        import pandas as pd

        return pd.RangeIndex(self._length)

    def column(self, name: str) -> pd.Series[Any]:
        return self._read(self._headers[self.names.index(name)] if self._headers else name)

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame({header: self._read(header) for header in self._headers}, self.index)

    @abstractmethod
    def like(self, answers: pd.DataFrame) -> Any:
        """These columns, as the kind of table that this is."""

    @abstractmethod
    def _read(self, header: Any) -> pd.Series[Any]: ...


class _Pandas(Table):
    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__(list(frame.columns), len(frame))
        self._frame = frame

    @property
    def index(self) -> pd.Index[Any]:
        return self._frame.index

    def frame(self) -> pd.DataFrame:
        return self._frame

    def like(self, answers: pd.DataFrame) -> pd.DataFrame:
        return answers

    def _read(self, header: Any) -> pd.Series[Any]:
        return self._frame.iloc[:, self.names.index(str(header))] if self.names else reading.series([None] * len(self))


class _Rows(Table):
    """A list of dicts. A key that a row lacks is a missing cell."""

    def __init__(self, rows: Sequence[Any], name: str) -> None:
        for at, row in enumerate(rows):
            if not isinstance(row, Mapping):
                cure = 'Write [{"text": each} for each in texts].' if isinstance(row, str) else "Make it one."
                raise InputError(f"{name} must have a dict for each row, and row {at} is {reprlib.repr(row)}. {cure}")
            if isinstance(row.get(None), list):  # where csv.DictReader puts them
                raise InputError(
                    f"{name} has more cells in row {at} than its header has names: {reprlib.repr(row[None])}. "
                    "Check the file's delimiter, its quotes and its first line."
                )
        super().__init__(list(dict.fromkeys(key for row in rows for key in row)), len(rows))
        self._rows = list(rows)

    def like(self, answers: pd.DataFrame) -> list[dict[str, Any]]:
        columns = writing.plain_lists(answers)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _read(self, header: Any) -> pd.Series[Any]:
        return reading.series([row.get(header) for row in self._rows])


class _Columns(Table):
    """A dict of lists, such as a slice of a Dataset."""

    def __init__(self, columns: Mapping[Any, Any], name: str) -> None:
        lengths = {len(cells): header for header, cells in columns.items()}
        if len(lengths) > 1:
            counts = " and ".join(f"{header} has {length:,}" for length, header in list(lengths.items())[:2])
            raise InputError(f"{name} must have as many rows in each column, but {counts}. Fill the gaps with None.")
        super().__init__(list(columns), max(lengths))
        self._columns = columns

    def like(self, answers: pd.DataFrame) -> dict[str, list[Any]]:
        return writing.plain_lists(answers)

    def _read(self, header: Any) -> pd.Series[Any]:
        cells = self._columns[header]
        return reading.series(listed if (listed := reading.column_cells(cells)) is not None else list(cells))


class _Typed(Table):
    """A Polars frame or an Arrow table. A lazy frame is collected once, so that its columns stay in step."""

    def __init__(self, native: Any, name: str) -> None:
        import narwhals as nw

        self._lazy = is_from(native, "polars", "LazyFrame")
        if self._lazy and _REORDERS.search(native.explain(optimized=False)):
            self.caveat = (
                "This query may give its rows in another order each time, and the answers are in the order of this "
                "run. To line them up, collect() it first and pass that frame."
            )
        try:
            self._frame = nw.from_native(native.collect() if self._lazy else native, eager_only=True)
        except nw.exceptions.DuplicateError:
            raise InputError(f"{name} has several columns of one name. Rename or drop all but one.") from None
        super().__init__(self._frame.columns, len(self._frame))

    def like(self, answers: pd.DataFrame) -> Any:
        native = writing.typed_table(answers, self._frame.implementation)
        return native.lazy() if self._lazy else native

    def _read(self, header: Any) -> pd.Series[Any]:
        return reading.series(reading.typed_cells(self._frame.get_column(header)) if self.names else [])


class _Dataset(Table):
    def __init__(self, dataset: Any, name: str) -> None:
        if dataset.format["type"] == "custom":
            raise InputError(
                f"{name} has a transform, which nbkit does not run. Apply it with the dataset's own map(), or drop it "
                "with with_format(None)."
            )
        super().__init__(dataset.column_names, len(dataset))
        self._dataset = dataset

    @cached_property
    def _arrow(self) -> Any:
        """The rows in the dataset's order. Nothing is copied or decoded."""
        return self._dataset.with_format("arrow")[:]

    def like(self, answers: pd.DataFrame) -> Any:
        from datasets import Dataset

        return Dataset(writing.typed_table(answers, "pyarrow"))

    def _read(self, header: Any) -> pd.Series[Any]:
        if not len(self):
            return reading.series([])
        return reading.dataset_series(self._arrow[header], self._dataset.features[header])


def table_of(given: Any, name: str = "The frame") -> Table:
    """`name` is what an error calls it."""
    if isinstance(given, Table):
        return given
    if is_from(given, "pandas", "Series") or is_from(given, "polars", "Series"):
        if given.name is None or (isinstance(given.name, str) and not given.name):
            raise InputError(f'{name} must be {_KINDS}, not a Series with no name. Call its to_frame("text").')
        given = given.to_frame()
    if is_from(given, "pandas", "DataFrame"):
        return _Pandas(given)
    if is_from(given, "polars", "DataFrame", "LazyFrame") or is_from(given, "pyarrow", "Table"):
        return _Typed(given, name)
    if is_from(given, "datasets", "Dataset"):
        return _Dataset(given, name)
    if isinstance(given, (list, tuple)):
        return _Rows(given, name)
    if isinstance(given, Mapping) and given and all(map(_is_column, given.values())):
        return _Columns(given, name)
    kind = type(given).__name__
    raise InputError(f"{name} must be {_KINDS}, not a{'n' * (kind[0] in 'AEIOUaeiou')} {kind}. {_cure(given)}")


def as_frame(given: Any, name: str = "The frame") -> pd.DataFrame:
    """Any kind of table as a pandas frame, with each cell as it is there."""
    return table_of(given, name).frame()


def _is_column(value: object) -> bool:
    listed = isinstance(value, (list, tuple, range)) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return listed or reading.is_column(value)


def _cure(given: Any) -> str:
    if is_from(given, "datasets", "DatasetDict", "IterableDatasetDict"):
        return f"Pass one of its splits, as in data[{next(iter(given), 'test')!r}]. It has {reprlib.repr(list(given))}."
    if is_from(given, "datasets", "IterableDataset"):
        return "A stream may have no end. Pass some of its rows: datasets.Dataset.from_list(list(data.take(1000)))."
    if isinstance(given, (str, os.PathLike)):
        return "If it names a file, read that first, as with pd.read_csv."
    if isinstance(given, Iterator):
        return "Pass list(rows)."
    if reading.is_column(given):
        return "Pass the table that this column is from."
    if isinstance(given, Mapping) and not any(isinstance(each, Mapping) for each in given.values()):
        return "For one row, put it in a list."
    return "Convert it first."
