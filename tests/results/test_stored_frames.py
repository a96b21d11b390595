"""Frames, and values of no declared type, come back as they were. pandas' own assertions judge that."""

from __future__ import annotations

import dataclasses
import datetime as dt
import json
import math
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pytest
from numpy.typing import NDArray

import nbkit
from nbkit.results.codec import from_json, to_json
from tests.support.saved import PICTURE

OSLO = zoneinfo.ZoneInfo("Europe/Oslo")
DAYS = pd.to_datetime(["2024-10-27 00:30:00.000000001", None, "2024-10-27 01:30:00.0"])  # Oslo has 02:30 twice
COLUMNS = {
    "floats": np.array([0.1, math.nan, -math.inf], np.float32),
    "doubles": [1 / 3, -0.0, 5e-324],
    "large": np.array([0, 2**63 + 1, 2**64 - 1], np.uint64),
    "small": np.array([-1, 0, 1], np.int8),
    "flags": [True, False, True],
    "masked": pd.array([2**62 + 1, None, 0], "Int64"),
    "masked floats": pd.array([0.1, None, math.inf], "Float32"),
    "masked flags": pd.array([True, None, False], "boolean"),
    "texts": ["nan", None, ""],
    "strings": pd.array(["a", None, "<NA>"], "string"),
    "objects": pd.Series(["a", None, math.nan], dtype=object).to_numpy(),
    "lists": [["a", "b"], ["c", "d"], ["e", None]],
    "tuples": [(1, 2), (3, 4), (5, 6)],
    "dates": DAYS,
    "seconds": DAYS.as_unit("s"),
    "zoned": DAYS.tz_localize("UTC").tz_convert(OSLO),
    "utc": DAYS.tz_localize("UTC"),
    "offset": DAYS.tz_localize(dt.timezone(dt.timedelta(hours=5.5))),
    "durations": DAYS - DAYS[0],
    "months": DAYS.to_period("M"),
    "categories": pd.Categorical(["b", None, "a"], ["c", "b", "a"], ordered=True),
    "bins": pd.cut([1, 5, math.nan], [0, 2, 9]),
    "intervals": pd.interval_range(DAYS[0].floor("D"), periods=3),
    "arrow": pd.array([1, None, 3], "int32[pyarrow]"),
    "arrow texts": pd.array(["a", None, "b"], pd.ArrowDtype(pa.string())),
    "arrow dates": pd.array([dt.date(2024, 1, 2), None, dt.date.min], "date32[pyarrow]"),
}
VALUES = [
    *(None, True, 2**70, -math.inf, "\ud800 \0", b"\xff", 1 + 2j, Decimal("1.10"), Fraction(1, 3), uuid.UUID(int=5)),
    *((1, [2, (3,)]), {1, 2}, frozenset("a"), {1: "a", (2, 3): None}, {"$": "tuple", "value": [1]}, Path("a/b")),
    *(dt.date(1, 2, 3), dt.time(4, 5), dt.timedelta(-1, 2, 3), dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=OSLO)),
    *(pd.NA, pd.NaT, COLUMNS["zoned"][2], COLUMNS["durations"][2], pd.Period("2024Q1"), pd.Interval(0, 1.5, "left")),
    *(np.float32(0.1), np.float64(0.1), np.bool_(True), np.datetime64("2024-01-02"), np.array([[1], [2]], np.uint8)),
]


def again(value, kind):
    return from_json(json.loads(json.dumps(to_json(value, kind), allow_nan=False)), kind)


@dataclasses.dataclass
class Held:
    frame: pd.DataFrame


@dataclasses.dataclass
class Numbers:
    array: NDArray[Any]


@pytest.mark.parametrize("name", COLUMNS)
def test_a_dtype_is_kept_in_a_column_an_index_and_a_level(name):
    cells = pd.Series(COLUMNS[name], dtype=object if name == "objects" else None)
    frames = [
        cells.to_frame(name),
        cells.to_frame()[:0],
        pd.DataFrame(index=pd.Index(cells.array, tupleize_cols=False)),
    ]
    if name != "lists":
        frames.append(pd.DataFrame({"n": [1, 2, 3]}, pd.MultiIndex.from_arrays([cells, [7, 7, 8]], names=[name, None])))
    for frame in frames:
        back = again(Held(frame), Held).frame
        pd.testing.assert_frame_equal(back, frame, check_exact=True, check_index_type=True, check_column_type=True)
        assert repr(back.to_dict("split")) == repr(frame.to_dict("split"))


def test_labels_are_kept():
    frame = pd.DataFrame([[1, "a", 2.5]] * 2, pd.date_range("2024", periods=2, freq="W"), columns=["x", "x", 3])
    wide = frame.set_axis(pd.MultiIndex.from_product([["p"], [1, 2, 3]]), axis=1).set_axis(pd.RangeIndex(9, 3, -3))
    numbered = pd.DataFrame(index=pd.MultiIndex.from_arrays([["a"], ["b"]], names=[1, 0]))
    assert again(Held(numbered), Held).frame.index.tolist() == [("a", "b")]
    for each in (frame, wide, pd.DataFrame()):
        back = again(Held(each), Held).frame
        pd.testing.assert_frame_equal(back, each, check_index_type=True, check_column_type=True, check_freq=True)


def test_what_a_frame_holds_unseen_is_not_stored():
    names = pd.Categorical(["Bo", "Al", "private"])
    frame = pd.DataFrame({"name": names}, pd.CategoricalIndex(names))[:2]
    frame.attrs["source"] = "private"
    assert "private" not in json.dumps(to_json(Held(frame), Held))
    pd.testing.assert_frame_equal(again(Held(frame), Held).frame, frame, check_categorical=False)


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_a_value_is_kept(value):
    assert repr(again([value, {"in": value}], Any)) == repr([value, {"in": value}])


def test_an_object_of_the_callers_class_becomes_plain_data():
    class Pet(pydantic.BaseModel):
        age: int

    values = [Pet(age=3), nbkit.BoundingBox(1, 2, 3, 4), nbkit.StopReason.EOS, range(3), PICTURE]
    assert again(values, Any) == [{"age": 3}, {"x": 1, "y": 2, "width": 3, "height": 4}, "eos", "range(0, 3)", PICTURE]


@pytest.mark.parametrize("dtype", ["float16", "float32", ">f8", "int64", "bool"])
def test_an_array_is_kept_bit_for_bit_in_little_room(dtype):
    size = np.dtype(dtype).itemsize
    noise = np.frombuffer(np.random.default_rng(0).bytes(60_000 * size), dtype if dtype != "bool" else "uint8")
    noise = (noise > 127 if dtype == "bool" else noise).reshape(20, 30, 100).T  # with every kind of NaN
    for array, most in ((noise, 1.34), (np.zeros_like(noise), 0.01)):
        back = again(Numbers(array), Numbers).array
        assert (back.shape, back.dtype.name, back.flags.writeable) == (array.shape, array.dtype.name, True)
        assert back.astype(dtype).tobytes() == array.tobytes()
        assert len(json.dumps(to_json(Numbers(array), Numbers))) < most * array.nbytes
