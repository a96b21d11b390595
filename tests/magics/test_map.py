"""`%%generate --over`, and `llm.map`, in a real kernel."""

import re

import pytest

from tests.support.kernel import Kernel
from tests.support.reference import SMOL

SETUP = """
%load_ext nbkit
import pandas as pd
from tests.support.echo import echoing
echo, slow = echoing().llm(), echoing(delay=0.01).llm()
few, many = pd.DataFrame({"the text": ["a", None, "c"], "n": [1, 2, 3]}), pd.DataFrame({"n": range(120)})
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check(SETUP)
        yield running


def is_under_way(cell):
    return cell.frames and re.search(r"\b[2-9]\d of 120 rows", cell.frames[-1]["content"]["data"]["text/plain"])


def test_a_cell_fills_in_columns_and_then_variables(kernel):
    kernel.check("n, topic, sets = 99, '{{n}}', {'test': few}")
    cell = kernel.check("%%generate echo --over few -o out\nx{{the text}} {{n}} {{topic}}")
    assert kernel.value("out is _gen and out.output.tolist()") == ["xa 1 {{n}}", None, "xc 3 {{n}}"]
    assert len(cell.outputs) == 1
    for fact in ("3 rows", "1 failed", "Row 1: the text is missing", "xc 3", "All rows are in out"):
        assert fact in cell.text
        assert fact in cell.html
    assert not cell.of_type("comm_open")
    kernel.check("""%%generate echo --over "sets['test']" --literal\n{{n}}""")
    assert kernel.value("_gen.output.tolist()") == ["{{n}}"] * 3


def test_under_choices_a_row_shows_the_probability_of_its_choice(kernel):
    kernel.check(f"%model {SMOL} --backend llama_cpp --as smol\nsoups = pd.DataFrame({{'review': ['Cold soup.']}})")
    cell = kernel.check("%%generate smol --over soups --choices good bad -t 0\nIs this good or bad? {{review}}")
    output, chosen = kernel.value("[_gen.output[0], float(max(_gen.p_good[0], _gen.p_bad[0]))]")
    assert kernel.value("float(_gen.confidence[0])") == chosen
    assert f"{output}  {chosen:.0%}" in cell.text


def test_config_gives_the_defaults(kernel):
    kernel.check("%config NbkitMagics.max_tokens = 2\n%config NbkitMagics.system = 'unused without a template'")
    cell = kernel.check("%%generate echo --over few\n{n} {{n}}")
    kernel.check("%config NbkitMagics.max_tokens = None\n%config NbkitMagics.system = None")
    assert kernel.value("_gen.output.tolist()") == ["{n"] * 3
    assert "3 answers cut off at max_tokens" in cell.text
    assert "To fill in the column, write {{n}}" in cell.text


def test_samples_are_a_vote_that_a_greedy_default_does_not_spoil(kernel):
    kernel.check("from tests.support.scripted import hashing\nletters = hashing().llm()")
    kernel.check("%config NbkitMagics.temperature = 0")
    cell = kernel.check("%%generate letters --over few --samples 9 --seed 1 -n 1\n{{n}}")
    kernel.check("%config NbkitMagics.temperature = None")
    assert kernel.value("_gen.equals(letters.map(few, '{{n}}', samples=9, seed=1, max_tokens=1))")
    assert "9 samples a row" in cell.text


def test_an_interrupt_keeps_the_rows_and_the_same_cell_goes_on(kernel, tmp_path):
    code = f"%%generate slow --over many -o out --checkpoint {tmp_path / 'rows.jsonl'}\nrow {{{{n}}}}"
    cell, _ = kernel.interrupt_when(code, is_under_way)
    assert cell.reply["ename"] == "KeyboardInterrupt"
    live = cell.frames[-2]["content"]["data"]["text/plain"]
    assert re.search(r"about \d+ s left", live)
    assert len(re.findall(r"row \d+ ", live)) == 5
    kept = kernel.value("out[out.error.isna()].output.to_dict()")
    assert 20 <= len(kept) < 120
    assert kept == {n: f"row {n}" for n in kept}
    assert f"{len(kept)} of 120 rows · interrupted" in cell.text
    before = kernel.value("slow.stats.finished")
    assert f"120 rows · {len(kept)} from the checkpoint" in kernel.check(code).text
    assert kernel.value("slow.stats.finished") - before == 120 - len(kept)
    assert kernel.value("out.output.tolist()") == [f"row {n}" for n in range(120)]


def test_map_leaves_its_view_only_if_there_is_something_to_say(kernel):
    cell, _ = kernel.interrupt_when("slow.map(many, 'row {{n}}')", is_under_way)
    assert f"{kernel.value('int(slow.last_map.error.isna().sum())')} of 120 rows · interrupted" in cell.text
    assert "last_map" in cell.text
    assert kernel.check("out = echo.map(few, '{{n}}')").text == ""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--over fwe", "Did you mean few"),
        ("--over few.head(2)", "nothing is evaluated"),
        ("--over echo", "DataFrame"),
        ("--over few --chat talk", "--chat and --over"),
        ("--over few -o few", "would replace the frame"),
        ("--over few --system {{n}}", "same for every row"),
        ("--over few --samples 1001", "samples must be"),
        ("--over many", "names no column or variable"),
    ],
)
def test_a_mistake_is_one_line(kernel, line, message):
    cell = kernel.run(f"%%generate echo {line}\n{{{{the_text}}}}")
    assert not cell.ok
    assert message in cell.printed("stderr")


def test_a_cell_gives_the_kind_of_table_that_it_was_given_even_after_an_interrupt(kernel):
    kernel.check("import polars as pl\npolar, dicts = pl.DataFrame({'n': range(120)}), [{'n': 1}, {}]")
    assert "Row 1: n is missing" in kernel.check("%%generate echo --over dicts\nx{{n}}").text
    assert kernel.value("[row['output'] for row in _gen]") == ["x1", None]
    kernel.check("""%%generate echo --over dicts --choices {{polar['n']}} -o out\n{{n}}""")
    assert kernel.value("'p_119' in out[0]")
    kernel.interrupt_when("%%generate slow --over polar -o out\nrow {{n}}", is_under_way)
    assert kernel.value("out is slow.last_map and polar.hstack(out)['output'].gather([0, 119]).to_list()") == [
        "row 0",
        None,
    ]
