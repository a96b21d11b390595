"""`%%evaluate`, in a real kernel."""

import re

import pytest

from tests.support.kernel import Kernel
from tests.support.reference import SMOL

SETUP = """
%load_ext nbkit
import nbkit, pandas as pd
from tests.support.echo import echoing
from tests.support.scripted import hashing
echo, slow, noise = echoing().llm(), echoing(delay=0.01).llm(), hashing().llm()
rows = pd.DataFrame({"word": list("abcdefgh"), "label": list("abcdefgh"), "part": list("ppppqqqq")})
many = pd.DataFrame({"answer": range(100, 220)})
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check(SETUP)
        yield running


def test_one_model_gives_an_evaluation_of_columns_and_variables(kernel):
    kernel.check("mark = '?'\ndef starts(answer, references): return answer.startswith(references[0])")
    cell = kernel.check(
        "%%evaluate echo --over rows --answers label --metric starts --by part -o out\n{{word}}{{mark}}"
    )
    assert kernel.value("out is _evaluation and (out.score, out.to_frame().output[0], out.grouped_by)") == (
        1,
        "a?",
        "part",
    )
    assert len(cell.outputs) == 1
    assert "100.0%" in cell.text


def test_models_and_prompts_give_an_experiment(kernel):
    kernel.check("loud, more = '{{word}}x', {'by part': '{{part}}'}")
    cell = kernel.check("%%evaluate echo noise --over rows --answers label --prompts loud more -n 2\n{{word}}")
    names = [f"{model} / {prompt}" for model in ("echo", "noise") for prompt in ("cell", "loud", "by part")]
    assert kernel.value("list(_evaluation)") == names
    assert kernel.value("_evaluation.summary.score.tolist()[:3]") == [1, 0, 0]
    assert len(cell.outputs) == 1
    assert all(name in cell.html for name in names)


def test_a_source_is_not_left_loaded_and_options_are_scored_by_likelihood(kernel):
    kernel.check("exam = pd.DataFrame({'q': ['Which is a mammal?'], 'choices': [['trout', 'whale']], 'answer': ['B']})")
    kernel.check(f"%model {SMOL} --backend llama_cpp --as q8\nfolder = nbkit.convert('{SMOL}', 'llama_cpp', 'q8_0')")
    kernel.check("%%evaluate q8 folder --over exam\n{{q}}")
    ours, theirs = kernel.value("_evaluation.to_frame().p_B.tolist()")
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert kernel.value("[m.info.backend for m in nbkit.models.base.open_models()].count('llama_cpp')") == 1


def test_an_interrupt_shows_what_is_done_and_the_same_cell_goes_on(kernel, tmp_path):
    def is_in_second_run(cell):
        return cell.frames and re.search("run 2 of 2.*left", cell.frames[-1]["content"]["data"]["text/plain"])

    kernel.check("other = '{{answer}}.'")
    code = f"%%evaluate slow --over many --prompts other --checkpoint {tmp_path / 'grid.jsonl'}\n{{{{answer}}}}"
    cell, _ = kernel.interrupt_when(code, is_in_second_run)
    assert cell.reply["ename"] == "KeyboardInterrupt"
    first, second = kernel.value("_evaluation.summary.rows.tolist()")
    assert first == 120 > second > 0
    assert "other" in cell.text
    before = kernel.value("slow.stats.finished")
    kernel.check(code)
    assert kernel.value("slow.stats.finished") - before == 120 - second


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("echo", "Add --over FRAME"),
        ("echo --over rwos", "Did you mean rows"),
        ("--over rows", "one column called answer"),
        ("echo echo --over rows", "named twice"),
        ("echo --over rows -o rows", "would replace the frame"),
        ("echo --over rows --answers label --prompts missing", "--prompts missing names no variable"),
        ("echo --over rows --answers label --prompts rows", "rows: The template must be"),
        ("echo --over rows --answers label --metric contians", "Did you mean contains"),
        ("echo --over rows --answers label --samples 1001", "samples must be"),
    ],
)
def test_a_mistake_is_one_line_and_keeps_the_earlier_result(kernel, line, message):
    kernel.check("_evaluation = 'earlier'")
    cell = kernel.run(f"%%evaluate {line}\n{{{{word}}}}")
    assert not cell.ok
    assert message in cell.printed("stderr")
    assert kernel.value("_evaluation") == "earlier"
