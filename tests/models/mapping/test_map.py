"""`llm.map`: templates, images, constraints and errors."""

import io
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pydantic
import pytest

import nbkit
from nbkit import NbkitError
from nbkit.core import progress
from nbkit.core.options import Option
from nbkit.models.base import client_of
from nbkit.models.mapping.run import MapRun
from nbkit.views.map_progress import duration
from tests.support import seeing
from tests.support.echo import echoing
from tests.support.hostile import HOSTILE
from tests.support.interrupting import requests_of
from tests.support.reference import greedy, logprobs
from tests.support.scripted import saying
from tests.views.test_views import Page

GREEDY = {"temperature": 0, "max_tokens": 5}
RED, BLUE = seeing.circle("red"), seeing.circle("blue")
COUNTRIES = pd.DataFrame({"country": ["France", "the United States of America", "Japan"]}, index=list("xyz"))


@pytest.fixture(scope="module")
def smol(reference, tokenizer):
    with nbkit.load(reference, tokenizer=tokenizer) as llm:
        yield llm


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    seeing.saved_model("idefics3", folder := tmp_path_factory.mktemp("idefics3"))
    with nbkit.load(folder, backend="transformers") as model:
        yield model


@pytest.fixture
def echo():
    with echoing().llm() as llm:
        yield llm


def test_answers_are_those_of_transformers(smol, reference, tokenizer):
    result = smol.map(COUNTRIES, "The capital of {{country}} is", raw=True, **GREEDY)
    assert list(result.columns) == ["output", "confidence", "stop_reason", "generated_tokens", "error"]
    assert result is smol.last_map
    for label, country in COUNTRIES.country.items():
        ids, rows = greedy(reference, tokenizer.encode(f"The capital of {country} is"), 5)
        confidence = pytest.approx(math.exp(rows[range(5), ids].mean()), abs=1e-3)
        assert result.loc[label].tolist() == [tokenizer.decode(ids), confidence, "length", 5, None]


def test_each_choice_has_a_column(smol, reference, tokenizer):
    choices = [" Paris", " Tokyo"]
    result = smol.map(COUNTRIES[::2], "The capital of {{country}} is", raw=True, choices=choices, temperature=0)
    assert result.output.tolist() == choices
    ids = tokenizer.encode("The capital of Japan is")
    endings = [[*tokenizer.encode(choice), tokenizer.eos_token_id] for choice in choices]
    whole = np.exp([sum(logprobs(reference, ids + ending)[-len(ending) :]) for ending in endings])
    assert result.loc["z", ["p_ Paris", "p_ Tokyo"]].tolist() == pytest.approx(whole / whole.sum(), abs=1e-3)


def test_a_schema_gives_values_and_errors_of_its_own(smol):
    class Place(pydantic.BaseModel):
        large: bool

    class Refused(Place):
        @pydantic.field_validator("large")
        @classmethod
        def never(cls, _):
            raise ValueError("not this")

    def row(schema, max_tokens=16):
        return smol.map(COUNTRIES[:1], "{{country}}", schema=schema, temperature=0, max_tokens=max_tokens).iloc[0]

    whole, cut, refused = row(Place), row(Place.model_json_schema(), 2), row(Refused)
    assert (whole.value, whole.error) == (Place(**json.loads(whole.output)), None)
    assert (cut.value, cut.stop_reason, "Raise max_tokens" in cut.error) == (None, "length", True)
    assert (refused.value, refused.output[0], "not this" in refused.error) == (None, "{", True)


@pytest.mark.heavy
def test_nan_cells_a_duplicate_index_a_name_with_spaces_and_an_unreadable_image(vlm, tmp_path):
    RED.save(tmp_path / "red.png"), BLUE.save(tmp_path / "blue.png")
    (tmp_path / "bad.png").write_text("no picture")
    frame = pd.DataFrame(
        {
            "the question": ["one", np.nan, "one", "one", "two", "two"],
            "photo": [str(tmp_path / f"{name}.png") for name in ("red", "red", "bad", "blue", "gone")] + [None],
            "unused": np.nan,
        },
        index=pd.Index([7, 7, 3, 3, 1, 0], name="id"),
    )
    before = frame.copy()
    result = vlm.map(frame, "{{the question}}", images="photo", **GREEDY)
    pd.testing.assert_index_equal(result.index, before.index)
    pd.testing.assert_frame_equal(frame, before)
    alone = [vlm.generate("one", images=image, **GREEDY) for image in (RED, BLUE)]
    assert result.output.tolist() == [alone[0].text, None, None, alone[1].text, None, None]
    assert result.confidence.dropna().tolist() == pytest.approx([each.confidence for each in alone], rel=1e-3)
    causes = [None, "the question is missing", "bad.png as an image", None, "gone.png", "photo is missing"]
    assert [error and cause in error for cause, error in zip(causes, result.error, strict=True)] == [
        cause and True for cause in causes
    ]
    assert (result.stop_reason == "error").tolist() == [bool(cause) for cause in causes]


@pytest.mark.heavy
def test_a_cell_that_can_only_be_an_image_is_one_at_its_place(vlm, tmp_path):
    RED.save(path := tmp_path / "red.png")
    data = path.read_bytes()
    cells = [RED, np.asarray(RED), path, data, io.BytesIO(data), {"bytes": data, "path": None}, [path], str(path)]
    result = vlm.map(pd.DataFrame({"photo": cells}), "one {{photo}} two", **GREEDY)
    seen, read = (vlm.generate(["one ", part, " two"], **GREEDY).confidence for part in (RED, str(path)))
    assert result.confidence.tolist() == pytest.approx([seen] * 8, rel=1e-3)
    for images, expected in (("photo", seen), (None, read)):
        strings = vlm.map(pd.DataFrame({"photo": [str(path)]}), "one {{photo}} two", images=images, **GREEDY)
        assert strings.confidence[0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.heavy
def test_a_changed_image_is_done_again(vlm, tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    frame = pd.DataFrame({"photo": [*paths, RED, RED]})
    RED.save(paths[0]), RED.save(paths[1])
    vlm.map(frame, "{{photo}} one", checkpoint=tmp_path / "rows", **GREEDY)
    BLUE.save(paths[1])
    finished = vlm.stats.finished
    result = vlm.map(
        pd.DataFrame({"photo": [*paths, RED, BLUE]}), "{{photo}} one", checkpoint=tmp_path / "rows", **GREEDY
    )
    assert vlm.stats.finished - finished == 2
    red, blue = (vlm.generate([image, " one"], **GREEDY).confidence for image in (RED, BLUE))
    assert result.confidence.tolist() == pytest.approx([red, blue, red, blue], rel=1e-3)


@pytest.mark.parametrize(
    ("columns", "template", "expected"),
    [
        ({"n": [1], "x": [2.5]}, "{{n}} {{ x }}", "1 2.5"),
        ({"a": ["{{b}}"], "b": ["no"]}, '{{a}} {"k": {"j": 1}} {b}', '{{b}} {"k": {"j": 1}} {b}'),
        ({0: ["zero"], "a.b (c)": ["dot"]}, "{{0}} {{a.b (c)}}", "zero dot"),
        ({"d": [{"k": [4, 5]}], "t": pd.to_datetime(["2020-02-03"])}, '{{d["k"][1]}} {{t.year}}', "5 2020"),
        ({"c": pd.Categorical(["é"]), "i": pd.array([3], "Int64"), "p": [Path("a.txt")]}, "{{c}}{{i}}{{p}}", "é3a.txt"),
    ],
)
def test_cells_are_filled_in_once_as_they_are(echo, columns, template, expected):
    assert echo.map(pd.DataFrame(columns), template).output[0] == expected


def test_rows_keep_their_order_though_they_end_out_of_it(echo):
    texts = [f"{number}" + "." * (number * 7 % 11) for number in range(300)]
    frame = pd.DataFrame({"text": texts}, index=pd.MultiIndex.from_product([range(30), range(10)]))
    pd.testing.assert_series_equal(echo.map(frame, "{{text}}").output, frame.text.astype(object), check_names=False)
    assert echo.map(frame[:0], "{{text}}").shape == (0, 6)


def test_the_output_is_the_answer_after_the_thinking():
    llm = saying("<think>", "hm", "</think>", "yes").llm()
    assert llm.map(COUNTRIES, "{{country}}").output.tolist() == ["yes"] * 3


def test_a_drawn_seed_is_recorded_and_gives_its_row_again(smol):
    result = smol.map(COUNTRIES.iloc[[0, 0]], "{{country}}", max_tokens=4)
    assert result.seed.nunique() == 2
    assert smol.generate("France", max_tokens=4, seed=int(result.seed.iloc[1])).text == result.output.iloc[1]


def test_one_rows_failure_is_that_rows_alone():
    llm = echoing(n_ctx=20, n_sequences=1).llm()
    result = llm.map(pd.DataFrame({"text": ["x" * 30, "ok", "a!b", "", "\ud800", "fine"]}, dtype=object), "{{text}}")
    assert result.output.tolist() == [None, "ok", "a", None, None, "fine"]
    for position, cause in {0: "30", 2: "it broke", 3: "empty", 4: "surrogate"}.items():
        assert cause in result.error[position]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"template": "{{contry}}"}, "Did you mean country"),
        ({"template": " "}, "template is empty"),
        ({"frame": 3}, "DataFrame"),
        ({"frame": pd.DataFrame([[1, 2]], columns=["country"] * 2)}, "several columns"),
        ({"frame": pd.DataFrame({"country": [None, RED]})}, "takes no images"),
        ({"images": "country"}, "takes no images"),
        ({"images": "countr"}, "Did you mean country"),
        ({"temprature": 0}, "Did you mean temperature"),
        ({"regex": "("}, "regex"),
        ({"system": "be brief"}, "template"),
        ({"executor": "spark"}, "'ray' or None"),
        ({"workers": 2}, "Add executor='ray'"),
        ({"executor": "ray"}, "only in memory"),
        ({"checkpoint": True}, "path of a file"),
    ],
)
def test_what_is_wrong_for_every_row_is_raised(echo, arguments, message):
    with pytest.raises(NbkitError, match=message):
        echo.map(**{"frame": COUNTRIES, "template": "{{country}}", **arguments})
    assert echo.stats.generated_tokens == 0


def test_only_a_window_of_rows_is_in_flight_and_closing_keeps_the_finished(echo):
    in_flight = []

    def watch(state):
        in_flight.append(echo.stats.running + echo.stats.waiting)
        if state.done > 300:
            echo.close()

    with progress.listening(watch), pytest.raises(NbkitError, match="closed"):
        echo.map(pd.DataFrame({"n": range(2000)}), "{{n}} and some more")
    assert 16 <= max(in_flight) <= 128
    kept = echo.last_map[echo.last_map.error.isna()]
    assert 300 < len(kept) < len(echo.last_map) == 2000
    assert kept.output.tolist() == [f"{n} and some more" for n in kept.index]


@pytest.mark.parametrize("text", HOSTILE, ids=ascii)
def test_text_from_a_frame_stays_text(text):
    frame = pd.DataFrame({text: [text, None]}, index=[text, text])
    run = MapRun(client_of(saying(text).llm()), frame, "{{" + text + "}}", nbkit.GenerationConfig())
    run.run()
    for view in (run.view().running(), run.view().ended(text)):
        page = Page(view.html)
        assert page.tags <= {"div", "pre", "span", "i", "b", "table", "tr", "td"}
        assert page.attributes <= {"class", "style"}
        assert page.text.count(text.replace("\x1b", "␛").replace("\u202e", "⟨U+202E⟩")) >= 5


def test_durations():
    assert [duration(s) for s in (0.1, 59.6, 125, 1800, 7500)] == [
        "1 s",
        "1 min 0 s",
        "2 min 5 s",
        "30 min",
        "2 h 5 min",
    ]


def test_a_first_row_that_fails_costs_no_request(echo):
    with requests_of(echo) as jobs:
        result = echo.map(pd.DataFrame({"text": ["a" * 10 * echo.info.n_ctx, "b"]}), "{{text}}")
    assert (result.output.tolist(), [job.prompt for job in jobs]) == ([None, "b"], ["b"])


@pytest.mark.parametrize("method", ["map", "generate_batch"])
def test_options_are_checked_once_for_any_number_of_rows(echo, monkeypatch, method):
    checked, check = [], Option.checked
    monkeypatch.setattr(Option, "checked", lambda self, value: (checked.append(self.name), check(self, value))[1])
    texts = [f"row {n}" for n in range(9)]
    arguments = (pd.DataFrame({"text": texts}), "{{text}}") if method == "map" else (texts,)
    getattr(echo, method)(*arguments, min_p=0.1)
    assert checked.count("min_p") == 1
