"""The columns of `map` for a schema's fields."""

import datetime
import json
import shutil
from typing import Literal

import pandas as pd
import pydantic
import pytest

import nbkit
from nbkit.models.base import client_of
from nbkit.models.mapping.run import MapRun
from tests.support.echo import echoing
from tests.support.kernel import ROOT
from tests.support.reciting import reciting

RELEASED = ["output", "confidence", "stop_reason", "generated_tokens", "error", "value"]
INTEGER = {"type": "integer"}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


class Owner(pydantic.BaseModel):
    born: datetime.date
    age: int | None = 5
    height: float = 0
    awake: bool = True
    pets: list[Pet] = []


def of(*names, **more):
    return {"type": "object", "properties": {**dict.fromkeys(names, INTEGER), **more}}


def mapped(schema, *replies, **columns):
    return reciting().map(pd.DataFrame({"reply": replies, **columns}), "{{reply}}", schema=schema, seed=0)


def test_the_columns_are_each_answers_fields_and_survive_a_checkpoint(reference, tokenizer, tmp_path):
    frame = pd.DataFrame({"sound": ["It purrs.", None, "It barks."]}, index=[4, 4, 1])
    with nbkit.load(reference, tokenizer=tokenizer) as llm:
        result, again = (llm.map(frame, "{{sound}}", schema=Pet, checkpoint=tmp_path / "rows") for _ in range(2))
        assert llm.stats.finished == 2
        alone = llm.generate("It barks.", schema=Pet, temperature=0).fields
    pd.testing.assert_frame_equal(result, again)
    assert list(result.columns) == [*RELEASED, "kind", "p_kind", "tame", "p_tame"]
    assert result.loc[1, ["kind", "tame"]].tolist() == alone["value"].tolist()
    assert result.loc[1, ["p_kind", "p_tame"]].tolist() == pytest.approx(alone["probability"].tolist(), abs=1e-3)
    assert result.iloc[1, len(RELEASED) :].isna().all()


@pytest.mark.parametrize("rows", [0, 4])
def test_dtypes_follow_the_schema_and_values_the_json(rows):
    pets = [{"kind": "cat", "tame": True}]
    whole = {"born": "2020-02-03", "age": 3, "height": 2, "awake": False, "pets": pets}
    replies = [json.dumps(whole), '{"born": "2021-01-01"}', '{"born": "2021-01-01", "a~', '{"born": "never"}']
    result = mapped(Owner, *replies[:rows])[list(whole)]
    assert list(map(str, result.dtypes)) == ["object", "Int64", "float64", "boolean", "object"]
    assert result[:1].to_dict("records") == [whole][:rows]
    assert result.notna().sum(axis=1).tolist() == [5, 1, 0, 0][:rows]


def test_a_null_has_a_probability_and_a_field_that_is_left_out_has_none():
    frame, schema = pd.DataFrame({"reply": ['{"n": null}', "{}"]}), of(n={"type": ["integer", "null"]})
    result = echoing().llm().map(frame, "{{reply}}", schema=schema)
    assert (result.n.isna().tolist(), result.p_n.notna().tolist()) == ([True, True], [True, False])


@pytest.mark.parametrize(
    ("kind", "value"), [("integer", 2**70), ("number", 2**53 + 1), ("integer", "7"), ("boolean", 2), ("integer", 0.5)]
)
def test_a_value_that_the_dtype_would_change_is_kept(kind, value):
    column = mapped(of(n={"type": kind}), json.dumps({"n": value})).n
    assert (column.dtype, column[0]) == (object, value)


@pytest.mark.parametrize(
    ("schema", "names"),
    [
        (of("confidence", "value", "p_value"), ["field_confidence", "field_value", "p_value"]),
        (of("x", "p_x"), ["x", "field_p_x"]),
        (of("error", "field_error"), ["field_field_error", "field_error"]),
        (of("label", "size", "seed"), ["field_label", "field_size", "seed"]),
        (of("a.b", "", "ü ß"), ["a.b", "", "ü ß"]),
        ({"$ref": "#/$defs/a", "$defs": {"a": of("x", next={"$ref": "#/$defs/a"})}}, ["x", "next"]),
        ({"anyOf": [of("x", "y"), of("y", "z"), {"type": "null"}]}, ["x", "y", "z"]),
        ({"type": "array", "items": of("x")}, []),
        ({"type": "object"}, []),
        ({"enum": [1, 2]}, []),
    ],
)
def test_names_never_clash_so_the_result_joins_its_frame(schema, names):
    written = {name: number for number, name in enumerate(schema.get("properties", ()))}
    frame = pd.DataFrame({"reply": [json.dumps(written)], "label": "mine", "p_size": 1})
    result = reciting().map(frame, "{{reply}}", schema=schema, seed=0)
    assert list(result.columns) == [*RELEASED, *(column for name in names for column in (name, f"p_{name}"))]
    assert frame.join(result).loc[0, ["label", "value", *names[: len(written)]]].tolist() == [
        "mine",
        written,
        *written.values(),
    ]


def test_a_field_makes_way_for_the_index():
    frame = pd.DataFrame({"id": [7], "reply": ['{"id": 8}']}).set_index("id")
    result = reciting().map(frame, "{{reply}}", schema=of("id"), seed=0).reset_index()
    assert result.loc[0, ["id", "field_id"]].tolist() == [7, 8]


def test_evaluate_keeps_its_own_columns_and_the_inputs():
    reply = json.dumps({"score": 7, "references": 8, "reply": 9})
    frame, schema = pd.DataFrame({"reply": [reply], "answer": [reply]}), of("score", "references", "reply")
    result = nbkit.evaluate(reciting(), frame, "{{reply}}", schema=schema, seed=0)
    assert result.to_frame().loc[0, ["reply", "score", "field_score", "field_reply"]].tolist() == [reply, 1, 7, 9]
    assert "score is in field_score" in result.notes[0]
    assert "In 1 row a field has no probability" in result.notes[1]


def test_rows_from_before_there_were_fields_resume_without_probabilities(tmp_path):
    shutil.copy(ROOT / "tests/data/map-v1-schema.jsonl", path := tmp_path / "rows")
    frame, llm = pd.DataFrame({"reply": ['{"n": 1}', '{"n": 2}', '{"n": 3}']}), echoing().llm()
    run = MapRun(client_of(llm), frame, "{{reply}}", nbkit.GenerationConfig(schema=of("n")), checkpoint=path)
    result = run.run()
    assert (llm.stats.finished, result.n.tolist(), result.p_n.notna().tolist()) == (1, [1, 2, 3], [False, False, True])
    assert "saved 2 rows without the fields' probabilities" in run.view().ended("out").text
