"""Schemas as people bring them: wrapped, mistaken, huge, or as pydantic classes."""

import datetime
import enum
import fractions
import ipaddress
import json
import pathlib
import subprocess
import sys
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from nbkit import Generation, GenerationConfig, NbkitError
from tests.support.insisting import saying_text
from tests.support.scripted import CHAT, END, ByteVocabulary, ScriptedEngine, saying

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: bool = True


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "puppy"] = "dog"


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@pytest.fixture(scope="module")
def monkey():
    """It types at random, and likes to close what is open."""
    row = np.zeros(257)
    row[list(b'"]}')], row[list(b"0269")], row[END] = 2.5, 1, 3
    return ScriptedEngine(ByteVocabulary(), lambda *_: row).llm()


def answers(monkey, schema, count):
    config = GenerationConfig(schema=schema, temperature=1, top_k=0, top_p=1, top_logprobs=0)
    return [monkey.generate("x", config=config, seed=seed) for seed in range(count)]


FIELDS = {
    "decimal": (Decimal, "19.99"),
    "money": (pydantic.condecimal(max_digits=5, decimal_places=2, ge=0), "999.99"),
    "places": (pydantic.condecimal(decimal_places=6), '"-12.345678"'),
    "digits": (pydantic.condecimal(max_digits=3), "1.25"),
    "share": (pydantic.condecimal(max_digits=2, decimal_places=2), "0.25"),
    "finite": (pydantic.FiniteFloat, "-2.5"),
    "date": (datetime.date, '"2000-02-29"'),
    "datetime": (datetime.datetime, '"2024-12-31T23:59:59"'),
    "aware": (pydantic.AwareDatetime, '"2024-02-29T10:00:00.5+01:00"'),
    "naive": (pydantic.NaiveDatetime, '"1969-07-20 20:17"'),
    "time": (datetime.time, '"09:30:00"'),
    "timedelta": (datetime.timedelta, '"P1DT2H30M"'),
    "http": (pydantic.HttpUrl, '"https://en.example-1.org:8080/a/B?c=d#e"'),
    "url": (pydantic.AnyUrl, '"ftp://10.0.0.1/a"'),
    "file": (pydantic.FileUrl, '"file:///data/a.txt"'),
    "dsn": (pydantic.PostgresDsn, '"postgresql+asyncpg://me:secret@db:5432/shop"'),
    "set": (set[int], "[1, 2]"),
    "frozenset": (frozenset[Size], '["small"]'),
    "uuid": (uuid.UUID, f'"{uuid.UUID(int=5)}"'),
    "uuid4": (pydantic.UUID4, f'"{uuid.UUID(int=5, version=4)}"'),
    "uuid1": (pydantic.UUID1, f'"{uuid.UUID(int=5, version=1)}"'),
    "path": (pathlib.Path, '"a b/c.txt"'),
    "bytes": (bytes, '"abc"'),
    "base64": (pydantic.Base64Bytes, '"YWJjZA=="'),
    "secret": (pydantic.SecretStr, '"abc"'),
    "address": (pydantic.IPvAnyAddress, '"::1"'),
    "ipv4": (ipaddress.IPv4Address, '"10.0.0.1"'),
    "complex": (complex, '"1-2.5j"'),
    "int keys": (dict[int, bool], '{"12": true}'),
    "date keys": (dict[datetime.date, bool], '{"2024-01-02": true}'),
    "enum keys": (dict[Size, bool], '{"large": true}'),
    "pattern keys": (dict[pydantic.constr(pattern="^[a-c]$"), bool], '{"b": true}'),
    "union": (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], '{"kind": "puppy"}'),
    "optional": (list[datetime.time | None], '[null, "10:00"]'),
    "fraction": (fractions.Fraction, '"3/4"'),
}


@pytest.mark.parametrize("name", FIELDS)
def test_a_class_parses_whatever_its_schema_allows_and_allows_the_usual(monkey, name):
    kind, usual = FIELDS[name]
    model = pydantic.create_model("Row", x=(kind, ...))
    whole = [answer for answer in answers(monkey, model, 10) if not answer.incomplete]
    assert len(whole) > 5
    assert all(isinstance(answer.value, model) for answer in whole)
    text = f'{{"x": {usual}}}'
    assert saying_text(text).generate("x", schema=model, temperature=0).value == model.model_validate_json(text)


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        (datetime.date, "2023-02-29"),
        (datetime.date, "1900-02-29"),
        (datetime.date, "0000-01-01"),
        (datetime.datetime, "2016-12-31T23:59:60Z"),
        (datetime.timedelta, "P99999999999Y"),
        (pydantic.HttpUrl, "mailto:me"),
        (pydantic.HttpUrl, "http://a.1/"),
        (pydantic.HttpUrl, "http://a:99999/"),
        (Decimal, "twelve"),
    ],
)
def test_a_model_cannot_say_what_the_class_would_refuse(kind, wrong):
    model, text = pydantic.create_model("Row", x=(kind, ...)), json.dumps({"x": wrong})
    with pytest.raises(pydantic.ValidationError):
        model.model_validate_json(text)
    assert saying_text(text).generate("x", schema=model, temperature=0, max_tokens=60).text != text


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"items": {"type": "null"}, "maxItems": 2}}, "required": ["a"]},
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "null"}},
        pydantic.create_model("Row", x=(FIELDS["union"][0], ...), y=(pydantic.UUID4, ...)).model_json_schema(),
    ],
)
def test_a_dict_gives_objects_that_meet_it(monkey, schema):
    for answer in answers(monkey, schema, 8):
        assert isinstance(answer.value, dict)
        jsonschema.validate(answer.value, schema)


@pytest.mark.parametrize(
    "wrapped",
    [
        {"type": "json_schema", "json_schema": {"name": "city", "strict": True, "schema": CITY}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}},
        {"format": {"type": "json_schema", "name": "city", "schema": CITY}},
        {"type": "json_object", "schema": CITY},
        {"type": "function", "function": {"name": "city", "description": "A city.", "parameters": CITY}},
        {"name": "city", "input_schema": CITY},
    ],
)
def test_a_wrapper_gives_the_schema_inside(wrapped):
    for given in (wrapped, json.dumps(wrapped)):
        assert saying().llm().generate("x", schema=given).value == {"city": "Oslo"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"city": "string"}, "'city' at #, .*under properties"),
        ({"city": "Oslo", "people": 700_000}, "'city' at #"),
        ({"city": str}, "looks like"),
        ({"title": "string", "description": "string"}, "any JSON"),
        ({"name": "string", "type": "string"}, "'name' at #"),
        ({"type": "object", "city": {"type": "string"}}, "'city' at #"),
        ({"properties": {"city": "string"}}, "no schema at #/properties/city"),
        ({"properties": {"place": {"city": "string"}}}, "'city' at #/properties/place"),
        ({"items": ["string"]}, "A JSON schema looks like"),
        ({"type": "object", "propertys": {}}, "Did you mean properties"),
        ({"type": "string", "max_length": 3}, "Did you mean maxLength"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems.*drop repeats"),
        ({"type": "string", "format": "colour"}, "colour.*give a pattern"),
        ({"const": "ab" * 400_000}, "too large to follow"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "Use anyOf"),
        ({"properties": {f"p{n}": {"type": "null"} for n in range(1000)}}, "1,000 properties, and the limit is 500"),
    ],
)
def test_what_is_no_schema_is_refused_with_the_cure(schema, message):
    with pytest.raises(NbkitError, match=message):
        saying().llm().generate("x", schema=schema)


def test_remarks_of_other_tools_are_let_be_and_the_widest_object_works(monkey):
    remarks = {"propertyOrdering": ["city"], "x-owner": "string", "example": {"type": "string"}, "$comment": "null"}
    assert monkey.generate("x", schema=CITY | remarks).value == {"city": "Oslo"}
    wide = {"properties": {f"p{n}": {"type": "null"} for n in range(500)}}
    assert saying_text('{"p499": null}').generate("x", schema=wide, temperature=0).value == {"p499": None}


@pytest.mark.parametrize("stored", [{"schema": {"city": "string"}}, {"choices": ["yes,no"]}])
def test_a_stored_answer_opens_though_its_constraint_is_now_refused(stored, tmp_path):
    saying("1").llm().generate("x").save(path := tmp_path / "old.json")
    data = json.loads(path.read_text())
    path.write_text(json.dumps({**data, "config": data["config"] | stored}))
    old = Generation.load(path)
    assert json.loads(json.dumps(getattr(old.config, old.config.constraint))) == next(iter(stored.values()))
    assert "\n1\n" in old.heatmap().text


class Address(pydantic.BaseModel):
    code: bool = pydantic.Field(description="Whether it has\n  a postcode.")


class Person(pydantic.BaseModel):
    """Someone in the text."""

    homes: list[Address] = pydantic.Field(description="Where they live.")
    friend: "Person | None" = None


def test_descriptions_reach_the_model_and_nothing_else_is_added():
    llm, brief = saying(chat_template=CHAT).llm(), {"max_tokens": 1}
    told = "Answer in JSON. Someone in the text.\n- homes: Where they live.\n- homes.code: Whether it has a postcode."
    assert llm.generate("Who?", schema=Person, **brief).prompt == f"[user]Who?\n\n{told}[assistant]"
    assert llm.generate(f"{told} Who?", schema=Person, **brief).prompt == f"[user]{told} Who?[assistant]"
    assert llm.generate("Who?", schema=Person, raw=True, **brief).prompt == "Who?"
    assert llm.generate("Who?", schema=CITY, **brief).prompt == "[user]Who?[assistant]"


BLOW_UPS = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
from nbkit import NbkitError
from tests.support.scripted import CHAT, saying

shared = {"type": "null"}
for _ in range(30):
    shared = {"anyOf": [shared, shared]}
loop = {}
loop["items"] = loop
for prompt, options in [
    ("x", {"schema": shared}),
    ("x", {"schema": {"enum": ["a" * 100_000] * 100_000}}),
    ("x", {"schema": loop}),
    ("x", {"template_args": {"tools": shared}}),
    ([{"role": "tool", "content": {"result": shared}}], {}),
    ("x", {"choices": [str(n) + "a" * 2000 for n in range(1000)]}),
]:
    try:
        saying(chat_template=CHAT).llm().generate(prompt, **options)
    except NbkitError as error:
        print(error)
"""


def test_a_value_that_is_huge_only_when_written_out_is_refused_within_2_gb():
    root = pathlib.Path(__file__).parents[2]
    said = subprocess.run([sys.executable, "-c", BLOW_UPS], capture_output=True, text=True, check=True, cwd=root)
    assert ["limit" in line for line in said.stdout.splitlines()] == [True] * 6
