"""Values of no declared type, such as a frame's cells. What JSON lacks is `{"$": its kind, "value": ...}`."""

from __future__ import annotations

import base64
import dataclasses
import datetime as dt
import math
import os
import re
import reprlib
import uuid
import zoneinfo
from collections.abc import Callable, Mapping
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nbkit.core.messages import is_from
from nbkit.media.images import open_image
from nbkit.results.stored_arrays import (
    array_from_json,
    array_to_json,
    bytes_from_json,
    exactly,
    image_from_json,
    image_to_json,
    is_plain_dtype,
    shape_from_json,
)

if TYPE_CHECKING:
    from PIL.Image import Image


def value_to_json(value: Any) -> Any:
    """A dataclass or a pydantic object becomes a dict, an enum its value, and any unknown object its `repr`."""
    if isinstance(value, Enum):
        return value_to_json(value.value)
    if (
        value is None
        or isinstance(value, str)
        or type(value) in (bool, int)
        or (type(value) is float and math.isfinite(value))
    ):
        return value
    if isinstance(value, list):
        return list(map(value_to_json, value))
    if isinstance(value, Mapping) and all(isinstance(key, str) and key != "$" for key in value):
        return {key: value_to_json(each) for key, each in value.items()}
    if tagged := _tagged(value):
        return {"$": tagged[0], "value": tagged[1]}
    if isinstance(value, int):
        return int(value)
    if hasattr(type(value), "model_dump"):
        return value_to_json(value.model_dump())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return value_to_json({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    return {"$": "repr", "value": repr(value)}


def value_from_json(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(value_from_json, data))
    if not isinstance(data, dict):
        return data
    if "$" not in data:
        return {key: value_from_json(each) for key, each in data.items()}
    if (read := _READERS.get(exactly(str, data["$"]))) is None:
        raise ValueError(f"{reprlib.repr(data['$'])} is not a kind of value that nbkit writes")
    return read(data["value"])


def any_array_to_json(array: NDArray[Any]) -> dict[str, Any]:
    """An array of texts or objects lists its values."""
    if is_plain_dtype(array.dtype):
        return array_to_json(array)
    return {"dtype": "object", "shape": list(array.shape), "values": value_to_json(array.ravel().tolist())}


def any_array_from_json(data: Any) -> NDArray[Any]:
    if exactly(dict, data)["dtype"] != "object":
        return array_from_json(data)
    return objects_from_json(data["values"]).reshape(shape_from_json(data["shape"]))


def objects_from_json(data: object) -> NDArray[np.object_]:
    """One axis, even if the values are lists."""
    return np.fromiter(values := _items(data), object, len(values))


def zone_to_json(zone: dt.tzinfo | None) -> str | float | None:
    """Its name in the IANA database, or else its fixed offset in seconds. One with neither becomes UTC."""
    if zone is None:
        return None
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or (zone.utcoffset(None) or _ZERO).total_seconds()


def zone_from_json(data: Any) -> dt.tzinfo | None:
    if not isinstance(data, str):
        return None if data is None else dt.timezone(dt.timedelta(seconds=data))
    try:
        return zoneinfo.ZoneInfo(data) if data in _zones() else dt.timezone.utc
    except OSError:
        return dt.timezone.utc


def pictures_in(html: str) -> tuple[Image, ...]:
    """The thumbnails that the first release kept as HTML, in an evaluation's pickle."""
    found = re.findall(r"data:image/\w+;base64,([\w+/=]+)", html)
    return tuple(open_image(base64.b64decode(each)) for each in found)


def _tagged(value: Any) -> tuple[str, Any] | None:
    for name in ("NAType", "NaTType", "Timestamp", "Timedelta", "Period", "Interval"):
        if is_from(value, "pandas", name):
            return _of_pandas(name, value)
    if is_from(value, "PIL", "Image"):
        return "image", image_to_json(value)
    return next(((name, write(value)) for name, kind, write in _WRITERS if isinstance(value, kind)), None)


def _of_pandas(name: str, value: Any) -> tuple[str, Any]:
    match name:
        case "Timestamp":
            return "timestamp", [int(value.asm8.astype(np.int64)), value.unit, zone_to_json(value.tzinfo)]
        case "Timedelta":
            return "duration", [int(value.asm8.astype(np.int64)), value.unit]
        case "Period":
            return "period", [value.ordinal, value.freqstr]
        case "Interval":
            return "interval", value_to_json([value.left, value.right, value.closed])
    return name.removesuffix("Type"), None


def _pandas() -> Any:
    import pandas as pd

    return pd


def _items(data: object) -> list[Any]:
    return list(map(value_from_json, exactly(list, data)))


def _timestamp(count: int, unit: str, zone: object) -> Any:
    moment = _pandas().Timestamp(np.datetime64(exactly(int, count), unit))  # type: ignore[call-overload]
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone_from_json(zone))


def _datetime(text: str, zone: object) -> dt.datetime:
    moment = dt.datetime.fromisoformat(text)
    return moment.astimezone(zone_from_json(zone)) if isinstance(zone, str) else moment


@cache
def _zones() -> set[str]:
    return zoneinfo.available_timezones()


_ZERO = dt.timedelta()
_WRITERS: list[tuple[str, Any, Callable[[Any], Any]]] = [
    ("scalar", np.generic, lambda value: any_array_to_json(np.asarray(value))),
    ("float", float, str),
    ("tuple", tuple, lambda value: value_to_json(list(value))),
    ("set", set, lambda value: value_to_json(sorted(value, key=repr))),
    ("frozenset", frozenset, lambda value: value_to_json(sorted(value, key=repr))),
    ("dict", Mapping, lambda value: value_to_json(list(map(list, value.items())))),
    ("bytes", (bytes, bytearray), lambda value: base64.b64encode(value).decode()),
    ("array", np.ndarray, any_array_to_json),
    ("datetime", dt.datetime, lambda value: [value.isoformat(), zone_to_json(value.tzinfo)]),
    ("date", dt.date, dt.date.isoformat),
    ("time", dt.time, dt.time.isoformat),
    ("timedelta", dt.timedelta, lambda value: value // dt.timedelta(microseconds=1)),
    ("decimal", Decimal, str),
    ("fraction", Fraction, lambda value: [value.numerator, value.denominator]),
    ("complex", complex, str),
    ("uuid", uuid.UUID, str),
    ("path", os.PathLike, os.fsdecode),
]
_READERS: dict[str, Callable[[Any], Any]] = {
    "scalar": lambda data: any_array_from_json(data).reshape(())[()],
    "float": float,
    "tuple": lambda data: tuple(_items(data)),
    "set": lambda data: set(_items(data)),
    "frozenset": lambda data: frozenset(_items(data)),
    "dict": lambda data: dict(_items(data)),
    "bytes": bytes_from_json,
    "array": any_array_from_json,
    "datetime": lambda data: _datetime(*data),
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "timedelta": lambda data: dt.timedelta(microseconds=data),
    "decimal": lambda data: Decimal(exactly(str, data)),
    "fraction": lambda data: Fraction(*(exactly(int, each) for each in data)),
    "complex": complex,
    "uuid": uuid.UUID,
    "path": Path,
    "repr": str,
    "image": image_from_json,
    "NA": lambda _: _pandas().NA,
    "NaT": lambda _: _pandas().NaT,
    "timestamp": lambda data: _timestamp(*data),
    "duration": lambda data: _pandas().Timedelta(np.timedelta64(exactly(int, data[0]), data[1])),
    "period": lambda data: _pandas().Period(ordinal=exactly(int, data[0]), freq=exactly(str, data[1])),
    "interval": lambda data: _pandas().Interval(*_items(data)),
}
