"""`%bench`, and the interrupts of `perplexity` and `evaluate`, in a real kernel."""

import pytest

from nbkit.views.markup import PLOTLY
from tests.support.kernel import Kernel


@pytest.fixture(scope="module")
def kernel(tiny_gguf):
    with Kernel() as running:
        running.check(f"%load_ext nbkit\nimport nbkit\npath = {str(tiny_gguf)!r}\n%model path --n-ctx 64 --as tiny")
        running.check("from tests.support.scripted import hashing\nslow = hashing(delay=0.03).llm()")
        yield running


def test_it_shows_a_table_and_a_chart(kernel):
    cell = kernel.check("%bench tiny slow -p 8 100 -n 3 -r 2 -o result")
    table, chart = cell.outputs
    assert "tiny failed at 100" in table["text/html"]
    assert "llama-cpp-python" in table["text/plain"]
    assert chart.keys() == {PLOTLY, "text/html", "text/plain"}
    assert not cell.of_type("comm_open", "stream")
    assert kernel.value("(result is _benchmark, list(result.to_frame().error.isna()))") == (
        True,
        [True, False, True, True],
    )


def test_alone_it_measures_the_current_model_with_its_options(kernel):
    kernel.check("%bench -p 8 -n 2 -r 1")
    assert kernel.value("[row.model.n_ctx for row in _benchmark.rows]") == [64]


def test_a_source_on_a_backend_is_loaded_afresh(kernel):
    kernel.check("%bench path --backends llama_cpp -p 8 -n 2 -r 1")
    assert kernel.value("[row.model.n_ctx for row in _benchmark.rows]") == [512]


def test_progress_names_every_run_however_short(kernel):
    cell = kernel.check("%bench slow -p 8 16 -n 2 -r 2")
    shown = [frame["content"]["data"]["text/plain"].split(":")[0] for frame in cell.frames]
    stages = ("warming up", "run 1 of 2", "run 2 of 2")
    assert shown[:6] == [f"slow, {length} prompt tokens, {stage}" for length in (8, 16) for stage in stages]


def test_an_interrupt_shows_and_keeps_the_rows_so_far(kernel):
    cell, _ = kernel.interrupt_when("%bench slow -p 8 9000 -n 2 -r 2", lambda cell: "9,000 prompt tokens" in cell.text)
    assert cell.reply["ename"] == "KeyboardInterrupt"
    assert cell.text.count("Interrupted") == 1
    assert kernel.value("[row.prompt_tokens for row in _benchmark.rows]") == [8]


def test_an_interrupted_perplexity_shows_its_figures_so_far(kernel):
    cell, _ = kernel.interrupt_when("nbkit.perplexity(slow, 'abc' * 9000, window=64)", lambda c: "so far" in c.text)
    assert cell.reply["ename"] == "KeyboardInterrupt"
    assert f"perplexity {kernel.value('nbkit.Perplexity.last.perplexity'):.2f}" in cell.text


def test_a_mistake_is_one_line(kernel):
    assert "repeats must be a whole number" in kernel.run("%bench tiny -r 0").printed("stderr")


def test_an_interrupted_evaluation_shows_its_rows_so_far(kernel):
    kernel.check("import pandas as pd\nrows = pd.DataFrame({'q': ['x'] * 300, 'answer': 'y'})")
    cell, _ = kernel.interrupt_when("nbkit.evaluate(slow, rows, '{{q}}', max_tokens=2)", lambda c: "left" in c.text)
    assert cell.reply["ename"] == "KeyboardInterrupt"
    assert f"{kernel.value('nbkit.Evaluation.last.scored_rows')} of 300 rows scored" in cell.text
    assert (cell.text.count("Interrupted"), cell.of_type("comm_open")) == (1, [])
