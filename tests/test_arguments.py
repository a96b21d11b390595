"""A magic's line, and `{{ }}` filling."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit import NbkitError
from nbkit.core.placeholders import fill, hint
from nbkit.magics.arguments import split
from nbkit.magics.commands import GENERATE


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ('--system="be brief"', {"system": "be brief"}),
        (r"--system C:\new\table.png", {"system": r"C:\new\table.png"}),
        (r'--system "C:\my files\"', {"system": "C:\\my files\\"}),
        (r'--system "$x^2$ \frac{1}{2} # no comment"', {"system": r"$x^2$ \frac{1}{2} # no comment"}),
        ("--system 'it's \"fine\"'", {"system": 'it\'s "fine"'}),
        ('--system "--raw"', {"system": "--raw"}),
        (r'--stop "\n" --stop --- --stop a\\n', {"stop": ["\n", "---", r"a\n"]}),
        ("-n20 -t 0 --presence-penalty -0.5", {"max_tokens": 20, "temperature": 0, "presence_penalty": -0.5}),
        ("--think --raw", {"think": True, "raw": True}),
        ("--think LOW --template-arg on=False", {"think": "low", "template_args": {"on": False}}),
        ("--think low", {"think": "low"}),
        ("--think=high --template-arg a=1 --template-arg b=x", {"think": "high", "template_args": {"a": 1, "b": "x"}}),
        ("--no-think --raw --top_k=3", {"think": False, "raw": True, "top_k": 3}),
    ],
)
def test_lines(line, options):
    assert GENERATE.parse(f'"my model" {line}') == (["my model"], options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--temprature 1", "Did you mean --temperature"),
        ("-n many", "-n must be a whole number"),
        ("--seed --raw", "--seed needs a value"),
        ("--raw=1", "takes no value"),
        ("-f pdf", "one of heatmap"),
        ("-o 1x", "variable's name"),
        ('--system "open', "never closed"),
        ("m --system be brief", "quotes around"),
    ],
)
def test_bad_lines(line, message):
    with pytest.raises(NbkitError, match=message):
        GENERATE.parse(line)


@given(st.lists(st.text("ab \\$'{}#-=~é")), st.lists(st.text("ab\\${}#~é", min_size=1)))
def test_arguments_come_out_as_they_were_typed(quoted, bare):
    line = "  ".join([*(f'"{text}"' for text in quoted), *bare])
    assert [word.text for word in split(line)] == quoted + bare


@given(st.lists(st.sampled_from([*GENERATE.flags, " ", " ", "=", '"', "'", "1", "x", "-", "\\"])).map("".join))
def test_any_line_parses_or_is_explained(line):
    try:
        positionals, options = GENERATE.parse(line)
    except NbkitError:
        return
    assert len(positionals) <= 1
    assert options.keys() <= {option.name for option in GENERATE.options}


VARIABLES = {"x": 7, "row": {"a b": [SimpleNamespace(name="Ada")]}, "trick": "{{x}}", "f": pytest.fail}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{x}}, {{ x }}, {{{x}}}", "7, 7, {7}"),
        ("""{{row["a b"][0].name}} {{row['a b'][-1].name}}""", "Ada Ada"),
        ("{{trick}}", "{{x}}"),
        *[(same, same) for same in ['{"a": {"b": 1}} costs $5', r"\frac{x}{y}", "{{f()}}", "{{x + 1}}", "{{}}"]],
    ],
)
def test_filling(template, expected):
    assert fill(template, VARIABLES) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{rwo}}", "names no variable. Did you mean row"),
        ("{{x.nope}}", "has no .nope"),
        ('{{row["z"]}}', "has no"),
        ("{{x.__class__}}", "private"),
        ("{{f}}", "nothing is called"),
    ],
)
def test_bad_placeholders(template, message):
    with pytest.raises(NbkitError, match=message):
        fill(template, VARIABLES)


@given(st.lists(st.text('ab }$\\"\n')), st.text("x{}\\1g<>"))
def test_a_value_goes_in_once_and_the_rest_stays(literals, value):
    assert fill("{{x}}".join(literals), {"x": value}) == value.join(literals)


def test_large_values_are_not_abbreviated():
    values = {
        "frame": pd.DataFrame({"a": ["x" * 200] * 500}),
        "array": np.arange(5000),
        "index": pd.Index(range(1, 999)).astype(str),
    }
    assert "..." not in fill("{{frame}} {{frame.a}} {{array}} {{index}}", values)


def test_braces_that_stay_as_typed_get_a_hint_but_latex_does_not():
    assert "write {{x}}" in hint("say {y} {x}", VARIABLES)
    assert "nothing is evaluated" in hint("{{trick.upper()}}", VARIABLES)
    assert hint(r"\frac{x}{x} a_{x} e^{x} {{x}} {{other + 1}}", VARIABLES) is None
