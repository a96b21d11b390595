"""What `tools` and `tool_choice` take."""

import dataclasses
import datetime
import enum
import functools
import gc
import json
import pickle
import subprocess
import sys
import weakref
from typing import Annotated, Any, Literal, TypedDict

import pydantic
import pytest
from transformers.utils import get_json_schema

from nbkit import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.tools import callable_tools

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
BARE = {"name": "weather", "description": "Now.", "parameters": PARAMETERS}
WRAPPED = {"type": "function", "function": BARE}


def forecast(city: str, days: int = 1, unit: Literal["C", "F"] | None = None, scale: str = "a") -> float:
    """Forecast the weather.

    It may be wrong.

    Args:
        city (str): The city: its name
            in English.
        days: How far ahead.
        unit: The unit.
        scale: The scale (choices: ["a", "b"])

    Returns:
        The temperature.
    """
    raise AssertionError("A tool is never called.")


def plot(rows: list[dict[str, float]], size: tuple[int, int], key: int | str, rest: Any, on: bool | None = None):
    """Plot.

    Args:
        rows: The rows.
        size: The size.
        key: The key.
        rest: The rest.
        on: Whether.
    """


def now() -> str:
    """Tell the time."""


def described(tool):
    return GenerationConfig(tools=[tool]).tools[0]["function"]


@pytest.mark.parametrize("function", [forecast, plot, now])
def test_a_function_is_described_as_transformers_does_to_the_order_of_keys(function):
    assert json.dumps(GenerationConfig(tools=function).tools) == json.dumps([get_json_schema(function)])


class Unit(enum.Enum):
    C = "celsius"
    F = "fahrenheit"


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(description="Its name.")


class Trip(pydantic.BaseModel):
    """Book a trip."""

    stops: list[Place]


@dataclasses.dataclass
class Span:
    start: datetime.date
    days: int = 1


class Extra(TypedDict, total=False):
    note: str


def test_what_transformers_calls_an_object_or_refuses_is_described():
    def book(unit: Unit, place: Place, span: "Span", extra: Extra, who: Annotated[str, "A name."], seats=1, **rest): ...

    place = {"properties": {"city": {"description": "Its name.", "type": "string"}}, "required": ["city"]}
    span = {"start": {"type": "string", "format": "date"}, "days": {"type": "integer"}}
    assert described(book)["parameters"]["properties"] == {
        "unit": {"type": "string", "enum": ["celsius", "fahrenheit"]},
        "place": {**place, "type": "object"},
        "span": {"type": "object", "properties": span, "required": ["start"]},
        "extra": {"type": "object", "properties": {"note": {"type": "string"}}},
        "who": {"type": "string", "description": "A name."},
        "seats": {"type": "integer"},
    }
    trip = described(Trip)
    assert (trip["name"], trip["description"]) == ("Trip", "Book a trip.")
    assert trip["parameters"]["properties"]["stops"]["items"] == {**place, "type": "object"}
    assert described(Span)["description"] == ""
    assert "days" not in described(functools.partial(forecast, days=2))["parameters"]["properties"]


def test_a_pydantic_field_gives_its_bounds_and_description():
    days, tags = pydantic.Field(gt=0, le=7), pydantic.Field(description="Some.", min_length=1)

    def plan(tags: list[str] = tags, days: Annotated[int, days] = 1): ...

    own = pydantic.TypeAdapter(plan).json_schema()
    parameters = described(plan)["parameters"]
    assert parameters["required"] == own["required"] == ["tags"]
    for name, schema in own["properties"].items():
        assert parameters["properties"][name] == {key: schema[key] for key in schema.keys() - {"title", "default"}}


@pytest.mark.parametrize(
    "docstring",
    [
        "Find it.\n\nParameters\n----------\ncity : str\n    Its\n    name.\n\nReturns\n-------\nstr",
        "Find it.\n\n:param str city: Its\n    name.\n:type city: str\n:returns: Where.",
    ],
)
def test_numpy_and_sphinx_docstrings_are_read(docstring):
    def find(city: str): ...

    find.__doc__ = docstring
    tool = described(find)
    assert (tool["description"], tool["parameters"]["properties"]["city"]["description"]) == ("Find it.", "Its name.")


def test_every_apis_form_becomes_openais(tmp_path):
    (file := tmp_path / "tools.json").write_text(json.dumps([WRAPPED]))
    named = {"name": "weather", "description": "Now."}
    forms = [WRAPPED, BARE, {"type": "function", **BARE}, json.dumps(BARE), file, str(file)]
    forms += [{**named, "input_schema": PARAMETERS}, {**named, "inputSchema": PARAMETERS}]
    forms += [{"title": "weather", "description": "Now.", **PARAMETERS}]
    assert [GenerationConfig(tools=[form]).tools for form in forms] == [(WRAPPED,)] * len(forms)
    assert described({"name": "now"})["parameters"] == {"type": "object", "properties": {}}
    assert GenerationConfig(tools=[]).tools is None


def test_the_function_is_not_kept_and_the_config_is_plain_data():
    def local(city: str): ...

    config, alive = GenerationConfig(tools=[local], tool_choice=local), weakref.ref(local)
    del local
    gc.collect()
    assert alive() is None
    assert pickle.loads(pickle.dumps(config)) == GenerationConfig(**json.loads(json.dumps(vars(config)))) == config


def test_describing_a_function_imports_nothing_heavy():
    code = "import nbkit, sys\ndef f(a: int): ...\nnbkit.GenerationConfig(tools=[f])\nprint(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "pydantic"} & set(loaded)


@pytest.mark.parametrize(
    ("choice", "constraint", "names"),
    [
        (None, None, ["weather", "now"]),
        ("none", None, []),
        ("required", "tool_choice", ["weather", "now"]),
        ("now", "tool_choice", ["now"]),
        (functools.partial(now), "tool_choice", ["now"]),
        ({"type": "function", "function": {"name": "now"}}, "tool_choice", ["now"]),
    ],
)
def test_a_choice_says_what_may_be_called(choice, constraint, names):
    config = GenerationConfig(tools=[BARE, now], tool_choice=choice)
    assert config.constraint == constraint
    assert [each["name"] for each in callable_tools(config.tools, config.tool_choice)] == names


def untyped(city): ...
def opaque(lock: memoryview): ...
def unknown(place: "Nowhere"): ...  # noqa: F821


class Tree(pydantic.BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [untyped]}, "In the tool untyped, city has no type hint"),
        ({"tools": [opaque]}, "In the tool opaque, lock: the type memoryview has no form in JSON"),
        ({"tools": [unknown]}, "Nowhere"),
        ({"tools": [Tree]}, "Tree is recursive"),
        ({"tools": [lambda city: 0]}, "Define the tool with def"),
        ({"tools": ["now"]}, "without quotes"),
        ({"tools": [now, 21.5]}, r"Tool 2 must be a function \(not its result\)"),
        ({"tools": [PARAMETERS]}, "Tool 1 has no name"),
        ({"tools": [{"name": "a b"}]}, "Tool 1's name must be"),
        ({"tools": [{"name": "a", "params": PARAMETERS}]}, "has 'params', but no parameters"),
        ({"tools": [{"name": "a", "parameters": {"city": "string"}}]}, "Fields go under properties"),
        ({"tools": [{"name": "a", "parameters": {"properties": {"b": {"type": "str"}}}}]}, "#/properties/b/type"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "must have the type object"),
        ({"tools": [now, now]}, "Two tools are called now"),
        ({"tools": [now] * 129}, "the limit is 128"),
        ({"tools": [{"name": "a", "description": "a" * 10**6}]}, "limit of 1,000,000"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [BARE], "tool_choice": "wether"}, "Did you mean weather"),
        ({"tools": [BARE], "tool_choice": True}, "auto, required, none or a tool's name"),
        ({"tools": [BARE], "regex": "a"}, "held to regex cannot call a tool"),
        ({"tools": [BARE], "template_args": {"tools": [WRAPPED]}}, "and so does template_args"),
    ],
)
def test_what_cannot_be_meant_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        GenerationConfig(**options)


def test_tools_that_are_only_shown_go_with_a_constraint():
    assert GenerationConfig(tools=[BARE], tool_choice="none", regex="a").constraint == "regex"
