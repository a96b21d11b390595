"""A magic's line, and `{{ }}` filling."""

import enum
import re
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit import NbkitError
from nbkit.core.placeholders import fill, hint
from nbkit.magics.bench import BENCH
from nbkit.magics.generate import GENERATE
from nbkit.magics.variables import resolve
from nbkit.magics.words import split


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
        ("--occlusion --raw", {"occlusion": 4, "raw": True}),
        ("--occlusion 2", {"occlusion": (2, 2)}),
        ("--occlusion=3x5", {"occlusion": (3, 5)}),
        ("--system=-x --regex=a=b", {"system": "-x", "regex": "a=b"}),
        ("--stop -x=1 -t=0", {"stop": ["-x=1"], "temperature": 0}),
        ("--choices ( )", {"choices": ["(", ")"]}),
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
        ("m --system be brief", 'quotes around.*--system "be brief"'),
        ("--system be very brief -t 0", '--system "be very brief"$'),
        ("m --stop a b", "repeat --stop"),
        ('m --stop "a" "b"', "Repeat --stop"),
        ('--schema {"type": "object"}', "single quotes"),
        ("--temp 0", "Did you mean --temperature or --template-arg[?]$"),
        ("--system-prompt x", "Did you mean --system[?]"),
        ("--max-new-tokens 3", "Did you mean --max-tokens[?]"),
        ("\N{EM DASH}seed 3", "Did you mean --seed[?]"),
        ("--stream", "no option --stream. The form is"),
        ("m temperature=0", "Write --temperature 0"),
        ("m --think hard", "one of minimal.*not 'hard'"),
        ("m --raw true", "--raw takes no value"),
        ("What is this?", "text goes under this line"),
        *((f"--occlusion {grid}", "--occlusion's grid must be") for grid in ("0", "17", "2.5", "-1", "2x")),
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


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "so, so"


KINDS = ["good", "so, so"]
HELD = {
    "kinds": KINDS,
    "pair": tuple(KINDS),
    "unordered": set(KINDS),
    "keys": dict.fromkeys(KINDS).keys(),
    "array": np.array(KINDS),
    "column": pd.Series(KINDS * 2, index=[9, 8, 7, 6]),
    "category": pd.Categorical(KINDS),
    "index": pd.Index(KINDS),
    "Mood": Mood,
    "members": list(Mood),
    "Kind": Literal["good", "so, so"],
}
NOTEBOOK = {
    **HELD,
    "frame": pd.DataFrame({"kind": KINDS, "the kind": KINDS, "gap": ["a", None]}),
    "Size": enum.Enum("Size", "small large"),
    "stars": range(1, 4),
    "word": r"a\nb",
    "compiled": re.compile("a+"),
    "shapes": {"one": {"const": 1}},
    "nothing": None,
    "lazy": iter(KINDS),
}


def resolved(line):
    names, options = GENERATE.parse(line)
    assert not names
    resolve(options, NOTEBOOK)
    return options


@pytest.mark.parametrize(
    ("typed", "choices"),
    [
        *(
            (typed, ["yes", "no"])
            for typed in (
                "yes no",
                "yes,no",
                "yes, no",
                "yes, no,",
                '"yes","no"',
                "['yes', 'no']",
                "(yes, no)",
                "{yes,no}",
            )
        ),
        *((typed, KINDS) for name in HELD for typed in (name, f"{{{{{name}}}}}")),
        *((typed, KINDS) for typed in ('good "so, so"', 'good, "so, so"', "frame.kind", '{{ frame["the kind"] }}')),
        ("{{kinds}} other", [*KINDS, "other"]),
        ("kinds pair", ["kinds", "pair"]),
        ("{{kinds}} other --literal", ["{{kinds}}", "other"]),
        ("Size", ["small", "large"]),
        ("stars", ["1", "2", "3"]),
        ("-1,0,1", ["-1", "0", "1"]),
        ("(A) (B)", ["(A)", "(B)"]),
        ('"," " door" "--raw"', [",", " door", "--raw"]),
    ],
)
def test_choices_are_those_meant(typed, choices):
    assert resolved(f"--choices {typed} -t 0")["choices"] == resolved(f"--choices={typed}")["choices"] == choices


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((f"--choices {typed}", "two or more") for typed in ("yes", '"yes,no"', "yes|no", '"kinds"', "{{word}}")),
        ("--choices kidns", "Did you mean kinds"),
        *(
            (f"--choices {typed}", "unclear where the values of --choices part")
            for typed in ("not sure, yes", "1,000 2,000", "1,500, 2,250", ". , ?", "a b ,", "a,,b", "a | b", "a; b")
        ),
        ("--choices {{nope}}", "names no variable"),
        ("--choices frame", "Name one of its columns"),
        ("--choices frame.gap", "each item of frame.gap"),
        ("--choices shapes", "is a dict"),
        ("--choices lazy", "each item of lazy"),
        ("--stop kinds", "also a variable"),
        ("--system word", "also a variable"),
        ("--regex ({{word}})+", "whole pattern"),
        ("--grammar {{nothing}}", "must be a grammar, not None"),
        ("--schema shaeps", "neither a variable nor a file. Did you mean shapes"),
    ],
)
def test_values_that_could_be_misread_are_refused(line, message):
    with pytest.raises(NbkitError, match=message):
        resolved(line)


def test_other_options_take_variables_and_lists():
    assert resolved(r'--stop {{kinds}} --stop "\n{{word}}" --stop , --stop "word"')["stop"] == [
        *KINDS,
        "\na\\nb",
        ",",
        "word",
    ]
    patterns = [resolved(f"--regex {typed}")["regex"] for typed in ("{{word}}", "compiled", '"word"', "a{2}")]
    assert patterns == [r"a\nb", re.compile("a+"), "word", "a{2}"]
    assert resolved('--schema {{shapes["one"]}}')["schema"] == {"const": 1}
    assert resolved("--template-arg tools={{kinds}}")["template_args"] == {"tools": KINDS}
    lists = {"prompt_tokens": [128, 512], "backends": ["mlx", "onnx"]}
    assert BENCH.parse("a -p 128,512 --backends mlx, onnx") == (["a"], lists)
    with pytest.raises(NbkitError, match="unclear"):
        BENCH.parse("-p 1,024")


@given(st.lists(st.text("ab ,;|-[]()1", min_size=1), min_size=2, unique=True), st.sampled_from([" ", ",", ", "]))
def test_quoted_choices_stay_as_typed(choices, gap):
    assert resolved("--choices " + gap.join(f'"{choice}"' for choice in choices))["choices"] == choices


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
