"""Polars frames, Arrow tables, Hugging Face datasets, and lists and dicts, wherever a pandas frame goes."""

import csv
import datetime as dt
import io
import json
import subprocess
import sys
from decimal import Decimal

import av
import datasets
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pydantic
import pytest
from datasets import ClassLabel, Dataset, Features, Value

import nbkit
from nbkit import NbkitError, metrics
from nbkit.core import placeholders
from nbkit.core.embedding import checked_items
from nbkit.core.tables.kinds import table_of
from nbkit.media.images import open_image
from nbkit.media.parts import PartReader
from nbkit.models.mapping.prompts import RowPrompts
from nbkit.simit.labelled import labelled_rows
from tests.support import seeing
from tests.support.echo import echoing
from tests.support.interrupting import requests_of
from tests.support.scripted import hashing, saying, with_logits

KINDS = {
    "polars": pl.from_arrow,
    "lazy": lambda table: pl.from_arrow(table).lazy(),
    "arrow": lambda table: table,
    "dataset": lambda table: Dataset(table[::-1]).select(range(len(table))[::-1]).with_format("numpy"),
    "rows": pa.Table.to_pylist,
    "columns": pa.Table.to_pydict,
}
WORDS = pa.table({"word": ["a", None, "b"], "answer": ["a", "b", "c"]})
# A column, and how its first cell must be written. The second is missing.
CELLS = [
    (pa.array([2**62 + 1, None]), "4611686018427387905"),
    (pa.array([2**64 - 1, None], pa.uint64()), "18446744073709551615"),
    (pa.array([1969.0, float("nan")]), "1969"),
    (pa.array([0.1, None], pa.float32()), "0.1"),
    (pa.array([True, None]), "True"),
    (pa.array([Decimal("1.50"), None]), "1.50"),
    (pa.array([dt.date(2020, 2, 3), None]), "2020-02-03"),
    (pa.array([dt.datetime(2020, 2, 3), None]), "2020-02-03"),
    (pa.array([dt.datetime(2020, 2, 3, 4, tzinfo=dt.timezone.utc), None]), "2020-02-03 04:00:00+00:00"),
    (pa.array([10**9 + 1, None], pa.timestamp("ns", "Asia/Tokyo")), "1970-01-01 09:00:01.000000001+09:00"),
    (pa.array([[[0.5, 2]], None]), "[[0.5, 2.0]]"),
    (pa.array([dt.timedelta(days=1), None]), "1 days 00:00:00"),
    (pa.array([["a", None], None]), "['a', None]"),
    (pa.array([{"n": [1, 2]}, None]), "{'n': [1, 2]}"),
    (pa.array(["red", None]).dictionary_encode(), "red"),
]


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def echo():
    with echoing().llm() as llm:
        yield llm


def rows_of(table):
    if isinstance(table, (pl.DataFrame, pl.LazyFrame)):
        return table.lazy().collect().to_dicts()
    if isinstance(table, dict):
        return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    if isinstance(table, pd.DataFrame):
        return table.astype(object).where(table.notna(), None).to_dict("records")
    return table.to_pylist() if isinstance(table, pa.Table) else list(table)


@pytest.mark.parametrize("name", [*KINDS, "pandas"])
def test_a_cell_is_written_the_same_in_every_kind(echo, name):
    kind = KINDS.get(name, lambda table: table.to_pandas(integer_object_nulls=True))
    table = kind(pa.table({f"c{at}": column for at, (column, _) in enumerate(CELLS)}))
    for at, (_, text) in enumerate(CELLS):
        first, second = rows_of(echo.map(table, f"{{{{c{at}}}}}", temperature=0))
        assert first["output"] == text
        assert f"c{at} is missing in this row" in second["error"]


@pytest.mark.parametrize("options", [{"choices": ["x", "y"]}, {"samples": 3, "max_tokens": 2}])
def test_the_answers_come_in_the_same_kind_and_share_a_checkpoint_with_pandas(kind, options, tmp_path):
    given, options = kind(WORDS), {"checkpoint": tmp_path / "rows.jsonl", **options}
    with hashing().llm() as llm:
        expected = llm.map(WORDS.to_pandas(), "{{word}}", **options)
        with requests_of(llm) as jobs:
            result = llm.map(given, "{{word}}", **options)
        assert result is llm.last_map
    assert (type(result), rows_of(result), jobs) == (type(given), rows_of(expected), [])


def test_an_interrupt_leaves_the_same_kind(echo, kind):
    def vote_on(text):
        if text == "b":
            raise KeyboardInterrupt
        return text

    with pytest.raises(KeyboardInterrupt):
        echo.map(given := kind(WORDS), "{{word}}", samples=1, vote_on=vote_on)
    assert type(echo.last_map) is type(given)
    assert [row["stop_reason"] for row in rows_of(echo.last_map)][1:] == ["error", "user"]


def test_an_empty_table_gives_one(echo, kind):
    assert rows_of(echo.map(kind(WORDS[:0]), "{{word}}")) == []


def test_scores_are_the_same_in_every_kind(echo, kind):
    expected = nbkit.evaluate(echo, WORDS.to_pandas(), "{{Word}}").to_frame()
    result = nbkit.evaluate(echo, kind(WORDS), "{{Word}}").to_frame()
    assert (rows_of(result), result.score.tolist()) == (rows_of(expected), [1, 0, 0])


def test_a_float32_keeps_its_digits_as_an_answer_and_inside_a_cell(echo):
    nested = pl.Struct({"xs": pl.List(pl.Float32)})
    frame = pl.DataFrame({"q": [{"xs": [0.1]}], "answer": [0.1]}, {"q": nested, "answer": pl.Float32})
    assert echo.map(frame, "{{q}}")["output"][0] == "{'xs': [0.1]}"
    assert nbkit.evaluate(echo, frame, "0.1").to_frame().references[0] == ["0.1"]


def test_fields_and_a_classs_values_get_types():
    class Pet(pydantic.BaseModel):
        age: int
        toys: list[str]
        tame: bool = True

    with saying('{"age": 3, "toys": ["ball"]}').llm() as llm:
        result = llm.map(pl.from_arrow(WORDS), "{{word}}", schema=Pet)
        assert llm.map(WORDS.to_pylist(), "{{word}}", schema=Pet)[0]["value"] == Pet(age=3, toys=["ball"])
    assert result["value"].to_list()[:2] == [{"age": 3, "toys": ["ball"], "tame": True}, None]
    assert result.select("age", "toys", "tame", "error").dtypes == [pl.Int64, pl.List(pl.String), pl.Boolean, pl.String]


@pytest.mark.parametrize("name", ["polars", "arrow", "dataset"])
def test_no_value_is_lost_to_a_columns_type(name):
    calls = [[{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": 2}}], []]
    typed = {"numbers": [[1], [2.5, None]], "late": [{"a": []}, {"a": [{"b": 1}]}], "none": [None, None]}
    odd = {"mixed": [1, "1"], "huge": [2**70, 1], "empty": [{}, {}], "half": ["\ud800", "é"], "flag": [[True], [1]]}
    answers = pd.DataFrame({**typed, **odd, "tool_calls": calls, "error": ["\udcff", None]}, dtype=object)
    rows = rows_of(table_of(KINDS[name](WORDS)).like(answers))
    assert {key: [row[key] for row in rows] for key in typed} == typed
    assert {key: [json.loads(row[key]) for row in rows] for key in odd} == odd
    assert [json.loads(call["arguments"]) for call in rows[0]["tool_calls"]] == [{"a": 1}, {"b": 2}]


def test_a_key_that_a_row_lacks_is_a_missing_cell_and_only_exact_integers_become_floats(echo):
    result = echo.map([{"n": 1}, {"other": 0}, {"n": 2.5, 7: "x"}, {"n": 10**30}], "{{n}}")
    assert [row["output"] for row in result] == ["1", None, "2.5", str(10**30)]
    assert echo.map([{"n": 1}, {"n": 2.5}], "{{n}}")[0]["output"] == "1.0"  # as in pandas, Polars and Arrow


def test_a_query_that_may_reorder_its_rows_is_warned_of(echo):
    lazy = pl.LazyFrame({"word": ["JOIN:", "b"]})
    for query in (lazy.unique(), lazy.group_by("word").len(), lazy.join(lazy, on="word")):
        with pytest.warns(UserWarning, match=r"collect\(\) it first"):
            echo.map(query, "{{word}}")
    assert echo.map(lazy.unique(maintain_order=True), "{{word}}").collect()["output"].to_list() == ["JOIN:", "b"]


def labelled(labels, names=("neg", "pos"), **columns):
    return Dataset.from_dict({"answer": labels, **columns}).cast_column("answer", ClassLabel(names=list(names)))


def test_a_class_label_is_read_as_its_name(echo):
    data = labelled([1, 0, -1], text=["pos", "pos", "neg"])
    assert list(echo.map(data, "{{answer}}")["output"]) == ["pos", "neg", None]
    result = nbkit.evaluate(echo, data, "{{text}}")
    assert (result.score, list(result.to_frame().references)) == (0.5, [["pos"], ["neg"], []])
    with pytest.raises(NbkitError, match="A test split often hides them"):
        nbkit.evaluate(echo, data.select([2]), "{{text}}")


@pytest.mark.parametrize("names", ["AB", "01", ("choice1", "choice2"), ("cat", "dog")])
def test_a_class_label_names_an_option(names):
    data = labelled([1, 0], names, q=["Barks?", "Purrs?"], choice1=["cat"] * 2, choice2=["dog"] * 2)
    with with_logits([0] * 256).llm() as llm:
        rows = nbkit.evaluate(llm, data, "{{q}}").to_frame()
    assert list(rows.references) == [["B"], ["A"]]


def test_a_datasets_pictures_are_read_as_files_and_its_sounds_are_left_alone(tmp_path):
    seeing.saved_model("idefics3", tmp_path)
    (red := seeing.circle("red")).save(file := io.BytesIO(), "PNG")
    (blue := seeing.circle("blue")).save(path := str(tmp_path / "blue.png"))
    cells = [{"bytes": each, "path": name} for each, name in [(file.getvalue(), None), (None, path), (b"bad", None)]]
    table = pa.table({"photo": [*cells, None], "both": [cells[:2]] * 4, "clip": [cells[2]] * 4, "answer": ["a"] * 4})
    features = {"photo": datasets.Image(), "both": datasets.List(datasets.Image()), "clip": datasets.Audio()}
    data = Dataset(table.cast(Features({**features, "answer": Value("string")}).arrow_schema))
    options = {"temperature": 0, "max_tokens": 2}
    with nbkit.load(tmp_path, backend="transformers") as vlm:
        expected = [vlm.generate([*each, "What?"], **options).confidence for each in ([red], [blue], [red, blue])]
        result = nbkit.evaluate(vlm, data, "{{photo}}What?", **options).to_frame()
        both = vlm.map(data.select([0]), "What?", images="both", **options)
        with pytest.raises(NbkitError, match=r"clip is a column of Audio.*Transcribe"):
            vlm.map(data, "{{clip}}")
    assert [*result.confidence[:2], *both["confidence"]] == pytest.approx(expected, abs=1e-5)
    assert result.error.notna().tolist() == [False, False, True, True]


DATA = Dataset(WORDS)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (datasets.DatasetDict(train=DATA, test=DATA), r"one of its splits, as in data\['train'\]"),
        (DATA.to_iterable_dataset(), r"not an IterableDataset.*take\(1000\)"),
        (DATA.with_transform(lambda batch: batch), "has a transform"),
        (DATA["word"], "the table that this column is from"),
        ({"word": ["a"], "answer": ["a", "b"]}, "word has 1 and answer has 2"),
        ({"word": "a"}, "For one row, put it in a list"),
        (["a", "b"], "row 0 is 'a'. Write"),
        (list(csv.DictReader(["word", "a", "b,c"])), r"more cells in row 1 than its header has names: \['c'\]"),
        (iter([]), r"Pass list\(rows\)"),
        (pl.Series(["a"]), "a Series with no name"),
        (pa.table([["a"], ["b"]], names=["word", "word"]), "several columns of one name"),
    ],
)
def test_what_is_no_table_gets_its_cure(echo, given, message):
    with pytest.raises(NbkitError, match=message):
        echo.map(given, "{{word}}")


def test_a_table_or_a_column_in_a_prompt_is_written_whole():
    table = pa.table({"n": [f"row {n} " + "long " * 20 for n in range(100)]})
    for each in (table, pl.from_arrow(table), Dataset(table)):
        assert placeholders.fill("{{t}}", {"t": each}) == placeholders.fill("{{t}}", {"t": table.to_pandas()})
        assert placeholders.fill('{{t["n"]}}', {"t": each}) == str(table["n"].to_pylist())


def test_polars_needs_no_pyarrow():
    script = """
import sys
sys.modules["pyarrow"] = None
import nbkit, polars as pl
from tests.support.echo import echoing
frame = pl.DataFrame({"words": [["a"], ["b"]], "answer": pl.Series(["a", "c"], dtype=pl.Categorical)})
with echoing().llm() as llm:
    print(llm.map(frame, "{{words[0]}}")["output"].to_list(), nbkit.evaluate(llm, frame, "{{words[0]}}").score)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "['a', 'b'] 0.5\n", done.stderr


def test_grade_takes_every_kind_and_a_classs_number_for_its_name(kind):
    assert nbkit.grade(kind(WORDS), predictions="word").to_frame().score.tolist() == [1, 0, 0]
    assert nbkit.grade(labelled([1, 0, 0], output=[1, 1, 0])).to_frame().score.tolist() == [1, 0, 1]


def test_a_column_of_any_kind_is_texts_to_embed_and_its_numbers_are_no_token_ids():
    table = pa.table({"text": ["a", "b"], "n": [1, 2]})
    for each in (table, pl.from_arrow(table), Dataset(table)):
        assert checked_items(each["text"]) == ["a", "b"]
        with pytest.raises(NbkitError, match="Text 0 must be a string"):
            checked_items(each["n"])


def test_a_datasets_pictures_go_to_simit_and_to_images():
    data = Dataset.from_dict({"image": [seeing.circle("red")] * 2, "question": ["Red?"] * 2, "answer": ["yes"] * 2})
    rows = labelled_rows(data, data.column_names, lambda image, _: [open_image(image)], metrics.exact_match, None)
    assert rows[0].parts[0].tobytes() == seeing.circle("red").tobytes()
    for column in (data["image"], data.data["image"], pl.from_arrow(data.data["image"])):
        assert [part["image"].tobytes() for part in PartReader().images(column)] == [rows[0].parts[0].tobytes()] * 2


def test_a_datasets_files_are_not_copied_into_memory():
    table = pa.table({"photo": [{"bytes": b"x" * 10**6, "path": "a.png"}] * 200})
    data, process = Dataset(table.cast(Features(photo=datasets.Image()).arrow_schema)).shuffle(0), psutil.Process()
    before = process.memory_info().rss
    frame = table_of(data).frame()
    assert process.memory_info().rss - before < 10**8
    assert frame.photo[199].read()["path"] == "a.png"


def test_a_datasets_video_needs_no_name():
    with av.open(file := io.BytesIO(), "w", format="mp4") as movie:
        stream = movie.add_stream("mpeg4", width=32, height=32)
        for _ in range(10):
            movie.mux(stream.encode(av.VideoFrame.from_image(seeing.circle("red"))))
        movie.mux(stream.encode())
    table = pa.table({"clip": [{"bytes": file.getvalue(), "path": None}]})
    data = Dataset(table.cast(Features(clip=datasets.Video()).arrow_schema))
    assert [part.size for part in RowPrompts(data, "{{clip}}", PartReader()).parts(0)] == [(32, 32)] * 8
