"""What a cell becomes in a prompt, and which answer a row gets when no temperature is passed."""

import datetime as dt
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import nbkit
from nbkit.core.filled import spans_of
from nbkit.models.base import client_of
from nbkit.models.mapping.cluster import RayExecutor
from nbkit.models.mapping.run import MapRun
from tests.support.echo import echoing
from tests.support.scripted import with_logits

YEARS = pd.read_csv(io.StringIO("x,y\n1969,a\n,b\n2001,c")).x
TENTH = np.array([0.1, 2.5], dtype="float32")
DAYS = pd.to_datetime(["2020-02-03", None])


@pytest.fixture(scope="module")
def echo():
    with echoing().llm() as llm:
        yield llm


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        *[
            (YEARS.astype(kind), ["1969", None, "2001"])
            for kind in (float, "float32", "Int64", "Float64", object, "category", "double[pyarrow]")
        ],
        (YEARS.dropna(), ["1969", "2001"]),
        (pd.Series([1969, None]).astype("Int64").astype("category"), ["1969", None]),
        (pd.DataFrame({"x": [1969], "y": [0.5]}).apply(lambda row: row.x, axis=1), ["1969"]),
        (["unknown", 1969.0], ["unknown", "1969"]),
        ([4.0, 2.5, np.inf], ["4.0", "2.5", "inf"]),
        ([6.022e23, 1 / 3, 1234567.125], ["6.022e+23", "0.3333333333333333", "1234567.125"]),
        ([9007199254740991, None, -0.0], ["9007199254740991", None, "0"]),
        (pd.array([1234567890123456789, None], "Int64"), ["1234567890123456789", None]),
        (np.array([3e7, 16777216], "float32"), ["30000000", "16777216"]),
        *[
            (pd.Series(TENTH).astype(kind), ["0.1", "2.5"])
            for kind in ("float32", float, object, "category", pd.ArrowDtype(pa.float32()))
        ],
        (DAYS, ["2020-02-03", None]),
        (pd.Series(DAYS).astype("timestamp[us][pyarrow]"), ["2020-02-03", None]),
        (pd.Series([dt.datetime(2020, 2, 3), "soon", pd.NaT], dtype=object), ["2020-02-03", "soon", None]),
        (pd.to_datetime(["2020-02-03 00:00", "2020-02-03 09:30"]), ["2020-02-03 00:00:00", "2020-02-03 09:30:00"]),
        ([["a", "b"], np.array(["a", "b"], dtype=object)], ["['a', 'b']"] * 2),
    ],
)
def test_a_cell_reads_as_it_was_written(echo, column, expected):
    assert echo.map(pd.DataFrame({"x": column}), "{{x}}").output.tolist() == expected


def test_so_does_a_field_of_a_cell(echo):
    frame = pd.DataFrame({"x": [{"year": 1969.0, "t": DAYS[0]}, {"year": np.nan}, None]})
    assert echo.map(frame, '{{x["year"]}} {{x["t"]}}').output.tolist() == ["1969 2020-02-03", None, None]


def test_an_id_that_a_float_has_rounded_is_its_rows_error(echo):
    result = echo.map(pd.read_csv(io.StringIO("id,y\n1234567890123456789,a\n,b\n12,c")), "{{id}}")
    assert result.output.tolist() == [None, None, "12"]
    assert "dtype={'id': str}" in result.error[0]


@pytest.mark.parametrize("error", [ValueError("no text"), StopIteration(), RecursionError()], ids=repr)
def test_a_cell_whose_str_raises_is_its_rows_error(echo, error):
    class Broken:
        def __str__(self):
            raise error

        __repr__ = __str__

    frame = pd.DataFrame({"x": [Broken(), "fine", [Broken()]]}, index=[Broken(), 1, 2])
    (run := MapRun(client_of(echo), frame, "{{x}}", nbkit.GenerationConfig())).run()
    assert run.progress.result.output.tolist() == [None, "fine", None]
    assert f"{{{{x}}}} cannot be written as text ({type(error).__name__}" in run.view().ended("out").text
    with pytest.raises(nbkit.NbkitError, match="cannot be written as text"):
        MapRun(client_of(echo), frame, "{{shared}}", nbkit.GenerationConfig(), variables={"shared": Broken()})


def test_cells_and_variables_are_marked_as_data(echo):
    run = MapRun(
        client_of(echo), pd.DataFrame({"x": [12]}), "a {{x}} b {{y}}", nbkit.GenerationConfig(), variables={"y": "cde"}
    )
    [text] = run.prompts.parts(0)
    assert (text, spans_of(text)) == ("a 12 b cde", ((2, 4), (7, 10)))


@pytest.mark.parametrize("limit", [{"choices": ["0", "1"]}, {"schema": {"enum": [0, 1]}}], ids=["choices", "schema"])
def test_labels_are_the_likeliest_unless_a_temperature_is_passed(limit):
    row = np.full(257, -np.inf)
    row[[ord("0"), ord("1"), 256]] = 0.0, 0.1, 0.0
    llm, frame = with_logits(row).llm(), pd.DataFrame({"n": range(60)})
    for options in ({}, {"config": nbkit.GenerationConfig(max_tokens=8)}):
        result = llm.map(frame, "{{n}}", **limit, **options)
        assert (set(result.output), "seed" in result) == ({"1"}, False)
    for options in ({"temperature": 0.8}, {"config": nbkit.SamplerConfig(temperature=0.8)}):
        drawn = {llm.map(frame[:1], "{{n}}", seed=seed, **limit, **options).output[0] for seed in range(12)}
        assert drawn == {"0", "1"}


@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_the_checkpoint_and_ray_get_the_temperature_that_is_used(tiny_gguf, tmp_path):
    frame, limit = pd.DataFrame({"n": [1]}), {"schema": {"enum": [0, 1]}}
    llm = with_logits(np.zeros(257)).llm()
    for options, answered in (({}, 1), ({"temperature": 0}, 1), ({"temperature": 0.8}, 2)):
        llm.map(frame, "{{n}}", checkpoint=tmp_path / "rows", **limit, **options)
        assert llm.stats.finished == answered
    with nbkit.load(tiny_gguf) as model:
        settings = RayExecutor(
            MapRun(client_of(model), frame, "{{n}}", nbkit.GenerationConfig(**limit)), None, None
        )._plan.generation
        assert client_of(model).submit("one", settings).config.temperature == 0


def test_a_runs_timeout_is_positional_as_on_a_future():
    with echoing(delay=0.05).llm() as llm:
        run = llm.submit("a" * 1000)
        for timeout in (0.01, 0, -1):
            with pytest.raises(TimeoutError):
                run.result(timeout)
        assert run.cancel()
        assert llm.submit("ab").result(600).text == "ab"
