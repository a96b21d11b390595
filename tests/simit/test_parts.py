"""SIMIT's config, the check of a spec, and the skills' pictures."""

import json
import math
import subprocess
import sys
from pathlib import Path

import jsonschema
import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from nbkit import NbkitError
from nbkit.core.config import GenerationConfig
from nbkit.decoding.grammars import compiled
from nbkit.simit import SIMITConfig, Skill, skills
from nbkit.simit.specs import first_fault, parsed
from tests.support.simit_specs import SPECS, chart, edges, figure, group, sets, vector

EXAMPLES = [(name, spec) for name, specs in SPECS.items() for spec in specs]
RED, BLUE = (214, 39, 40), (31, 99, 208)


def drawn(name, spec):
    return np.asarray(skills()[name].draw(spec))


def blobs(pixels, colour):
    """The bounding box of each patch of a colour, from left to right."""
    return sorted(ndimage.find_objects(ndimage.label((pixels == colour).all(axis=2))[0]), key=lambda box: box[1].start)


def test_the_thresholds_are_the_published_ones():
    published = {0: 0.860000, 1: 0.688000, 2: 0.539267, 3: 0.421110, 4: 0.316377}
    assert SIMITConfig().thresholds() == pytest.approx(published, abs=5e-7)


def test_accuracies_are_clipped():
    assert SIMITConfig(epsilon=0.5, A0=0, A1=1, k_max=1).thresholds()[1] == pytest.approx(1 / (999**2 + 1))


@pytest.mark.parametrize(
    ("p0", "budget"), [(1, 0), (0.86, 0), (0.859, 1), (0.687, 2), (0.5, 3), (0.32, 4), (0.1, 4), (0, 4), (None, 4)]
)
def test_the_budget_is_the_fewest_examples_that_are_enough(p0, budget):
    assert SIMITConfig().budget(p0) == budget
    assert SIMITConfig(use_aba=False).budget(p0) == 4
    assert SIMITConfig(enabled=False).budget(p0) == 0


def test_the_band_includes_its_ends():
    inside = [c for c in (0.199, 0.2, 0.9, 0.901, None, math.nan) if SIMITConfig().in_band(c)]
    assert inside == [0.2, 0.9]


@pytest.mark.parametrize(
    "bad",
    [{"epsilon": 2}, {"k_max": True}, {"t_low": 0.95}, {"synthesis": "x"}, {"skills": "text"}, {"attempts": 0}],
    ids=str,
)
def test_a_bad_value_is_named(bad):
    with pytest.raises(NbkitError, match=next(iter(bad))):
        SIMITConfig().replace(**bad)


def test_a_config_is_saved_with_a_version_and_a_misspelt_key_is_refused(tmp_path):
    path, config = tmp_path / "simit.json", SIMITConfig(B=0.1).replace(skills=["text"], time_limit_s=3)
    config.save(path)
    assert SIMITConfig.load(path) == config
    assert (config.B, config.skills) == (0.1, ("text",))
    saved = json.loads(path.read_text())
    for change, complaint in [({"epsilom": 0.1}, "Did you mean epsilon"), ({"version": 2}, "version 2")]:
        path.write_text(json.dumps({**saved, **change}))
        with pytest.raises(NbkitError, match=complaint):
            SIMITConfig.load(path)
    with pytest.raises(NbkitError, match="Did you mean t_low"):
        config.replace(tlow=0.1)


def test_a_config_of_version_1_still_opens():
    config = SIMITConfig.load(Path(__file__).parents[1] / "data" / "simit-config-v1.json")
    assert (config.synthesis, config.skills, config.k_max) == ("decomposed", ("shapes", "text"), 2)
    assert (config.budget(0.8), config.budget(0.79), config.in_band(0.1), config.time_limit_s) == (0, 1, True, 90)


def spoilt(value, draw):
    """`value` with one part of it changed or left out."""
    if isinstance(value, (dict, list)) and value and draw(st.integers(0, 5)):
        key, copy = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))), value.copy()
        if draw(st.integers(0, 4)):
            copy[key] = spoilt(value[key], draw)
        else:
            del copy[key]
        return copy
    return draw(st.sampled_from([None, True, 0, 3, -9, 10, 2.5, 10**6, "", "red", "x" * 50, [], ["a"] * 9, {}]))


@given(st.sampled_from(EXAMPLES), st.data())
def test_the_check_of_a_spec_agrees_with_jsonschema(example, data):
    schema, spec = skills()[example[0]].schema, spoilt(example[1], data.draw)
    assert (not first_fault(spec, schema)) == jsonschema.Draft202012Validator(schema).is_valid(spec)


@pytest.mark.parametrize(
    ("shapes", "fault"),
    [
        ("x" * 5000, "shapes must be of type array"),
        ([group(1, "red", "star")] * 900, "the length of shapes must be at most 5"),
        ([7], "each of shapes must be of type object"),
        ([{"count": 1}], "each of shapes has no color"),
        ([group(0, "red", "star")], "count must be at least 1"),
        ([group(math.nan, "red", "star")], "count must be of type integer"),
        ([group(3.0, "red", "star")], "count must be of type integer"),
        ([group(1, "red", "star", size="x" * 5000)], "size must be one of small, medium, large"),
    ],
    ids=range(8),
)
def test_a_fault_names_its_field_and_never_quotes_the_value(shapes, fault):
    assert first_fault({"shapes": shapes}, skills()["shapes"].schema) == fault


def test_a_property_that_is_not_allowed_is_named():
    schema = {"properties": {"a": {}}, "additionalProperties": False}
    assert first_fault({"a": 1, "b": 2}, schema) == "it must not have 'b'"


def test_importing_simit_does_not_import_jsonschema():
    code = "import sys, nbkit.simit; print('jsonschema' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_spec_is_found_in_prose_and_must_be_finite():
    schema = skills()["chart"].schema
    assert parsed(f"Sure!\n```json\n{json.dumps(SPECS['chart'][0])}\n```", schema) == SPECS["chart"][0]
    with pytest.raises(ValueError, match="value must be finite"):
        parsed(json.dumps(chart("bar", a=math.nan, b=1)), schema)
    with pytest.raises(ValueError, match="not whole JSON"):
        parsed("[" * 100_000, schema)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        ({"name": "natural"}, "name"),
        ({"schema": {"type": "object"}, "examples": {"a dial": {"at": np.float32(1)}}}, "of a JSON type"),
        ({"schema": {"type": "object", "required": [{}]}}, "cannot have required"),
        ({"examples": {"a dial": [1]}}, "'a dial' does not meet the schema"),
        ({"draw": "print(1)"}, "draw"),
        ({"schema": {"type": "object", "$ref": "other.json"}}, r"cannot have \$ref"),
        ({"schema": {"type": "object", "properties": {"a": {"items": [{}]}}}}, "cannot have items"),
        ({"schema": {"type": "string"}}, "JSON object"),
        ({"schema": {"type": "object", "properties": {"a": {"pattern": "x"}}}}, "pattern.*#/properties/a"),
    ],
)
def test_a_skill_that_cannot_work_is_refused(bad, complaint):
    with pytest.raises(NbkitError, match=complaint):
        Skill(**{"name": "dial", "description": "a dial", "schema": {"type": "object"}, "draw": print, **bad})


@pytest.mark.parametrize("name", skills())
def test_each_skill_draws_alike_whatever_the_notebook_s_style(name, capsys):
    import matplotlib.pyplot as plt

    assert compiled(GenerationConfig(schema=skills()[name].schema))
    before = dict(matplotlib.rcParams)
    for spec in SPECS[name]:
        jsonschema.validate(spec, skills()[name].schema)
        pixels = drawn(name, spec)
        assert pixels.shape == (512, 512, 3)
        assert 0.005 < (pixels < 250).any(axis=2).mean() < 0.9
        with plt.style.context(["dark_background", {"font.family": "serif", "text.usetex": True, "figure.dpi": 50}]):
            assert (drawn(name, spec) == pixels).all()
    assert not plt.get_fignums()
    assert dict(matplotlib.rcParams) == before
    assert capsys.readouterr() == ("", "")


def test_shapes_have_their_count_colour_size_and_place():
    pixels = drawn("shapes", {"shapes": [group(7, "red", "star", "left"), group(2, "blue", "square", "top right")]})
    assert [box[1].stop < 256 for box in blobs(pixels, RED) if pixels[box].size > 100] == [True] * 7
    assert [box[1].start > 256 and box[0].stop < 256 for box in blobs(pixels, BLUE)] == [True] * 2
    pair = drawn("shapes", {"shapes": [group(1, "red", "circle", size="small"), group(1, "red", "circle")]})
    small, large = (box[0].stop - box[0].start for box in blobs(pair, RED))
    assert large / small == pytest.approx(2, abs=0.1)


def test_bars_are_as_tall_as_their_values():
    heights = [box[0].stop - box[0].start for box in blobs(drawn("chart", chart("bar", a=10, b=5, c=20)), BLUE)]
    assert [height / heights[0] for height in heights] == pytest.approx([1, 0.5, 2], abs=0.03)


@pytest.mark.filterwarnings("error")
def test_a_model_s_text_is_never_typeset():
    bad = r"$\x{$"  # mathtext would raise on this
    specs = {
        "table": {"columns": [bad], "rows": [[bad]]},
        "chart": chart("bar", bad, **{bad: 1, "b": 2}),
        "venn": sets(**{bad: [bad], "b": ["c"]}),
        "graph": {"directed": True, "edges": edges((bad, "b", bad))},
        "flow": {"arrows": edges((bad, "b", bad))},
        "vectors": {"vectors": [vector("$^$", 1, 1, "red")]},
        "geometry": figure("line", [bad], **{"$^$": (0, 0), "B": (1, 1)}),
        "text": {"lines": [bad]},
    }
    for name, spec in [*specs.items(), ("chart", {**specs["chart"], "kind": "pie"})]:
        assert drawn(name, spec).min() < 100


@pytest.mark.parametrize(
    ("name", "spec", "complaint"),
    [
        ("table", {"columns": ["a", "b"], "rows": [["1"]]}, "2 cells"),
        ("chart", chart("pie", a=0, b=1), "above 0"),
        ("graph", {"directed": False, "edges": edges(("a", "a", ""))}, "itself"),
        ("graph", {"directed": False, "edges": edges(*((a, a.upper(), "") for a in "abcde"))}, "10 nodes"),
        ("vectors", {"vectors": [vector("a", 0, 0, "red")]}, "no length"),
        ("geometry", figure("polygon", [], A=(0, 0), B=(1, 1), C=(2, 2)), "one line"),
        ("geometry", figure("circle", [], A=(1, 1), B=(1, 1)), "same place"),
        ("geometry", figure("line", ["1", "2"], A=(0, 0), B=(1, 1)), "side_labels"),
        ("text", {"lines": [" "]}, "blank"),
        ("text", {"lines": ["狐"]}, "font"),
    ],
)
def test_a_spec_that_makes_no_picture_says_why(name, spec, complaint):
    with pytest.raises(ValueError, match=complaint):
        drawn(name, spec)
