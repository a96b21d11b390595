"""A frame of answers as Python lists, or as a table whose columns each have one type."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def plain_lists(answers: pd.DataFrame) -> dict[str, list[Any]]:
    """Python's own values, with `None` for what is missing."""
    return {
        str(name): [None if gap else cell for cell, gap in zip(column.tolist(), column.isna(), strict=True)]
        for name, column in answers.items()
    }


def typed_table(answers: pd.DataFrame, backend: Any) -> Any:
    """A Polars frame or an Arrow table. A column whose values share no type has each as JSON text."""
    import narwhals as nw

    known = {"float64": nw.Float64(), "Int64": nw.Int64(), "boolean": nw.Boolean()}
    columns = {}
    for name, cells in plain_lists(answers).items():
        if (dtype := known.get(str(answers[name].dtype))) is None:
            cells, dtype = _typed(name, cells)
        if dtype == nw.Int64:
            cells = [None if cell is None else int(cell) for cell in cells]
        columns[name] = nw.new_series(name, cells, dtype, backend=backend).to_native()  # or it needs pyarrow
    return nw.from_dict(columns, backend=backend).to_native()


def _typed(name: str, cells: list[Any]) -> tuple[list[Any], Any]:
    import narwhals as nw

    if name == "error":  # it may quote a file's name that is no Unicode
        cells = [cell and cell.encode(errors="backslashreplace").decode() for cell in cells]
    with suppress(Exception):  # a pydantic class's own serializer may raise anything
        cells = [cell.model_dump(mode="json") if hasattr(cell, "model_dump") else cell for cell in cells]
    if name == "tool_calls" and all(map(_are_calls, cells)):  # one struct would give each tool the others' arguments
        cells = [cell and [call | {"arguments": _json(call["arguments"])} for call in cell] for cell in cells]
    try:
        dtype = _shared_type(cells)
    except (ValueError, RecursionError):
        return [None if cell is None else _json(cell) for cell in cells], nw.String()
    return [_fitted(cell, dtype) for cell in cells], dtype


def _are_calls(cell: object) -> bool:
    """A schema's field may be called tool_calls too."""
    listed = [] if cell is None else cell
    return isinstance(listed, list) and all(isinstance(call, dict) and "arguments" in call for call in listed)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()


def _shared_type(values: list[Any]) -> Any:
    """Raises a `ValueError` if no type holds them all unchanged."""
    import narwhals as nw

    given = [value for value in values if value is not None]
    kinds = {str if isinstance(value, str) else type(value) for value in given}
    if kinds <= {str}:
        "".join(given).encode()  # JSON can spell half a character, which a table cannot hold
        return nw.String()
    if kinds == {bool}:
        return nw.Boolean()
    if kinds <= {int, float}:
        bits = max((value.bit_length() for value in given if isinstance(value, int)), default=0)
        if bits <= (63 if kinds == {int} else 53):
            return nw.Int64() if kinds == {int} else nw.Float64()
    if kinds == {list}:
        return nw.List(_shared_type([item for value in given for item in value]))
    if kinds == {dict} and (keys := dict.fromkeys(key for value in given for key in value)):
        _shared_type(list(keys))
        if len(keys) <= 2 * max(map(len, given)):  # or else its keys are data, and each would become a field
            return nw.Struct({key: _shared_type([value.get(key) for value in given]) for key in keys})
    raise ValueError("no shared type")


def _fitted(value: Any, dtype: Any) -> Any:
    """With every field of its struct, and floats among floats, since Polars reads a type off the first values."""
    import narwhals as nw

    if value is None:
        return None
    if isinstance(dtype, nw.Struct):
        return {field.name: _fitted(value.get(field.name), field.dtype) for field in dtype.fields}
    if isinstance(dtype, nw.List):
        return [_fitted(item, dtype.inner) for item in value]
    return float(value) if dtype == nw.Float64 else value
