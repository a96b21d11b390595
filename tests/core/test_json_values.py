"""Reading JSON with offsets, and finding the values that a schema holds to a list."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit.core.json_reader import leaves, read_json
from nbkit.core.schemas.enums import enums_in
from tests.support.fields import BOOLEAN, record

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)
RECURSIVE = {"properties": {"in": {"$ref": "#"}, "ok": {"$ref": "#/$defs/B"}}, "$defs": {"B": BOOLEAN}}
DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(90)} | {"90": BOOLEAN}
CAT, DOG = record(pet={"const": "cat"}, is_={"enum": [1, 2]}), record(pet={"const": "dog"}, is_={"type": "integer"})


@given(VALUES, st.sampled_from([None, 2]), st.booleans(), st.data())
def test_a_value_is_read_whole_and_a_cut_one_has_only_what_is_whole(value, indent, escaped, data):
    text = json.dumps(value, indent=indent, ensure_ascii=escaped)
    root = read_json(f"x {text} y", 1)
    assert (root.value, root.start, root.end, root.whole) == (value, 2, len(text) + 2, True)
    found = [(path, each.value) for path, each in leaves(root)]
    assert [json.loads(text[each.start - 2 : each.end - 2]) for _, each in leaves(root)] == [each for _, each in found]
    assert len(dict(found)) == len(found)
    cut = read_json(text, end=data.draw(st.integers(0, len(text))), cut_off=True)
    kept = [(path, each.value) for path, each in leaves(cut)] if cut else []
    assert kept == found[: len(kept)]


def test_paths_and_what_is_not_json():
    root = read_json('{"a b": [[1], {"é": []}], "a.b": 0, "": {"0": 1, "0": 2}}')
    assert {path: each.value for path, each in leaves(root)} == {
        "a b[0][0]": 1, "a b[1].é": [], '["a.b"]': 0, '[""].0': 2
    }  # fmt: skip
    assert not any(read_json(text).whole for text in ("[1,]", "[1 2]", "{1: 2}", '{"a" 1}', "[" * 5000 + "]" * 5000))


@pytest.mark.parametrize(
    ("schema", "value", "lists"),
    [
        ({"type": ["boolean", "null"]}, None, [[True, False, None]]),
        ({"anyOf": [{"enum": ["a"]}, {"const": 2.0}, {"type": "null"}]}, 2, [["a", 2, None]]),
        ({"anyOf": [{"enum": ["a"]}, {"type": "string"}]}, "a", []),
        ({"type": "string", "enum": ["a", 1, "b", "long"], "maxLength": 2}, "a", [["a", "b"]]),
        ({"allOf": [{"enum": [1, 2, 3]}, {"enum": [3, 2, True]}]}, 2, [[2, 3]]),
        ({"enum": [[1], {"a": True}]}, {"a": True}, [[[1], {"a": True}]]),
        ({"prefixItems": [{"type": "integer"}], "items": BOOLEAN}, [1, True], [[True, False]]),
        (
            {"patternProperties": {"^a": {"enum": [1]}}, "additionalProperties": {"const": 2}},
            {"a": 1, "b": 2},
            [[1], [2]],
        ),
        ({"$ref": "#/$defs/0", "$defs": DOUBLING}, True, [[True, False]]),
        (RECURSIVE, {"in": {"ok": True}}, [[True, False]]),
        ({"anyOf": [record(a=BOOLEAN), {"type": "null"}]}, {"a": True}, [[True, False]]),
        ({"anyOf": [CAT, DOG]}, {"pet": "cat", "is_": 1}, [["cat", "dog"], [1, 2]]),
        ({"anyOf": [CAT, DOG]}, {"pet": "dog", "is_": 1}, [["cat", "dog"]]),
        ({"anyOf": [CAT, record(is_={"enum": [3, 1]})]}, {"is_": 1}, [[3, 1]]),
    ],
)
def test_the_options_are_those_that_the_schema_leaves_after_what_was_written(schema, value, lists):
    found = enums_in(read_json(json.dumps(value)), schema)
    assert list(found.values()) == [list(map(json.dumps, each)) for each in lists]
